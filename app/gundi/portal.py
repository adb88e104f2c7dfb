"""The portal's API: gundi-client-v2, with this project's errors and retry policy."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import anyio
import httpx
import msgspec

from app.errors import (
    ConfigurationError,
    CredentialsRejectedError,
    InvalidResponseError,
    NotFoundError,
    SyncError,
    UnavailableError,
    UnreachableError,
)
from app.gundi.client_loader import import_gundi_client
from app.settings import Settings
from app.transport.deadline import Deadline
from app.transport.http import RETRYABLE_STATUSES
from app.transport.http_environment import create_ssl_context

if TYPE_CHECKING:  # slow to import, and a connections file needs none of it
    from gundi_core.schemas.v2 import Connection, Integration

_SERVICE_NAME = "the Gundi portal"
_TIMEOUT_SECONDS = 45
_MAX_CONCURRENCY = 8
_MAX_REASON_LENGTH = 400
_CREDENTIAL_VARIABLES = (
    "KEYCLOAK_ISSUER, KEYCLOAK_CLIENT_ID, KEYCLOAK_CLIENT_SECRET and KEYCLOAK_AUDIENCE"
)

type _LibraryCall = Callable[[Any], Awaitable[Any]]


class PortalClient:
    """The requests that this service sends to the portal, as its own OAuth client."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._library = import_gundi_client() if settings.gundi_api_base_url else None
        self._client: Any = None
        self._request_slots = anyio.Semaphore(_MAX_CONCURRENCY)

    async def fetch_integration(self, integration_id: str, deadline: Deadline) -> Integration:
        integration: Integration = await self._call_with_retries(
            f"GET /v2/integrations/{integration_id}/",
            lambda client: client.get_integration_details(integration_id),
            deadline,
        )
        return integration

    async def fetch_connection(self, integration_id: str, deadline: Deadline) -> Connection | None:
        """Return None for an integration that no route uses."""
        try:
            connection: Connection = await self._call_with_retries(
                f"GET /v2/connections/{integration_id}/",
                lambda client: client.get_connection_details(integration_id),
                deadline,
            )
        except NotFoundError:
            return None
        return connection

    async def fetch_api_key(self, integration_id: str, deadline: Deadline) -> str:
        api_key: str | None = await self._call_with_retries(
            f"GET /v2/integrations/{integration_id}/api-key/",
            lambda client: client.get_integration_api_key(integration_id),
            deadline,
        )
        if not api_key:
            raise ConfigurationError(
                "The Gundi portal has no API key for this integration, which send_observations "
                "requires."
            )
        return api_key

    async def register_integration_type(self, payload: dict[str, Any], deadline: Deadline) -> None:
        async def post_type(client: Any) -> None:
            try:
                await client.register_integration_type(payload)
            except import_gundi_client().GundiAPIError as error:
                prefix = f"The Gundi portal rejected the type {payload['value']}"
                if error.status_code == 400:
                    # A registration holds no secret, so the response can be quoted.
                    reason = _parse_rejection_reason(error.detail)
                    raise ConfigurationError(f"{prefix} (HTTP 400): {reason}") from None
                if error.status_code == 403:
                    raise CredentialsRejectedError(
                        f"{prefix} (HTTP 403). The account of KEYCLOAK_CLIENT_ID must be a "
                        "superuser to register types."
                    ) from None
                raise

        await self._call_with_retries("POST /v2/integrations/types/", post_type, deadline)

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()

    def _get_client(self) -> Any:
        if not self._library:
            raise ConfigurationError(
                "No portal is set. Set GUNDI_API_BASE_URL, or use a connections file (--config)."
            )
        if self._client:
            return self._client
        # The library loads the same certificates, but its error names no variable.
        create_ssl_context()
        settings = self._settings
        secret = settings.oauth_client_secret
        self._client = self._library.GundiClient(
            base_url=settings.gundi_api_base_url,
            oauth_issuer=settings.oauth_issuer,
            oauth_client_id=settings.oauth_client_id,
            oauth_client_secret=secret and secret.get_secret_value(),
            oauth_audience=settings.oauth_audience,
            max_http_retries=0,
        )
        return self._client

    async def _call_with_retries(self, request: str, call: _LibraryCall, deadline: Deadline) -> Any:
        """`request` is the method and the path, for error messages."""
        client = self._get_client()
        library = import_gundi_client()
        operation = f"{request} to {_SERVICE_NAME}"

        async def run_attempt() -> Any:
            try:
                async with deadline.limit_wait(operation, _TIMEOUT_SECONDS), self._request_slots:
                    return await call(client)
            except library.AuthenticationError as error:
                raise _translate_token_error(error) from None
            except library.GundiAPIError as error:
                raise _translate_status(operation, error.status_code) from None
            except httpx.HTTPError as error:
                raise UnreachableError(
                    f"{operation} got no response ({type(error).__name__}). "
                    "Check GUNDI_API_BASE_URL."
                ) from None
            except library.GundiClientError, ValueError:
                raise InvalidResponseError(
                    f"{operation} returned an invalid response. Check GUNDI_API_BASE_URL."
                ) from None

        return await deadline.call_with_retries(operation, run_attempt)


def _translate_status(operation: str, status: int) -> SyncError:
    message = f"{operation} returned HTTP {status}."
    if status in RETRYABLE_STATUSES:
        return UnreachableError(f"{message} The next run retries.")
    if status in (401, 403):
        return CredentialsRejectedError(f"{message} Check {_CREDENTIAL_VARIABLES}.")
    if status == 404:
        return NotFoundError(f"{message} Check the ID, and GUNDI_API_BASE_URL.")
    return UnavailableError(f"{message} The next run retries.")


def _translate_token_error(error: Any) -> SyncError:
    """The library raises AuthenticationError for every failure to get a token, an outage too."""
    operation = f"The sign-in to {_SERVICE_NAME}"
    # A failed OIDC discovery has neither `status_code` nor `transport`; only its cause tells.
    cause = error.__cause__
    if isinstance(cause, httpx.HTTPStatusError):
        status = cause.response.status_code
        message = f"{operation} returned HTTP {status}."
        if status in RETRYABLE_STATUSES:
            return UnreachableError(f"{message} The next run retries.")
        if status >= 500:
            return UnavailableError(f"{message} The next run retries.")
        return CredentialsRejectedError(f"{message} Check {_CREDENTIAL_VARIABLES}.")
    if isinstance(cause, httpx.HTTPError):
        return UnreachableError(
            f"{operation} got no response ({type(cause).__name__}). Check KEYCLOAK_ISSUER."
        )
    return CredentialsRejectedError(
        f"{operation} gave no token: a setting is missing, or the issuer's response is invalid. "
        f"Check {_CREDENTIAL_VARIABLES}."
    )


def _parse_rejection_reason(body: str) -> str:
    """The portal responds with each field's errors: {"service_url": ["Enter a valid URL."]}."""
    try:
        reason = _format_field_errors(msgspec.json.decode(body))
    except msgspec.DecodeError, RecursionError:
        reason = body
    printable = "".join(character if character.isprintable() else " " for character in reason)
    return " ".join(printable.split())[:_MAX_REASON_LENGTH] or "it gave no reason."


def _format_field_errors(errors: object) -> str:
    if isinstance(errors, dict):
        return " ".join(f"{name}: {_format_field_errors(value)}" for name, value in errors.items())
    if isinstance(errors, list):
        return " ".join(map(_format_field_errors, errors))
    return str(errors)
