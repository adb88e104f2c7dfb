"""Runs the real service as a subprocess on loopback, and calls it over HTTP as Gundi does."""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx

_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "SYSTEMROOT", "TMPDIR")


def build_isolated_environment(directory: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Omit the caller's settings, so that the subprocess cannot reach a real service."""
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    isolating_variables = {
        "STATE_DIR": str(directory / "state"),
        "GUNDI_CLIENT_ENVFILE": os.devnull,
        "NO_GCE_CHECK": "true",
    }
    return {**inherited, **isolating_variables, **variables}


class ServiceProcess:
    """`gearsync serve` on a free port. The context manager waits for it, and terminates it."""

    def __init__(
        self,
        directory: Path,
        variables: Mapping[str, str],
        arguments: Sequence[str] = (),
        port: int | None = None,
    ) -> None:
        """Give `port` to replace a process that has ended."""
        if port is None:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
        token = secrets.token_hex(16)
        self.log_path = directory / f"service-{port}.log"
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {token}"},
            timeout=300,
            trust_env=False,
        )
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "app.cli", "serve", "--port", str(port), *arguments],
                env=build_isolated_environment(directory, {"API_TOKEN": token, **variables}),
                cwd=directory,
                stdout=log,
                stderr=log,
            )

    def __enter__(self) -> Self:
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.http.get("/")
                return self
            except httpx.TransportError:
                time.sleep(0.02)
        self.__exit__()
        raise ChildProcessError(f"The service did not start: {self.log_path.read_text()[-500:]}")

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self.http.close()

    def push_trigger(self, integration_id: str, action_id: str) -> Any:
        response = self.http.post("/", json=build_push_envelope(integration_id, action_id))
        return response.raise_for_status().json()

    def execute_action(self, integration_id: str, action_id: str) -> Any:
        command = {
            "integration_id": integration_id,
            "action_id": action_id,
            "triggered_by": "manual",
        }
        return self.http.post("/v1/actions/execute", json=command).json()


def build_push_envelope(integration_id: str, action_id: str) -> dict[str, Any]:
    command = {"integration_id": integration_id, "action_id": action_id, "triggered_by": "auto"}
    return {"message": {"data": base64.b64encode(json.dumps(command).encode()).decode()}}
