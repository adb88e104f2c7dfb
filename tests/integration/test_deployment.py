"""Environment variables, ignore files, the installer, and prohibited Starlette features."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import app
from app.sandbox.service_process import ServiceProcess
from tests.conftest import find_free_port
from tests.support.cli_output import get_output_text

ROOT = Path(__file__).parents[2]
PRIVATE_FILES = [
    ".env",
    "app/season.csv",
    "audit.geojson",
    "audit.html",
    "backup.rdb",
    "backup.sqlite3",
    "ca.pem",
    "docker/real.env",
    "docker/real.toml",
    "env.yaml",
    "gearsync.toml",
    "production.toml",
    "season.csv",
    "token.json",
]
# The features with advisories in docs/security.md: file responses, HTTPEndpoint and form parsing.
VULNERABLE_IMPORTS = {"FileResponse", "StaticFiles", "HTTPEndpoint", "Form", "File", "UploadFile"}
VULNERABLE_REQUEST_ATTRIBUTES = {"url", "base_url", "url_for", "form"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HTTPS_PROXY", "ftp://user:s3cret@127.0.0.1"),
        ("http_proxy", "http://user:s3cret@127.0.0.1:port"),
        ("ALL_PROXY", "socks5://user:s3cret@127.0.0.1"),
        ("NO_PROXY", "127.0.0.1,fd00::/8"),
        ("SSL_CERT_FILE", "missing.pem"),
        ("SSL_CERT_FILE", "sandbox.toml"),
        ("SSL_CERT_DIR", "missing"),
    ],
)
def test_invalid_http_variable_is_named(run_cli, name, value):
    result = run_cli("sync", **{name: value})

    assert result.returncode == 2
    assert name in get_output_text(result)
    assert "s3cret" not in get_output_text(result)


@pytest.mark.parametrize(
    ("name", "value"), [("HTTPS_PROXY", "ftp://127.0.0.1"), ("SSL_CERT_FILE", "missing.pem")]
)
def test_invalid_http_variable_is_named_for_a_remote_command(run_cli, name, value):
    result = run_cli("status", "--url", f"https://127.0.0.1:{find_free_port()}", **{name: value})

    assert result.returncode == 2
    assert name in get_output_text(result)


def test_invalid_certificate_variable_is_named_for_the_portal(run_cli):
    result = run_cli(
        "register", "--service-url", "https://runner.example", SSL_CERT_FILE="missing.pem"
    )

    assert result.returncode == 2
    assert "SSL_CERT_FILE=missing.pem" in get_output_text(result)


def test_invalid_http_variable_is_named_for_the_heartbeat(run_cli):
    heartbeat_url = f"http://127.0.0.1:{find_free_port()}"

    result = run_cli("check", "--alerts", HEARTBEAT_URL=heartbeat_url, SSL_CERT_FILE="missing.pem")

    assert "The heartbeat SSL_CERT_FILE=missing.pem" in get_output_text(result)


def test_unreachable_proxy_is_named(run_cli):
    proxy_url = f"http://127.0.0.1:{find_free_port()}"

    result = run_cli(
        "status", "--url", f"https://127.0.0.1:{find_free_port()}", HTTPS_PROXY=proxy_url
    )

    assert "proxy in HTTPS_PROXY" in get_output_text(result)


def test_register_sends_the_configured_description(run_cli, sandbox):
    variables = {
        "INTEGRATION_TYPE_SLUG": "rmwhub",
        "INTEGRATION_TYPE_DESCRIPTION": "Hub gear, staging",
    }

    run_cli("register", "--service-url", "https://runner.example", **variables)

    assert sandbox.portal.types["rmwhub"]["description"] == "Hub gear, staging"


def list_included_files(ignore_file, paths, directory):
    """Apply an ignore file with git, whose syntax gcloud shares."""
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).touch()
    subprocess.run(["git", "init", "--quiet"], cwd=directory, check=True)
    command = ["git", "ls-files", "--others", f"--exclude-from={ROOT / ignore_file}"]
    return subprocess.check_output(command, cwd=directory, text=True).splitlines()


@pytest.mark.parametrize("ignore_file", [".gitignore", ".gcloudignore"])
def test_exports_backups_and_configuration_are_ignored(ignore_file, tmp_path):
    assert list_included_files(ignore_file, PRIVATE_FILES, tmp_path) == []


def test_cloud_build_receives_every_file_that_the_image_needs(tmp_path):
    source_files = subprocess.check_output(
        ["git", "ls-files", "app"], cwd=ROOT, text=True
    ).splitlines()
    package_files = [
        "LICENSE",
        "NOTICE",
        "README.md",
        "pyproject.toml",
        "requirements.in",
        "requirements.txt",
    ]
    expected = {"Dockerfile", *package_files, *source_files}

    assert set(list_included_files(".gcloudignore", expected, tmp_path)) == expected


@pytest.fixture
def outdated_checkout(tmp_path):
    """The installer beside a .venv whose interpreter fails the version check. pip has no index."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/install", tmp_path / "scripts")
    (tmp_path / "requirements.txt").touch()
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/pyvenv.cfg").write_text("version = 3.11.2\n")
    (tmp_path / ".venv/bin/python").symlink_to(shutil.which("false"))
    return tmp_path


def run_installer(checkout, python):
    environment = {"PATH": os.environ["PATH"], "PYTHON": python, "PIP_NO_INDEX": "1"}
    return subprocess.run(
        [checkout / "scripts/install"], env=environment, capture_output=True, text=True
    )


def test_installer_replaces_an_outdated_environment(outdated_checkout):
    run_installer(outdated_checkout, sys.executable)

    version = subprocess.check_output(
        [outdated_checkout / ".venv/bin/python", "--version"], text=True
    )
    assert version.split()[1] == sys.version.split()[0]


def test_installer_without_a_supported_python_says_what_to_install(outdated_checkout):
    result = run_installer(outdated_checkout, "false")

    assert result.returncode == 2
    assert "requires Python 3.14 or later" in result.stderr
    assert (outdated_checkout / ".venv/pyvenv.cfg").exists()


def test_source_uses_no_starlette_feature_with_an_advisory():
    usages = []
    for path in Path(app.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported_names = {
            alias.name
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("fastapi", "starlette"))
            for alias in node.names
        }
        usages += [(path.name, name) for name in imported_names & VULNERABLE_IMPORTS]
        if "Request" in imported_names:
            attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
            request_attributes = {
                node.attr for node in attributes if ast.unparse(node.value) == "request"
            }
            usages += [
                (path.name, name) for name in request_attributes & VULNERABLE_REQUEST_ATTRIBUTES
            ]

    assert usages == []


def test_trailing_slash_causes_no_redirect(tmp_path):
    """Starlette builds the redirect's target from the Host header."""
    with ServiceProcess(tmp_path, {}) as service:
        response = service.http.get("/v1/status/")

    assert response.status_code == 404
