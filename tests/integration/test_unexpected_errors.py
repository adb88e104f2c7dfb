"""An unexpected exception writes a redacted traceback where its error message says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from app.sandbox.environment import SYNC_ACTION_IDS
from app.sandbox.service_process import ServiceProcess

SECRET = "s3cret-43.512,-69.253"
FAULT_MODULE = """
import os
import {module}

def raise_root_cause():
    raise KeyError(os.environ["FAULT_MESSAGE"])

def raise_injected_fault(*args, **kwargs):
    try:
        raise_root_cause()
    except KeyError as error:
        raise ZeroDivisionError(os.environ["FAULT_MESSAGE"]) from error

{module}.{attribute} = raise_injected_fault
"""
DURING_STARTUP = ("tomllib", "loads")
DURING_RUN = ("httpx", "AsyncClient.stream")
DURING_REQUEST = ("hmac", "compare_digest")


def inject_fault(directory, target):
    """Return the variables that make a library function raise in a Python subprocess."""
    module, attribute = target
    (directory / "sitecustomize.py").write_text(
        FAULT_MODULE.format(module=module, attribute=attribute)
    )
    return {"PYTHONPATH": str(directory), "FAULT_MESSAGE": SECRET, "TMPDIR": str(directory)}


def read_named_file(output):
    (path,) = set(re.findall(r"/\S+/gearsync-\w+\.log", output))
    return Path(path).read_text()


def assert_redacted_traceback(text):
    assert "in raise_injected_fault" in text
    assert "in raise_root_cause" in text
    assert SECRET not in text


@pytest.mark.parametrize("target", [DURING_STARTUP, DURING_RUN], ids=["startup", "run"])
def test_command_names_file_with_traceback(run_cli, tmp_path, target):
    process = run_cli("sync", "--connection=edgetech", **inject_fault(tmp_path, target))
    output = process.stdout + process.stderr

    assert process.returncode == 2
    assert SECRET not in output
    assert_redacted_traceback(read_named_file(output))


@pytest.mark.parametrize("target", [DURING_REQUEST, DURING_RUN], ids=["request", "run"])
def test_service_names_log_with_traceback(sandbox, tmp_path, target):
    with ServiceProcess(
        tmp_path, sandbox.build_environment() | inject_fault(tmp_path, target)
    ) as service:
        response_text = json.dumps(
            service.execute_action(sandbox.integration_ids["edgetech"], SYNC_ACTION_IDS["edgetech"])
        )

    assert "attach the log" in response_text
    assert SECRET not in response_text
    assert_redacted_traceback(service.log_path.read_text())


def test_demo_preserves_log_of_failed_service(tmp_path):
    fault_variables = inject_fault(tmp_path, DURING_REQUEST)
    # The demo passes its service only the variables in this allowlist.
    program = f"""
from app.sandbox import service_process
from app.cli.main import main
service_process._INHERITED_VARIABLES += {tuple(fault_variables)}
main(["demo"])
"""
    environment = {"PATH": os.environ["PATH"], "NO_GCE_CHECK": "true", **fault_variables}

    process = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        cwd=tmp_path,
        text=True,
        capture_output=True,
        timeout=120,
    )
    service_log_path = re.search(r"demo's service is in\s+(\S+)", process.stderr)[1]

    assert process.returncode == 2
    assert_redacted_traceback(Path(service_log_path).read_text())
