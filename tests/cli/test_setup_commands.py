"""The commands that set a deployment up: login, register, serve and sandbox."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from app.sandbox.service_process import ServiceProcess, build_isolated_environment
from tests.conftest import wait_until
from tests.support.cli_output import get_output_text
from tests.support.harness import generate_id


def log_in(sandbox, directory, paste):
    """Follow the command's instructions. `paste` builds the input from the redirect URL."""
    options = [
        "--client-id",
        sandbox.tracker.client_id,
        "--api-base-url",
        f"{sandbox.url}/tracker/v1/",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = build_isolated_environment(directory, sandbox.build_environment())
    with subprocess.Popen(
        [sys.executable, "-m", "app.cli", "login", *options], env=environment, text=True, **pipes
    ) as run:
        page = next(line for line in run.stderr if line.startswith("http")).strip()
        run.stdin.write(paste(httpx.get(page, trust_env=False).headers["location"]) + "\n")
        run.stdin.close()
        return subprocess.CompletedProcess([], run.wait(), run.stdout.read(), run.stderr.read())


@pytest.mark.parametrize(
    "paste", [lambda url: f' "{url}" ', lambda url: httpx.URL(url).params["code"]]
)
def test_login_prints_only_valid_token(run_cli, sandbox, tmp_path, paste):
    process = log_in(sandbox, tmp_path, paste)
    assert process.returncode == 0
    assert json.loads(process.stdout)["expires_at"] > sandbox.now()
    assert sandbox.tracker.refresh_token not in process.stderr
    sandbox.configs["edgetech"]["auth"]["token_json"] = "${TOKEN}"
    (tmp_path / "sandbox.toml").write_text(sandbox.render_connections_file())
    assert run_cli("check", TOKEN=process.stdout).returncode == 0


@pytest.mark.parametrize(
    ("paste", "expected_text"),
    [
        (lambda url: "", "no code"),
        (lambda url: "https://app.local/?code=used-before", "only once"),
        (lambda url: re.sub("state=.*", "state=other", url), "another sign-in"),
        (
            lambda url: "https://app.local/?error=access_denied&error_description=Not%20invited",
            "Not invited",
        ),
    ],
)
def test_login_failure_reports_reason(sandbox, tmp_path, paste, expected_text):
    process = log_in(sandbox, tmp_path, paste)
    assert process.returncode == 2
    assert expected_text in get_output_text(process)
    assert not process.stdout


@pytest.mark.parametrize(
    "command", [["check"], ["sync"], ["audit", "--json"], ["explain", "A1"], ["haul", "--ghosts"]]
)
def test_command_reports_rotated_token_even_on_failure(run_cli, sandbox, command):
    sandbox.tracker.rotates_refresh_token = True
    sandbox.tracker.access_token = "a-newer-one"
    sandbox.tracker.inject_fault("dump.json.gz", 403)
    first = " ".join(run_cli(*command).stderr.split())
    assert "the one in token_json is no longer valid" in first
    assert sandbox.tracker.refresh_token not in first
    assert "spent" not in run_cli(*command).stderr
    assert sandbox.tracker.refresh_count == 1


@pytest.mark.parametrize(
    ("options", "variables"),
    [(["--slug", "EdgeTech"], {}), ([], {"INTEGRATION_TYPE_SLUG": "edgetech"})],
)
def test_register_can_be_limited_to_one_type(run_cli, sandbox, options, variables):
    process = run_cli("register", "--service-url", "https://runner.example", *options, **variables)
    assert process.returncode == 0
    assert {
        slug: registered_type["service_url"]
        for slug, registered_type in sandbox.portal.types.items()
    } == {"edgetech": "https://runner.example"}


def test_register_reports_portal_rejection_reason(run_cli, sandbox):
    sandbox.portal.inject_fault(
        "types", lambda _: httpx.Response(400, json={"service_url": ["Enter a valid URL."]})
    )
    process = run_cli("register", "--service-url", "https://runner")
    assert process.returncode == 2
    assert "Enter a valid URL" in get_output_text(process)


def wait_for_log_text(service, expected_text):
    wait_until(lambda: expected_text in " ".join(service.log_path.read_text().split()))


def test_serve_logs_connections_and_runs_schedule(sandbox, tmp_path):
    sandbox.fleet.populate(6)
    text = sandbox.render_connections_file().replace(
        "\ntype =", '\nschedule = "* * * * * *"\ntype ='
    )
    (tmp_path / "file.toml").write_text(text)
    with ServiceProcess(tmp_path, {}, ["--config", "file.toml"]) as service:
        wait_for_log_text(
            service,
            "edgetech syncs Trap Tracker with Buoy Prod, Buoy Staging EdgeTech sync: every second",
        )
        wait_for_log_text(service, "RMW Hub daily sync: at 00:10 every day")
        wait_for_log_text(service, f"{service.http.base_url}/console")
        wait_until(lambda: sandbox.hub.write_count == 3 and not sandbox.find_mismatches())
        wait_until(lambda: len(service.http.get("/v1/status").json()["connections"]) == 2)
    assert not sandbox.portal.requests


def test_serve_reports_when_no_connections_are_configured(tmp_path):
    with ServiceProcess(tmp_path, {}) as service:
        wait_for_log_text(service, "There is nothing to sync")
        assert service.http.get("/v1/status").json()["connections"] == []


def test_one_unknown_integration_does_not_stop_the_schedule_of_another(sandbox, tmp_path):
    unknown = generate_id()
    arguments = [f"--integration={key}" for key in (unknown, sandbox.integration_ids["edgetech"])]
    with ServiceProcess(tmp_path, sandbox.build_environment(), arguments) as service:
        wait_for_log_text(service, "EdgeTech sync: every third minute")
        wait_for_log_text(service, f"{unknown} could not be read")
    assert "no such integration" in service.log_path.read_text()


@pytest.mark.parametrize("options", [["--config", "new.toml"], []])
def test_sandbox_printed_instructions_run_successfully(tmp_path, options):
    environment = build_isolated_environment(tmp_path, {"TMPDIR": str(tmp_path)})
    command = [
        sys.executable,
        "-m",
        "app.cli",
        "sandbox",
        "--port=0",
        "--sets=24",
        "--fish-every=0",
        *options,
    ]
    with subprocess.Popen(
        command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as running:
        try:
            text = ""
            while not text.endswith("/inbox\n"):
                text += next(running.stdout)
            first_steps = re.search(r"In another terminal:\n((?: .*\n)+)", text)[1]
            script = f'set -e\ngearsync() {{ "{sys.executable}" -m app.cli "$@"; }}\n{first_steps}'
            assert (
                subprocess.run(["sh", "-c", script], env=environment, cwd=tmp_path).returncode == 0
            )
            responses = [
                httpx.post(url, trust_env=False) for url in re.findall(r"POST (\S+)", text)
            ]
            assert [response.status_code for response in responses] == [200] * 7
            assert "/console" in text
        finally:
            running.terminate()
