"""Importing gundi-client-v2 safely.

On import it reads its settings, fails on a blank one, and copies into the environment a .env file
from the working directory or any parent. Such a file could disable authentication, so no other
module may import the library first.
"""

import importlib
import os
from functools import cache
from typing import Any

from app.errors import ConfigurationError
from app.settings import ENV_FILE_VARIABLE, get_nonblank_variables


@cache
def import_gundi_client() -> Any:
    # At INFO the library logs parts of keys. `load_settings` has read any file that the user named.
    import_variables = {ENV_FILE_VARIABLE: os.devnull, "LOG_LEVEL": "WARNING"}
    blank_names = os.environ.keys() - get_nonblank_variables().keys()
    hidden_names = blank_names | (import_variables.keys() & os.environ.keys())
    hidden_variables = {name: os.environ.pop(name) for name in hidden_names}
    os.environ.update(import_variables)
    try:
        return importlib.import_module("gundi_client_v2")
    except ValueError:
        raise ConfigurationError(
            "Fix the environment. GUNDI_API_SSL_VERIFY: use true or false."
        ) from None
    finally:
        for name in import_variables:
            del os.environ[name]
        os.environ.update(hidden_variables)
