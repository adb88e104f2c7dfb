"""The transport for --url. API_TOKEN is sent only to that URL: no redirect is followed."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from app.actions.operations.base import FallibleResponse, Operation, OperationRequest
from app.api.responses import Refusal
from app.cli.output import print_text
from app.errors import (
    ConfigurationError,
    CredentialsRejectedError,
    InvalidResponseError,
    NestingLimitError,
    SyncError,
    UnavailableError,
)
from app.reconcile.connection import normalize_url
from app.settings import Settings
from app.transport.decoding import MAX_RESPONSE_DEPTH, exceeds_json_depth
from app.transport.http_environment import (
    create_http_client,
    create_ssl_context,
    get_connection_hint,
)

# An operation may make several runs, each of which the service limits.
_TIMEOUT = httpx.Timeout(3600, connect=10)
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_UNKNOWN_ROUTE_DETAIL = "Not Found"  # Starlette's


class ServiceClient:
    """Calls operations on the service at `url`."""

    def __init__(self, url: str, settings: Settings) -> None:
        try:
            self.url = normalize_url(url, "/console", "/v1/status", "/v1/history")
            address = httpx.URL(self.url)
        except ValueError, httpx.InvalidURL:
            raise ConfigurationError(
                "--url must start with https:// or http://, and have no password or query."
            ) from None
        self._uses_tls = address.scheme == "https"

        self._token_name = "API_TOKEN" if settings.api_token else "API_READ_TOKEN"
        token = settings.api_token or settings.api_read_token
        self._headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        if token and not self._uses_tls and address.host not in _LOOPBACK_HOSTS:
            warning = f"Warning: http:// sends {self._token_name} unencrypted. Use https://."
            print_text(warning, "yellow", stderr=True)

    async def call[RequestT: OperationRequest, ResponseT](
        self, operation: Operation[RequestT, ResponseT], request: RequestT
    ) -> ResponseT:
        response = await self._send_request(operation, request)
        if exceeds_json_depth(response.content, MAX_RESPONSE_DEPTH):
            raise NestingLimitError(
                f"{self.url} sent JSON nested past the limit of {MAX_RESPONSE_DEPTH} levels. "
                "Check --url."
            )
        if response.is_success or issubclass(operation.response_type, FallibleResponse):
            with suppress(msgspec.DecodeError):
                content = b"null" if response.status_code == 204 else response.content
                return msgspec.json.decode(content, type=operation.response_type)
        raise self._build_response_error(operation, response)

    async def _send_request(
        self, operation: Operation[Any, Any], request: OperationRequest
    ) -> httpx.Response:
        fields = msgspec.to_builtins(request)
        path = re.sub(
            r"\{(\w+)\}", lambda match: quote(fields.pop(match[1]), safe=""), operation.path
        )
        body = query = None
        if operation.method == "POST":
            body = fields
        else:
            query = {name: value for name, value in fields.items() if value is not None}

        try:
            async with self._create_client() as client:
                return await client.request(
                    operation.method,
                    self.url + path,
                    params=query,
                    json=body,
                    headers=self._headers,
                )
        except httpx.LocalProtocolError, UnicodeError:
            raise ConfigurationError(
                f"{self._token_name} or an argument has characters that cannot be sent."
            ) from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            hint = get_connection_hint(self.url, error) if self._uses_tls else ""
            raise UnavailableError(
                f"{self.url} could not be reached ({type(error).__name__}). Check --url.{hint}"
            ) from None
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"{operation.method} {operation.path} to {self.url} got no complete response "
                f"({type(error).__name__}).{_get_unknown_outcome_hint(operation)}"
            ) from None

    def _create_client(self) -> httpx.AsyncClient:
        if self._uses_tls:
            return create_http_client(timeout=_TIMEOUT, verify=create_ssl_context())
        # A proxy that the environment names would see the token of an unencrypted request.
        return httpx.AsyncClient(timeout=_TIMEOUT, trust_env=False)

    def _build_response_error(
        self, operation: Operation[Any, Any], response: httpx.Response
    ) -> SyncError:
        status = response.status_code
        message = f"{operation.method} {operation.path} to {self.url} returned HTTP {status}"
        try:
            detail = msgspec.json.decode(response.content, type=Refusal).detail
        except msgspec.DecodeError:
            detail = None

        if status == 401 or (status == 403 and detail is None):
            cause = f"it rejected {self._token_name}" if self._headers else "it needs a token"
            return CredentialsRejectedError(f"{message}: {cause}. Set API_TOKEN to the service's.")
        if response.is_redirect:
            return InvalidResponseError(
                f"{message}, a redirect, which is not followed. Check --url."
            )
        if response.is_success:
            return InvalidResponseError(
                f"{message}, with a body that this version of gearsync cannot decode. Check --url."
            )
        if status in (404, 405) and detail in (None, _UNKNOWN_ROUTE_DETAIL):
            return InvalidResponseError(
                f"{message}: it has no such route. Check --url, and the service's version."
            )
        return UnavailableError(detail or f"{message}.{_get_unknown_outcome_hint(operation)}")


def _get_unknown_outcome_hint(operation: Operation[Any, Any]) -> str:
    if operation.is_read_only:
        return ""
    return " The service may still apply it; `gearsync history` shows its writes."
