"""Authentication, with Google keys that the tests generate."""

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import crypt, jwt

from app.api.auth import Authenticator, validate_startup_settings
from app.errors import ConfigurationError, UnavailableError
from app.transport.deadline import Clock
from app.transport.http import HttpClientPool
from app.transport.metrics import Metrics
from tests.support.harness import HOUR, FakeClock, build_settings

AUDIENCE = "https://runner.example/"
ACCOUNT = "pusher@project.iam.gserviceaccount.com"
GOOGLE_KEY, OTHER_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))


class FakeGoogleAuth:
    def __init__(self, directory, **variables):
        self.keys = {"k1": GOOGLE_KEY}
        self.downloads = 0
        self.status = 200
        self.clock = FakeClock()
        settings = build_settings(
            {
                "GOOGLE_CALLERS": f"a@b.example, {ACCOUNT.upper()}",
                "INTEGRATION_SERVICE_URL": AUDIENCE,
                **variables,
            },
            directory,
        )
        self.authenticator = Authenticator(
            settings,
            HttpClientPool(Metrics(), httpx.MockTransport(self.serve_certificates)),
            self.clock,
        )

    def serve_certificates(self, request):
        self.downloads += 1
        as_pem = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        body = {
            name: key.public_key().public_bytes(*as_pem).decode() for name, key in self.keys.items()
        }
        return httpx.Response(
            self.status, json=body, headers={"cache-control": f"public, max-age={2 * HOUR}"}
        )

    async def get_caller_name(self, authorization):
        caller = await self.authenticator.authenticate_caller({"authorization": authorization})
        return caller and caller.name

    async def is_authenticated(
        self, key=GOOGLE_KEY, key_id="k1", age=0, omitted_claim=None, **claim_overrides
    ):
        now = Clock().now() - age
        claims = {
            "iss": "https://accounts.google.com",
            "aud": AUDIENCE,
            "iat": now,
            "exp": now + HOUR,
        }
        claims |= {"email": ACCOUNT, "email_verified": True} | claim_overrides
        claims.pop(omitted_claim, None)
        token = jwt.encode(crypt.RSASigner(key, key_id), claims)
        return await self.get_caller_name(f"Bearer {token.decode()}")


@pytest.mark.parametrize(
    ("invalid_claims", "expected_log_text"),
    [
        ({"key": OTHER_KEY}, "signature is wrong"),
        ({"key_id": "unknown"}, "not one of Google's"),
        (
            {"aud": AUDIENCE.rstrip("/")},
            f"audience is {AUDIENCE[:-1]}, and INTEGRATION_SERVICE_URL is {AUDIENCE}",
        ),
        ({"age": 2 * HOUR}, "expired"),
        ({"age": -HOUR}, "future"),
        (
            {"email": "stranger@p.iam.gserviceaccount.com"},
            "(stranger@p.iam.gserviceaccount.com) is not in GOOGLE_",
        ),
        ({"email": "someone@example.com"}, "(a person's) is not in GOOGLE_CALLERS"),
        ({"email_verified": False}, "no verified"),
        ({"omitted_claim": "email_verified"}, "no verified"),
        ({"iss": "https://accounts.example"}, "issuer"),
    ],
)
async def test_id_token_is_fully_validated_and_failed_check_is_logged(
    tmp_path, caplog, invalid_claims, expected_log_text
):
    google = FakeGoogleAuth(tmp_path)
    assert await google.is_authenticated() == ACCOUNT
    assert await google.is_authenticated(**invalid_claims) is None
    assert expected_log_text in caplog.text
    assert "eyJ" not in caplog.text


async def test_cloud_run_caller_is_identified_by_its_token(tmp_path):
    google = FakeGoogleAuth(tmp_path, TRUST_CLOUD_RUN_IAM="true")
    assert await google.is_authenticated(OTHER_KEY) == f"{ACCOUNT} (authenticated by Cloud Run)"
    assert google.downloads == 0
    assert {await google.get_caller_name(header) for header in ("", "Bearer a.é.c")} == {
        "a caller authenticated by Cloud Run"
    }


async def test_caller_behind_cloud_run_proxy_is_named_by_the_verified_header(tmp_path):
    google = FakeGoogleAuth(tmp_path, TRUST_CLOUD_RUN_IAM="true")

    def build_header(email):
        token = jwt.encode(crypt.RSASigner(OTHER_KEY), {"email": email}).decode()
        return f"Bearer {token.rpartition('.')[0]}.SIGNATURE_REMOVED_BY_GOOGLE"

    caller = await google.authenticator.authenticate_caller(
        {
            "x-serverless-authorization": build_header("operator@example.org"),
            "authorization": build_header("other@example.org"),
        }
    )

    assert caller.name == "operator@example.org (authenticated by Cloud Run)"


def test_redis_url_satisfies_cloud_run_store_requirement(tmp_path):
    variables = {
        "K_SERVICE": "gearsync",
        "API_TOKEN": "s3cret",
        "REDIS_URL": "rediss://redis.example",
    }
    assert validate_startup_settings(build_settings(variables, tmp_path)) is None


@pytest.mark.parametrize(
    "header",
    [
        "",
        "Bearer",
        "Bearer wrong",
        "Basic s3cret",
        "Bearer é",
        "Bearer e30.e30.",
        "Bearer W10.W10.x",
        "Bearer eyJhbGciOiJub25lIn0.e30.",
    ],
)
async def test_other_tokens_are_rejected_without_fetching_certificates(tmp_path, header):
    google = FakeGoogleAuth(tmp_path, API_TOKEN="s3cret")
    assert await google.get_caller_name("bearer  s3cret")
    assert not await google.get_caller_name(header)
    assert google.downloads == 0


async def test_certificates_are_cached_and_refetched_for_unknown_key(tmp_path):
    google = FakeGoogleAuth(tmp_path)
    assert [await google.is_authenticated(key_id=name) for name in ("k1", "k2", "k3", "k1")] == [
        ACCOUNT,
        None,
        None,
        ACCOUNT,
    ]
    google.clock.time += HOUR
    assert await google.is_authenticated()
    assert google.downloads == 1
    google.keys = {"k2": OTHER_KEY}
    assert await google.is_authenticated(OTHER_KEY, "k2")
    assert not await google.is_authenticated()
    assert google.downloads == 2
    google.clock.time = google.clock.time + 3 * HOUR
    google.status = 500
    assert await google.is_authenticated(OTHER_KEY, "k2")
    assert google.downloads == 3


async def test_unavailable_certificates_cause_outage_error_not_rejection(tmp_path):
    google = FakeGoogleAuth(tmp_path)
    google.status = 500
    with pytest.raises(UnavailableError):
        await google.is_authenticated()


@pytest.mark.parametrize(
    ("variables", "variable_name"),
    [
        ({"K_SERVICE": "gearsync", "REDIS_HOST": "redis", "API_TOKEN": " "}, "API_TOKEN"),
        ({"K_SERVICE": "gearsync", "TRUST_CLOUD_RUN_IAM": "true"}, "REDIS_HOST"),
        ({"API_TOKEN": "same", "API_READ_TOKEN": "same"}, "API_READ_TOKEN"),
        ({"GOOGLE_CALLERS": ACCOUNT}, "INTEGRATION_SERVICE_URL"),
    ],
)
def test_invalid_service_configuration_fails_at_startup(tmp_path, variables, variable_name):
    with pytest.raises(ConfigurationError, match=variable_name):
        validate_startup_settings(build_settings(variables, tmp_path))
