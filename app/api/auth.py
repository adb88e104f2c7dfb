"""Authentication: by a bearer token, by a listed account's Google ID token, or by Cloud Run IAM."""

import base64
import hmac
import logging
import re
from collections.abc import Mapping
from typing import Any

import anyio
import msgspec
from pydantic import SecretStr

from app.domain.ids import sanitize_label
from app.errors import ConfigurationError, CredentialsRejectedError, SyncError, UnavailableError
from app.settings import Settings
from app.transport.deadline import Clock, Deadline
from app.transport.decoding import decode_response
from app.transport.http import HttpClientPool, ServiceLimits, UpstreamClient

log = logging.getLogger(__name__)

AUTH_SETTINGS_HINT = (
    "API_TOKEN, GOOGLE_CALLERS with INTEGRATION_SERVICE_URL, or TRUST_CLOUD_RUN_IAM=true"
)
_GOOGLE_SERVICE = ServiceLimits("google_certificates", max_concurrency=1, timeout_seconds=10)
_CERTIFICATES_URL = "https://www.googleapis.com/oauth2/v1/certs"
_ISSUERS = ("https://accounts.google.com", "accounts.google.com")
_MIN_CACHE_SECONDS = 60  # so that forged key IDs cannot make every request fetch the certificates
_DEFAULT_CACHE_SECONDS = 3600
_DOWNLOAD_TIMEOUT_SECONDS = 10
# google-auth distinguishes its errors only by their text, which may quote the token.
_TOKEN_ERROR_MESSAGES = {
    "Token expired": "it has expired",
    "Token used too early": "it is dated in the future; check this machine's clock",
    "Certificate for key id": "its key is not one of Google's",
    "verify token signature": (
        "its signature is wrong. If Cloud Run has removed it, set TRUST_CLOUD_RUN_IAM=true"
    ),
}


class Caller(msgspec.Struct, frozen=True):
    """An authenticated client."""

    name: str  # for the journal
    is_read_only: bool = False


class _TokenClaims(msgspec.Struct):
    email: str


def validate_startup_settings(settings: Settings) -> None:
    if settings.api_read_token and settings.api_read_token == settings.api_token:
        raise ConfigurationError("API_READ_TOKEN equals API_TOKEN. Give it another value.")
    if settings.google_callers and not settings.integration_service_url:
        raise ConfigurationError(
            "GOOGLE_CALLERS needs INTEGRATION_SERVICE_URL, the audience of their tokens. Set it."
        )
    # Gundi reports a runner without events as healthy, so rejecting every trigger would be silent.
    if settings.k_service and not has_auth_method(settings):
        raise ConfigurationError(
            f"On Cloud Run, authentication is required. Set {AUTH_SETTINGS_HINT}."
        )
    if settings.k_service and not settings.is_redis_configured:
        raise ConfigurationError(
            "On Cloud Run, replicas must share their leases. Set REDIS_URL or REDIS_HOST."
        )


def has_auth_method(settings: Settings) -> bool:
    return bool(settings.api_token or settings.google_callers or settings.trust_cloud_run_iam)


class Authenticator:
    """Checks each request's bearer token."""

    def __init__(self, settings: Settings, http_pool: HttpClientPool, clock: Clock) -> None:
        self._settings = settings
        self._http_pool = http_pool
        self._clock = clock
        self._allowed_accounts = set(settings.google_callers.lower().replace(",", " ").split())
        self._certificates: dict[str, str] = {}
        self._last_fetch_time = 0
        self._cache_expiry_time = 0
        self._download_lock = anyio.Lock()

    @property
    def hint(self) -> str:
        """The remedy for a request that is not authenticated."""
        if has_auth_method(self._settings) or self._settings.api_read_token:
            return "Send a valid bearer token."
        return f"Set {AUTH_SETTINGS_HINT}."

    async def authenticate_caller(self, headers: Mapping[str, str]) -> Caller | None:
        settings = self._settings
        token = _get_bearer_token(headers, "authorization")
        if _matches_secret(token, settings.api_read_token):
            return Caller("a caller with API_READ_TOKEN", is_read_only=True)
        if settings.trust_cloud_run_iam:
            return _identify_cloud_run_caller(headers)
        if _matches_secret(token, settings.api_token):
            return Caller("a caller with API_TOKEN")
        if token.count(".") != 2:
            return None
        try:
            return Caller(await self._verify_google_account(token))
        except CredentialsRejectedError as error:
            log.warning("Rejected an ID token: %s.", error)
            return None

    async def _verify_google_account(self, token: str) -> str:
        """Return the token's account. An error quotes a claim only if the signature is valid."""
        if not self._allowed_accounts:
            raise CredentialsRejectedError("GOOGLE_CALLERS is not set")
        claims = await self._decode_verified_claims(token)
        account = str(claims.get("email")).lower()
        audience = self._settings.integration_service_url
        if claims.get("iss") not in _ISSUERS:
            raise CredentialsRejectedError("its issuer is not Google")
        if claims.get("aud") != audience:
            token_audience = sanitize_label(claims.get("aud"), "missing")
            raise CredentialsRejectedError(
                f"its audience is {token_audience}, and INTEGRATION_SERVICE_URL is {audience}"
            )
        if claims.get("email_verified") is not True:
            raise CredentialsRejectedError("it names no verified e-mail address")
        if account not in self._allowed_accounts:
            account_label = account if account.endswith(".gserviceaccount.com") else "a person's"
            raise CredentialsRejectedError(
                f"its account ({account_label}) is not in GOOGLE_CALLERS"
            )
        return account

    async def _decode_verified_claims(self, token: str) -> Any:
        from google.auth import jwt  # slow to import, and often not needed

        try:
            header = jwt.decode_header(token)
            if header["alg"] != "RS256":
                raise CredentialsRejectedError("its algorithm is not RS256")
            return jwt.decode(
                token, certs=await self._get_certificates(header["kid"]), clock_skew_in_seconds=10
            )
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            for phrase, message in _TOKEN_ERROR_MESSAGES.items():
                if phrase in str(error):
                    raise CredentialsRejectedError(message) from None
            raise CredentialsRejectedError("it is malformed") from None

    async def _get_certificates(self, key_id: str) -> dict[str, str]:
        async with self._download_lock:
            now = self._clock.now()
            is_stale = now >= self._cache_expiry_time or key_id not in self._certificates
            if is_stale and now - self._last_fetch_time >= _MIN_CACHE_SECONDS:
                self._last_fetch_time = now
                try:
                    await self._download_certificates()
                except SyncError as error:
                    log.warning("Google's certificates could not be refreshed: %s", error)
        if not self._certificates:
            raise UnavailableError(
                "Google's certificates cannot be fetched, so the caller's token cannot be checked."
            )
        return self._certificates

    async def _download_certificates(self) -> None:
        deadline = Deadline(_DOWNLOAD_TIMEOUT_SECONDS, self._clock)
        google = UpstreamClient(
            self._http_pool, deadline, _GOOGLE_SERVICE, "Google", _CERTIFICATES_URL
        )
        response = await google.send_request("GET", "")
        if response.status != 200:
            raise UnavailableError(f"GET {_CERTIFICATES_URL} returned HTTP {response.status}.")
        self._certificates = decode_response(response.body, dict[str, str], "Google")
        max_age = re.search(r"max-age=(\d+)", response.headers.get("cache-control", ""))
        cache_seconds = int(max_age[1]) if max_age else _DEFAULT_CACHE_SECONDS
        self._cache_expiry_time = self._clock.now() + cache_seconds


def _get_bearer_token(headers: Mapping[str, str], header_name: str) -> str:
    scheme, _, token = headers.get(header_name, "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _matches_secret(token: str, secret: SecretStr | None) -> bool:
    if not token or secret is None:
        return False
    return hmac.compare_digest(token.encode(), secret.get_secret_value().encode())


def _identify_cloud_run_caller(headers: Mapping[str, str]) -> Caller:
    """Name the account of the ID token that Cloud Run has verified, and passes on unsigned.

    Cloud Run checks X-Serverless-Authorization if it is present, as it is behind `gcloud run
    services proxy`. Authorization is then unchecked, so it must not name the caller.
    """
    header_name = "authorization"
    if "x-serverless-authorization" in headers:
        header_name = "x-serverless-authorization"
    try:
        payload = _get_bearer_token(headers, header_name).split(".")[1]
        claims = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_TokenClaims)
    except IndexError, ValueError, RecursionError:
        return Caller("a caller authenticated by Cloud Run")
    return Caller(f"{sanitize_label(claims.email, 'a caller')} (authenticated by Cloud Run)")
