"""The service as Gundi runs it: uvicorn app.main:app"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from app.actions.services import Services, open_services
from app.api.application import create_app
from app.errors import ConfigurationError
from app.logs import configure_logging
from app.settings import load_settings
from app.storage.factory import require_supported_store


@asynccontextmanager
async def _open_services_from_environment() -> AsyncIterator[Services]:
    try:
        settings = load_settings()
        configure_logging(settings.log_level)
        await require_supported_store(settings)
        async with open_services(settings) as services:
            yield services
    except ConfigurationError as error:
        logging.getLogger(__name__).critical("Not starting: %s", error)
        raise


app = create_app(_open_services_from_environment)
