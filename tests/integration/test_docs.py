"""The manual's tables match the code, its links resolve, and its commands run."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import get_args, get_type_hints

import httpx
import msgspec
import pytest

from app import __version__
from app.actions.operations.audit import AUDIT
from app.actions.operations.history import HISTORY
from app.actions.operations.registry import OPERATIONS
from app.cli.main import COMMAND_SUMMARIES, load_command
from app.domain.issues import IssueCode
from app.domain.reasons import Reason, UnverifiedReason
from app.integrations.registry import INTEGRATION_TYPES
from app.monitoring.advice import AdviceKind
from app.monitoring.conditions import ConditionCode
from app.reports.audit import AuditReport
from app.reports.findings import FindingType
from app.reports.history_csv import encode_csv
from app.reports.run_report import AuthReport
from app.sandbox.environment import Sandbox
from app.sandbox.service_process import ServiceProcess, build_isolated_environment
from app.settings import Settings
from tests.conftest import find_free_port, is_listening, wait_until

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
COMMANDS = {name: load_command(name) for name in COMMAND_SUMMARIES}

# Prefixes of the commands that need an external service, or that install or benchmark the project.
SKIPPED_COMMAND_PREFIXES = (
    "gcloud ",
    "docker ",
    "GEARSYNC_PROFILE=real docker ",
    "hub() ",
    "cp gearsync.example.toml ",
    "scripts/",
    "python -m benchmark",
    ".venv/bin/python -m benchmark",
    ". .venv/bin/activate",
)


def read_page(page):
    return (ROOT / "docs" / page).read_text()


def parse_table_rows(page, heading):
    """Return the first two cells of each row, in every table whose first column is `heading`."""
    pattern = rf"^\| {heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)"
    tables = re.findall(pattern, read_page(page), re.MULTILINE)
    return [line.split("|")[1:3] for table in tables for line in table.splitlines()]


def extract_names(cell):
    return re.findall("`(.+?)`", cell)


def parse_table(page, heading):
    """Map each name in the first column to the second cell."""
    return {
        name: second_cell.strip(" `")
        for first_cell, second_cell in parse_table_rows(page, heading)
        for name in extract_names(first_cell) or [first_cell.strip()]
    }


def format_default(field):
    if field.required:
        return "required"
    if field.default in (None, ""):
        return "none"
    return json.dumps(field.default, default=str).strip('"')


def list_options():
    commands = list(COMMANDS.values())
    for command in COMMANDS.values():
        commands += getattr(command, "commands", {}).values()
    return [option for command in commands for option in command.params]


def list_field_names(struct_type):
    return [field.encode_name for field in msgspec.structs.fields(struct_type)]


def collect_struct_types(root_types):
    pending_types = list(root_types)
    struct_types = set()
    while pending_types:
        candidate = pending_types.pop()
        pending_types += get_args(candidate)
        is_struct = isinstance(candidate, type) and issubclass(candidate, msgspec.Struct)
        if is_struct and candidate not in struct_types:
            struct_types.add(candidate)
            pending_types += get_type_hints(candidate).values()
    return struct_types


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with ServiceProcess(tmp_path_factory.mktemp("service"), {}) as process:
        yield process


def test_every_setting_is_listed_with_its_default():
    defaults = {
        field.name: format_default(field)
        for integration in INTEGRATION_TYPES
        for action in integration.actions
        for field in action.config_model.__fields__.values()
    }

    assert parse_table("configuration.md", "Setting") == defaults


def test_every_variable_is_listed_with_its_default():
    defaults = {
        name.upper(): format_default(field)
        for field in Settings.__fields__.values()
        for name in field.field_info.extra["env_names"]
    }
    for option in list_options():
        if option.envvar:
            defaults[option.envvar] = str(option.default).lower()

    assert parse_table("configuration.md", "Variable") == defaults


def test_every_command_is_listed():
    listed = {usage.split()[0] for usage in parse_table("commands.md", "Command")}

    assert listed == set(COMMANDS)


def test_every_flag_is_listed():
    listed = set(re.findall(r"--[a-z][a-z-]+", read_page("commands.md")))
    flags = {option.opts[0] for option in list_options() if option.opts[0].startswith("--")}

    assert listed == flags | {"--version", "--install-completion"}


def test_every_route_is_listed(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}

    assert set(parse_table("api.md", "Route")) == routes | {"GET /openapi.json"}


@pytest.mark.parametrize("operation", [*OPERATIONS, HISTORY], ids=lambda each: each.path)
def test_every_request_field_is_listed(operation):
    route = f"`{operation.method} {operation.path}`"
    (description,) = [text for cell, text in parse_table_rows("api.md", "Route") if route in cell]
    path_parameters = re.findall(r"{(\w+)}", operation.path)

    listed = {*extract_names(description), *path_parameters}

    assert listed == set(list_field_names(operation.request_type))


def test_every_response_field_is_listed():
    # The response of AUDIT is documented as internal to the CLI.
    operations = [operation for operation in (*OPERATIONS, HISTORY) if operation is not AUDIT]
    response_types = [AuthReport, AuditReport, *(each.response_type for each in operations)]
    expected = {frozenset(list_field_names(each)) for each in collect_struct_types(response_types)}

    listed = {frozenset(extract_names(cell)) for _, cell in parse_table_rows("api.md", "Object")}

    assert listed == expected


def test_every_finding_is_listed_in_order_with_its_title():
    expected = [(finding_type.title_text, finding_type.value) for finding_type in FindingType]

    assert list(parse_table("console.md", "Finding").items()) == expected


def test_every_reason_code_is_listed():
    rows = parse_table_rows("api.md", "Reason group")

    assert {code for _, cell in rows for code in extract_names(cell)} == {*Reason, *IssueCode}


def test_every_unverified_reason_is_listed():
    assert set(parse_table("how-it-decides.md", "Unverified reason")) == set(UnverifiedReason)


def test_every_advice_kind_is_listed():
    sentence = re.search(r"of kind (.+?)\.", read_page("api.md"), re.DOTALL)[1]

    assert set(extract_names(sentence)) == set(AdviceKind)


def test_every_condition_is_listed():
    assert set(parse_table("monitoring.md", "Condition")) == set(ConditionCode)


def test_every_condition_is_in_the_on_call_table():
    assert set(parse_table("runbook.md", "Alert")) >= set(ConditionCode)


def test_runbook_has_every_anchor_that_an_alert_links_to():
    anchors = set(ConditionCode)
    for path in [*ROOT.glob("app/monitoring/*.py"), ROOT / "docker/prometheus/rules.yml"]:
        pattern = r'(?:format_runbook_link\("|runbook\.md#)([\w-]+)'
        anchors.update(re.findall(pattern, path.read_text()))

    assert anchors <= extract_anchors(ROOT / "docs/runbook.md")


def test_csv_header_is_listed():
    header = encode_csv([]).decode("utf-8-sig").strip()

    assert header in read_page("commands.md").splitlines()


def test_every_metric_is_listed(service):
    metrics_text = service.http.get("/metrics").text
    names = re.findall(r"^# TYPE (gearsync_\w+)", metrics_text, re.MULTILINE)
    expected = {name for name in names if not name.endswith("_created")}

    assert set(parse_table("monitoring.md", "Metric")) == expected


def test_changelog_starts_with_current_version():
    versions = re.findall("^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)

    assert versions[0] == __version__


def extract_anchors(page):
    headings = re.findall("^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            assert not anchor or anchor in extract_anchors(linked), (
                f"{page.name}: {target}#{anchor}"
            )


def test_readme_links_to_every_page():
    assert all(f"(docs/{page.name})" in README.read_text() for page in ROOT.glob("docs/*.md"))


def extract_commands(page):
    """Return the lines of the page's shell blocks that can run on the sandbox."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [line.strip() for block in blocks for line in block.replace("\\\n", "").splitlines()]
    return [line for line in lines if line and not line.startswith(SKIPPED_COMMAND_PREFIXES)]


class DocsShell:
    """Runs the manual's commands in bash, with free ports in place of the documented ones."""

    def __init__(self, directory, exit_stack):
        self.directory = directory
        self._exit_stack = exit_stack
        self._servers = {}
        self._ports = {"sandbox": find_free_port(), "serve": find_free_port()}
        self.sandbox_url = f"http://127.0.0.1:{self._ports['sandbox']}"
        self.service_url = f"http://127.0.0.1:{self._ports['serve']}"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.variables = build_isolated_environment(
            directory, {"PATH": path, "TMPDIR": str(directory)}
        )
        # It has the same IDs and credentials as the sandbox that the README starts.
        self.sandbox_model = Sandbox(self.sandbox_url)

    def execute_line(self, line):
        """A gearsync command may exit 1. It must exit 2 if its comment starts with "fails"."""
        command, _, comment = line.partition("  # ")
        assert set(re.findall(r"://([^/:]+)", command)) <= {"127.0.0.1"}, line
        command = command.replace(":8900", f":{self._ports['sandbox']}")
        command = command.replace(":8080", f":{self._ports['serve']}")
        command = re.sub(r"(?<![$\w])[A-Z_]+(?![\w=])", self._resolve_placeholder, command)
        if server := re.match("gearsync (sandbox|serve)", command):
            self._start_process(server[1], command.strip().removesuffix("&"))
            return

        stdin_text = self._fetch_login_redirect() if command.startswith("gearsync login") else "y"
        process = self._run_command(command.replace("curl ", "curl --fail-with-body "), stdin_text)
        expected_exit_codes = [0, 1] if command.startswith("gearsync") else [0]
        if comment.startswith("fails"):
            expected_exit_codes = [2]
        transcript = f"{line}\n{process.stdout}{process.stderr}"
        assert process.returncode in expected_exit_codes, transcript
        assert "Traceback" not in process.stderr, transcript

    def _run_command(self, command, stdin_text=""):
        """Variables that `command` exports apply to later commands."""
        environment_path = self.directory / "environment"
        script = f'{command}\ncode=$?; env -0 > "{environment_path}"; exit $code'
        process = subprocess.run(
            ["bash", "-c", script],
            env=self.variables,
            cwd=self.directory,
            input=stdin_text,
            text=True,
            capture_output=True,
        )
        assignments = environment_path.read_text().split("\0")
        self.variables = dict(assignment.split("=", 1) for assignment in assignments if assignment)
        return process

    def _start_process(self, name, command):
        if name in self._servers:
            _stop_process(self._servers[name])
        script = f"exec {command} --port {self._ports[name]}"
        process = subprocess.Popen(["bash", "-c", script], env=self.variables, cwd=self.directory)
        self._servers[name] = process
        self._exit_stack.callback(_stop_process, process)
        wait_until(lambda: process.poll() is not None or self._is_ready(name))
        assert process.poll() is None, command

    def _is_ready(self, name):
        return is_listening(self._ports[name]) and (self.directory / "sandbox.toml").exists()

    def _resolve_placeholder(self, match):
        if match[0] == "SERIAL":
            entries = json.loads(self._run_command("gearsync history --json").stdout)["entries"]
            return next(serial for entry in entries for serial in entry["serials"])
        if match[0] == "CHECKSUM":
            status = json.loads(self._run_command("gearsync status --json").stdout)
            return next(filter(None, (each["blocked_checksum"] for each in status["connections"])))
        values = {
            "NAME": "rmwhub",
            "HUB_ID": self.sandbox_model.integration_ids["rmwhub"],
            "EDGETECH_ID": self.sandbox_model.integration_ids["edgetech"],
            "CLIENT_ID": "sandbox-client",
            "SERVICE_URL": self.service_url,
        }
        return values.get(match[0], match[0])

    def _fetch_login_redirect(self):
        query = {
            "response_type": "code",
            "client_id": "sandbox-client",
            "redirect_uri": "https://app.local",
            "scope": "offline_access database:dump",
            "audience": f"{self.sandbox_url}/tracker/v1",
        }
        response = httpx.get(f"{self.sandbox_url}/tracker/authorize", params=query, trust_env=False)
        return response.headers["location"]


def _stop_process(process):
    process.send_signal(signal.SIGTERM)
    process.wait()


@pytest.fixture
def docs_shell(tmp_path):
    """A shell in which the README's commands have run."""
    with ExitStack() as stack:
        shell = DocsShell(tmp_path, stack)
        for line in extract_commands(README):
            shell.execute_line(line)
        yield shell


def test_readme_instructions_start_the_console(docs_shell):
    with httpx.Client(base_url=docs_shell.service_url, trust_env=False, timeout=60) as browser:
        assert "Run a full audit" in browser.get("/console").text
        browser.headers["Authorization"] = "Bearer sandbox"
        assert browser.post("/v1/findings/audit").status_code == 200
        connections = browser.get("/v1/status").json()["connections"]
        assert [connection["state"] for connection in connections] == ["fresh", "fresh"]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != README and extract_commands(page)],
    ids=lambda page: page.stem,
)
def test_every_command_runs_on_the_sandbox(docs_shell, page):
    shutil.copy(docs_shell.directory / "sandbox.toml", docs_shell.directory / "gearsync.toml")
    docs_shell.variables |= docs_shell.sandbox_model.build_environment()
    for line in extract_commands(page):
        docs_shell.execute_line(line)
