"""Redis as cloud providers host it: in cluster mode, with a private CA, and with many callers."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import pytest
import redis
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from app.errors import ConfigurationError, StateUnavailableError, UnsupportedStoreError
from app.sandbox.service_process import ServiceProcess, build_isolated_environment
from app.storage.redis import RedisStore
from tests.conftest import find_free_port, is_listening, require_executable, wait_until
from tests.support.cli_output import get_output_text

CLUSTER_SLOT_COUNT = 16384


@pytest.fixture
def start_redis(tmp_path):
    with ExitStack() as stack:

        def start_server(port, *options):
            command = [
                require_executable("redis-server"),
                "--bind",
                "127.0.0.1",
                "--save",
                "",
                "--dir",
                tmp_path,
                *options,
            ]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(process.kill)
            wait_until(lambda: is_listening(port))

        yield start_server


@pytest.fixture
def empty_cluster_port(start_redis):
    """A cluster node that serves no slot."""
    port = find_free_port()
    start_redis(
        port,
        "--port",
        str(port),
        "--cluster-enabled",
        "yes",
        "--cluster-port",
        str(find_free_port()),
    )
    return port


@pytest.fixture
def cluster_port(empty_cluster_port):
    """A one-node cluster, which accepts every single-key command."""
    with redis.Redis("127.0.0.1", empty_cluster_port) as client:
        client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, CLUSTER_SLOT_COUNT - 1)
        wait_until(lambda: client.cluster("INFO")["cluster_state"] == "ok")
    return empty_cluster_port


def test_sync_on_cluster_fails_before_any_write(run_cli, sandbox, cluster_port):
    sandbox.fleet.populate(3)

    result = run_cli("sync", REDIS_URL=f"redis://127.0.0.1:{cluster_port}")
    audit_result = run_cli("audit", "--json")

    assert result.returncode == 2
    assert "runs in cluster mode" in get_output_text(result)
    assert audit_result.returncode == 1, "the sites must still differ from their sources"


@pytest.mark.parametrize("database", [0, 3])
async def test_cluster_without_slots_is_rejected(empty_cluster_port, database):
    store = RedisStore("127.0.0.1", empty_cluster_port, database)

    with pytest.raises(UnsupportedStoreError, match="cluster mode"):
        await store.ping()
    await store.close()


@pytest.mark.parametrize(
    "arguments", [["app.cli", "serve"], ["uvicorn", "app.main:app"]], ids=["serve", "uvicorn"]
)
def test_service_startup_fails_on_cluster(empty_cluster_port, tmp_path, arguments):
    environment = build_isolated_environment(
        tmp_path, {"REDIS_URL": f"redis://127.0.0.1:{empty_cluster_port}"}
    )
    command = [sys.executable, "-m", *arguments, "--port", str(find_free_port())]

    result = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60
    )

    assert result.returncode != 0
    assert "runs in cluster mode" in " ".join(result.stderr.split())


def test_readiness_reflects_store_and_needs_no_token(start_redis, tmp_path):
    port = find_free_port()
    with ServiceProcess(tmp_path, {"REDIS_URL": f"redis://127.0.0.1:{port}"}) as service:
        url = service.http.base_url.join("/ready")
        response_before = httpx.get(url, trust_env=False, timeout=60)
        start_redis(port, "--port", str(port))
        response_after = httpx.get(url, trust_env=False, timeout=60)

    assert response_before.status_code == 503
    assert response_before.json() == {"ready": False}
    assert response_after.status_code == 200
    assert response_after.json() == {"ready": True}


async def test_callers_beyond_the_pool_size_wait_for_a_connection(redis_server):
    store = RedisStore("127.0.0.1", redis_server.port)
    await store.put("group", "name", b"value")

    values = await asyncio.gather(*(store.get("group", "name") for _ in range(300)))
    await store.close()

    assert values == [b"value"] * 300


def write_certificate(path, subject, public_key, issuer_key, extension):
    """Write a certificate that has no Authority Key Identifier, like Memorystore's."""
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=Private CA"),
        subject_name=x509.Name.from_rfc4514_string(subject),
        public_key=public_key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=1),
    )
    certificate = builder.add_extension(extension, critical=False).sign(issuer_key, hashes.SHA256())
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


def create_ca(path):
    key = ec.generate_private_key(ec.SECP256R1())
    write_certificate(
        path, "CN=Private CA", key.public_key(), key, x509.BasicConstraints(ca=True, path_length=0)
    )
    return key


@pytest.fixture
def start_tls_redis(start_redis, tmp_path):
    """Start a Redis whose certificate is signed by ca.pem, and return its URL."""

    def start_server(certified_address):
        ca_key = create_ca(tmp_path / "ca.pem")
        key = ec.generate_private_key(ec.SECP256R1())
        alternative_name = x509.SubjectAlternativeName(
            [x509.IPAddress(ip_address(certified_address))]
        )
        write_certificate(
            tmp_path / "server.pem", "CN=redis", key.public_key(), ca_key, alternative_name
        )
        key_pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        (tmp_path / "server.key").write_bytes(key_pem)
        port = find_free_port()
        certificate_options = [
            "--tls-cert-file",
            tmp_path / "server.pem",
            "--tls-key-file",
            tmp_path / "server.key",
        ]
        start_redis(
            port,
            "--port",
            "0",
            "--tls-port",
            str(port),
            "--tls-auth-clients",
            "no",
            *certificate_options,
        )
        return f"rediss://127.0.0.1:{port}"

    return start_server


async def test_private_ca_without_key_identifiers_is_trusted(start_tls_redis, tmp_path):
    store = RedisStore.from_url(f"{start_tls_redis('127.0.0.1')}?ssl_ca_certs={tmp_path}/ca.pem")

    await store.put("group", "name", b"value")

    assert await store.get("group", "name") == b"value"
    await store.close()


@pytest.mark.parametrize(
    ("certified_address", "ca_file", "expected_reason"),
    [
        ("127.0.0.1", "other-ca.pem", "signature failure"),
        ("127.0.0.2", "ca.pem", "IP address mismatch"),
    ],
)
async def test_wrong_ca_or_host_is_rejected(
    start_tls_redis, tmp_path, certified_address, ca_file, expected_reason
):
    create_ca(tmp_path / "other-ca.pem")
    store = RedisStore.from_url(
        f"{start_tls_redis(certified_address)}?ssl_ca_certs={tmp_path / ca_file}"
    )

    with pytest.raises(StateUnavailableError, match=expected_reason) as raised:
        await store.ping()
    await store.close()

    assert "add ?ssl_ca_certs" not in str(raised.value)


def test_missing_ca_file_is_reported(tmp_path):
    with pytest.raises(
        ConfigurationError, match=r"REDIS_URL \(ssl_ca_certs\) cannot be loaded: No such file"
    ):
        RedisStore.from_url(
            f"rediss://127.0.0.1:{find_free_port()}?ssl_ca_certs={tmp_path}/missing.pem"
        )
