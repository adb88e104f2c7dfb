import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from hypothesis import HealthCheck, settings

from app.sandbox.server import SandboxServer
from app.sandbox.service_process import build_isolated_environment
from tests.support.harness import Harness

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["NO_GCE_CHECK"] = "true"


def _reject_non_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise RuntimeError(f"A test tried to connect to the non-loopback host {host}")


sys.addaudithook(_reject_non_loopback)


def require_executable(*names):
    """Return the path of the first of `names` on PATH. If there is none, skip, or fail in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    message = f"{names[0]} is not installed, so this was NOT tested"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s"
        time.sleep(0.01)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def redis_server(tmp_path):
    port = find_free_port()
    command = [
        require_executable("redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--save",
        "",
        "--dir",
        tmp_path,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        process.port = port
        wait_until(lambda: is_listening(port))
        yield process
        process.kill()


@pytest.fixture
async def harness(request, tmp_path):
    harness = await Harness(tmp_path, kind=getattr(request, "param", "rmwhub")).start()
    yield harness
    await harness.close()


parametrize_sources = pytest.mark.parametrize("harness", ["rmwhub", "edgetech"], indirect=True)
use_edgetech_source = pytest.mark.parametrize("harness", ["edgetech"], indirect=True)


@pytest.fixture
def sandbox():
    """The sandbox over real HTTP, on the real clock."""
    with SandboxServer().run_in_thread() as server:
        yield server.sandbox


@pytest.fixture
def run_cli(sandbox, tmp_path):
    """Run the command as a user would, with the sandbox's connections in sandbox.toml."""
    (tmp_path / "sandbox.toml").write_text(sandbox.render_connections_file())

    def run(*arguments, stdin_text="", **variables):
        environment = build_isolated_environment(
            tmp_path,
            {**sandbox.build_environment(), "GEARSYNC_CONFIG": "sandbox.toml", **variables},
        )
        # Matches filterwarnings in pyproject.toml.
        warning_options = ["-Werror", "-Wignore::SyntaxWarning"]
        command = [sys.executable, *warning_options, "-m", "app.cli", *arguments]
        process = subprocess.run(
            command,
            env=environment,
            cwd=tmp_path,
            input=stdin_text,
            text=True,
            capture_output=True,
            timeout=120,
        )
        assert "Traceback" not in process.stderr
        return process

    return run
