"""gearsync as subprocesses, against the sandbox. No other module of the package imports `app`.

Stored keys contain hashes of upstream URLs, so those URLs must be the same in every test run.
They use the reserved host sandbox.test, and HTTP_PROXY routes them to the sandbox's ephemeral
loopback port.
"""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from app.sandbox.environment import Sandbox
from app.sandbox.server import SandboxServer

FIXTURES_DIRECTORY = Path(__file__).with_name("fixtures")
SANDBOX_URL = "http://sandbox.test"
START_TIME = int(datetime(2026, 6, 1, 12, tzinfo=UTC).timestamp())
HOUR = 3600
DAY = 24 * HOUR
API_TOKEN = "test-token"
SYNC_ACTIONS = {"rmwhub": "pull_observations", "edgetech": "pull_edgetech_observations"}


@dataclass(frozen=True)
class RecordedRequest:
    time: int
    method: str
    path: str
    body: str


class Deployment:
    """A sandbox, its recording proxy, and the environment of the gearsync processes."""

    def __init__(self, directory, site_names):
        self.directory = directory
        self.now = START_TIME
        self.requests = []
        self.sandbox = Sandbox(SANDBOX_URL, site_names, now=lambda: self.now)
        self.variables = {
            "KEYCLOAK_CLIENT_ID": "gearsync",
            "KEYCLOAK_CLIENT_SECRET": "sandbox-portal-secret",
            "GCP_PROJECT_ID": "sandbox",
            "API_TOKEN": API_TOKEN,
            "ALERT_URLS": "json://sandbox.test/inbox/alerts",
            "EDGETECH_TOKEN_URL": f"{SANDBOX_URL}/tracker/oauth/token",
            "STATE_DIR": str(directory / "state"),
        }

    def __enter__(self):
        with ExitStack() as stack:
            server = SandboxServer()
            server.sandbox = self.sandbox
            stack.enter_context(server.run_in_thread())
            client = httpx.Client(
                base_url=server.url, headers={"Host": "sandbox.test"}, trust_env=False
            )
            self.sandbox_client = stack.enter_context(client)
            proxy = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler))
            proxy.deployment = self
            threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
            stack.callback(proxy.shutdown)
            self._proxy_url = f"http://127.0.0.1:{proxy.server_port}"
            self._stack = stack.pop_all()
        # gundi-client-v2 ignores HTTP_PROXY, and no stored key depends on a Gundi URL.
        self.variables |= {
            "GUNDI_API_BASE_URL": f"{self._proxy_url}/portal",
            "SENSORS_API_BASE_URL": f"{self._proxy_url}/portal",
            "KEYCLOAK_ISSUER": f"{self._proxy_url}/portal/realm",
            "PUBSUB_EMULATOR_HOST": self._proxy_url.removeprefix("http://"),
        }
        return self

    def __exit__(self, *exception_info):
        self._stack.close()

    def run_command(self, *arguments, **variables):
        """Run the CLI. `variables` override the environment, and a blank value unsets one."""
        options = self._build_process_options(arguments, variables)
        return subprocess.run(**options, input="", capture_output=True, text=True, timeout=120)

    @contextmanager
    def run_service(self, **variables):
        """Start `gearsync serve` on PORT, and yield an authenticated HTTP client for it."""
        port = find_free_port()
        options = self._build_process_options(["serve"], {"PORT": str(port), **variables})
        headers = {"Authorization": f"Bearer {API_TOKEN}"}
        with (
            run_server(port, **options),
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False
            ) as client,
        ):
            yield client

    def start_redis(self):
        """Start an empty Redis that lasts as long as the deployment, and return its port."""
        executable = shutil.which("redis-server")
        if executable is None:
            report = pytest.fail if os.environ.get("CI") else pytest.skip
            report("redis-server is not installed, so this was NOT tested")
        port = find_free_port()
        command = [
            executable,
            "--bind",
            "127.0.0.1",
            "--port",
            str(port),
            "--save",
            "",
            "--dir",
            self.directory,
        ]
        self._stack.enter_context(run_server(port, args=command, stdout=subprocess.DEVNULL))
        return port

    def push_sync(self, service, integration_type):
        """Trigger a scheduled sync as Pub/Sub does, and return the response's JSON."""
        command = {
            "integration_id": self.sandbox.integration_ids[integration_type],
            "action_id": SYNC_ACTIONS[integration_type],
        }
        data = base64.b64encode(json.dumps(command).encode()).decode()
        return service.post("/", json={"message": {"data": data}}).raise_for_status().json()

    def update_sync_settings(self, integration_type, **settings):
        self.sandbox.configs[integration_type][SYNC_ACTIONS[integration_type]].update(settings)

    def find_requests(self, method, path_part):
        return [
            request
            for request in self.requests
            if request.method == method and path_part in request.path
        ]

    def _build_process_options(self, arguments, variables):
        inherited = {
            name: os.environ[name]
            for name in ("PATH", "LD_LIBRARY_PATH", "TMPDIR")
            if name in os.environ
        }
        environment = {
            **inherited,
            "HOME": str(self.directory),
            "LOGNAME": "operator",
            "NO_GCE_CHECK": "true",
            "HTTP_PROXY": self._proxy_url,
            "HTTPS_PROXY": self._proxy_url,
            "NO_PROXY": "127.0.0.1",
            "FIXED_CLOCK_SECONDS": str(self.now),
            **self.variables,
            **variables,
        }
        launcher = Path(__file__).with_name("run_with_fixed_clock.py")
        return {
            "args": [sys.executable, launcher, *arguments],
            "env": environment,
            "cwd": self.directory,
        }


class ProxyHandler(BaseHTTPRequestHandler):
    """Records each request, and forwards it to the sandbox whatever its host."""

    def forward_request(self):
        deployment = self.server.deployment
        path = httpx.URL(self.path).raw_path.decode()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        deployment.requests.append(
            RecordedRequest(deployment.now, self.command, path, body.decode())
        )
        response = deployment.sandbox_client.request(
            self.command, path, headers=self.headers.items(), content=body
        )
        self.send_response_only(response.status_code)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.content)

    do_GET = do_POST = forward_request


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(port, **process_options):
    """Start a process, wait until it listens on `port`, and kill it on exit."""
    with subprocess.Popen(**process_options) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or is_listening(port),
                f"nothing listened on port {port}",
            )
            assert process.poll() is None, f"{process.args} exited with code {process.returncode}"
            yield
        finally:
            process.kill()


def wait_until(condition, failure_message):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"{failure_message} within 60 s"
        time.sleep(0.02)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def load_fixture(name):
    return json.loads((FIXTURES_DIRECTORY / name).read_text())
