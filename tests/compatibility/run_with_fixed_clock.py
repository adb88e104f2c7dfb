"""Run the CLI with the clock fixed at FIXED_CLOCK_SECONDS, so that recorded state never ages."""

import os
import runpy
import sys
import time


def reject_external_host(event, arguments):
    """Fail before the DNS lookup if a client bypasses HTTP_PROXY."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise RuntimeError(f"A test process tried to resolve {arguments[0]!r}")


if __name__ == "__main__":
    fixed_seconds = float(os.environ["FIXED_CLOCK_SECONDS"])
    time.time = lambda: fixed_seconds
    sys.addaudithook(reject_external_host)
    runpy.run_module("app.cli", run_name="__main__")
