"""Commands that query a running service with --url."""

import json

import pytest
from httpx import Response

from app.sandbox.service_process import ServiceProcess
from tests.conftest import find_free_port
from tests.support.cli_output import get_output_text

ELSEWHERE = {"GEARSYNC_CONFIG": "", "STATE_DIR": "elsewhere"}


@pytest.fixture
def service(run_cli, sandbox, tmp_path):
    """A service on the commands' store, and the options and variables that call it remotely."""
    with ServiceProcess(tmp_path, sandbox.build_environment()) as process:
        token = process.http.headers["authorization"].removeprefix("Bearer ")
        process.run_command = lambda *arguments, **variables: run_cli(
            *arguments,
            f"--url={process.http.base_url}/",
            **{**ELSEWHERE, "API_TOKEN": token, **variables},
        )
        yield process


def test_remote_service_returns_same_results(run_cli, sandbox, service, tmp_path):
    sandbox.fleet.populate(4)
    assert "recorded no run" in get_output_text(service.run_command("status"))
    run_cli(
        "sync",
        "--yes",
        *(f"--integration={key}" for key in reversed(sandbox.integration_ids.values())),
    )

    process = service.run_command("status", GEARSYNC_CONFIG="not-needed.toml")
    assert process.returncode == 0
    assert get_output_text(process).count("2 live") == 5
    filtered_status = json.loads(
        service.run_command(
            "status", "--json", "--integration", sandbox.integration_ids["rmwhub"].upper()
        ).stdout
    )
    assert [connection["name"] for connection in filtered_status["connections"]] == ["rmwhub"]
    for question in (
        ["--since", "1h"],
        [sandbox.fleet.deployed_trawls[0].record["set_id"], "--json"],
    ):
        assert (
            service.run_command("history", *question).stdout == run_cli("history", *question).stdout
        )
    service.run_command("history", "--csv", "there.csv")
    run_cli("history", "--csv", "here.csv")
    assert (tmp_path / "there.csv").read_bytes() == (tmp_path / "here.csv").read_bytes()
    assert len((tmp_path / "here.csv").read_bytes().splitlines()) == 1 + sandbox.write_count

    assert "rejected API_TOKEN" in get_output_text(
        service.run_command("status", API_TOKEN="s3cret")
    )
    assert "needs a token" in get_output_text(service.run_command("history", API_TOKEN=""))


def test_token_is_sent_only_to_given_url(run_cli, sandbox):
    site = sandbox.sites[0]
    inbox = sandbox.alert_receiver
    site.inject_fault(
        response=lambda _: Response(307, headers={"location": f"{sandbox.url}/inbox/heartbeat"})
    )
    proxy = f"http://127.0.0.1:{find_free_port()}"
    process = run_cli(
        "status", "--url", sandbox.get_site_url(site), API_TOKEN="s3cret", HTTP_PROXY=proxy
    )
    assert process.returncode == 2
    assert "redirect" in get_output_text(process)
    assert "s3cret" not in get_output_text(process)
    assert [request.headers["authorization"] for request in site.requests] == ["Bearer s3cret"]
    assert not inbox.requests


def test_unreachable_service_url_is_reported(run_cli, sandbox):
    for url, expected_text in (
        (f"http://127.0.0.1:{find_free_port()}", "could not be reached"),
        (sandbox.url, "no such route"),
    ):
        process = run_cli("status", "--url", url)
        assert process.returncode == 2
        assert url in get_output_text(process)
        assert expected_text in get_output_text(process)
