"""gearsync keeps charts of ropeless fishing gear true."""

import sys

# httpx imports its own command line if it can, which loads rich and pygments: 4 MB and 50 ms.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]  # None blocks an import

__version__ = "1.2.0"
