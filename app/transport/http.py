"""HTTP to other services: pooled, retried, limited in size and time, and never redirected."""

import io
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from ssl import SSLContext
from typing import IO, Any

import httpx
import msgspec

from app import __version__
from app.errors import (
    ConfigurationError,
    CredentialsRejectedError,
    InvalidResponseError,
    ResponseTooLargeError,
    SyncError,
    UnavailableError,
    UnreachableError,
)
from app.transport.deadline import Deadline
from app.transport.http_environment import (
    create_http_client,
    create_ssl_context,
    get_connection_hint,
)
from app.transport.limiter import Priority, RequestLimiter, get_current_priority
from app.transport.metrics import Metrics

MIB = 1 << 20
RETRYABLE_STATUSES = (429, 502, 503, 504)
_CONNECT_TIMEOUT_SECONDS = 10
_KEEPALIVE_SECONDS = 200  # longer than the 3 minutes between scheduled runs
_MIN_VALID_YEAR = 2000  # a server without a clock reports 1970


@dataclass(frozen=True)
class ServiceLimits:
    """A kind of service, and the limits on requests to it."""

    kind: str
    max_concurrency: int  # requests in flight from the whole process
    timeout_seconds: float
    max_response_bytes: int = MIB
    # A file server's paths are signed, and it may label a stored gzip file as an encoding.
    is_file_server: bool = False
    retryable_statuses: tuple[int, ...] = RETRYABLE_STATUSES


@dataclass(frozen=True)
class HttpResponse:
    """A response whose body has been read."""

    operation: str  # such as "GET /gear/ to Buoy Prod", without the query
    status: int
    headers: httpx.Headers
    body: bytes

    @property
    def is_html(self) -> bool:
        return self.body.lstrip().startswith(b"<")

    @property
    def summary(self) -> str:
        """The start of an error message."""
        return f"{self.operation} returned HTTP {self.status}"


class HttpClientPool:
    """The process's connections and request limiters, by service URL."""

    def __init__(self, metrics: Metrics, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self.metrics = metrics
        self._transport = transport
        self._clients: list[httpx.AsyncClient] = []
        self._idle_clients: dict[tuple[str, str], list[httpx.AsyncClient]] = defaultdict(list)
        self._limiters: dict[tuple[str, str], RequestLimiter] = {}

    @cached_property
    def _ssl_context(self) -> SSLContext:
        return create_ssl_context()

    @contextmanager
    def acquire_client(self, kind: str, base_url: str) -> Iterator[httpx.AsyncClient]:
        """Yield a client for one request at a time, so that it keeps one connection.

        A client with many connections polls them all for every request, at a sixth of a run's CPU.
        """
        idle_clients = self._idle_clients[kind, base_url]
        client = idle_clients.pop() if idle_clients else self._create_client()
        try:
            yield client
        finally:
            idle_clients.append(client)

    def get_limiter(self, limits: ServiceLimits, base_url: str) -> RequestLimiter:
        key = limits.kind, base_url
        if key not in self._limiters:
            self._limiters[key] = RequestLimiter(limits.max_concurrency)
        return self._limiters[key]

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()

    def _create_client(self) -> httpx.AsyncClient:
        client = create_http_client(
            transport=self._transport,
            verify=self._transport is None and self._ssl_context,
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            limits=httpx.Limits(keepalive_expiry=_KEEPALIVE_SECONDS),
            headers={"Accept": "application/json", "User-Agent": f"gearsync/{__version__}"},
            # Connections with different credentials share a client, so it accepts no cookies.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        )
        self._clients.append(client)
        return client


class UpstreamClient:
    """One run's requests to one service."""

    def __init__(
        self,
        pool: HttpClientPool,
        deadline: Deadline,
        limits: ServiceLimits,
        name: str,
        base_url: str,
    ) -> None:
        self.name = name
        self.base_url = base_url
        self.deadline = deadline
        self.limiter = pool.get_limiter(limits, base_url)
        self.clock_lag_seconds = 0  # how far the latest Date header was behind the local clock
        self._limits = limits
        self._request_counter = pool.metrics.requests
        self._acquire_client = partial(pool.acquire_client, limits.kind, base_url)

    async def send_request(
        self,
        method: str,
        path: str,
        *,
        token: str | None = None,
        json: object = None,
        before_send: Callable[[], None] | None = None,
        retry: bool = True,
        priority: Priority | None = None,
        output_file: IO[bytes] | None = None,
        **options: Any,
    ) -> HttpResponse:
        """Return the response, unless its status is retryable.

        `before_send` runs before each attempt, and may raise to stop it. With `output_file`, the
        body is written there and not returned. `options` are passed to httpx.
        """
        headers = options.pop("headers", {})
        if token:
            headers["Authorization"] = f"Bearer {token}"
        if json is not None:
            headers["Content-Type"] = "application/json"
            options["content"] = msgspec.json.encode(json)
        slot_priority = priority or get_current_priority()

        async def send_attempt() -> HttpResponse:
            deadline = self.deadline
            async with deadline.limit_wait(self.name), self.limiter.acquire_slot(slot_priority):
                if before_send:
                    before_send()
                async with deadline.limit_wait(self.name, self._limits.timeout_seconds):
                    return await self._send_attempt(
                        method, path, output_file, headers=headers, **options
                    )

        if retry:
            return await self.deadline.call_with_retries(self.name, send_attempt)
        return await send_attempt()

    def build_status_error(
        self, response: HttpResponse, credential_setting: str, url_setting: str
    ) -> SyncError:
        """Return the error for an unexpected status, which names the setting to check."""
        summary = response.summary
        if response.status in (401, 403):
            return CredentialsRejectedError(
                f"{summary}: the credentials were rejected. Update {credential_setting}."
            )
        if 300 <= response.status < 400:
            return InvalidResponseError(
                f"{summary}, a redirect, which is not followed. Check {url_setting}."
            )
        if response.status in (404, 405):
            return UnavailableError(f"{summary}: there is no such API. Check {url_setting}.")
        return UnavailableError(f"{summary}. The next run retries.")

    def _describe_operation(self, method: str, path: str) -> str:
        if not path or self._limits.is_file_server:
            return f"{method} to {self.name}"
        return f"{method} /{path.partition('?')[0].lstrip('/')} to {self.name}"

    async def _send_attempt(
        self, method: str, path: str, output_file: IO[bytes] | None, **options: Any
    ) -> HttpResponse:
        url = self.base_url + path
        operation = self._describe_operation(method, path)
        status_label = "none"
        try:
            # Closing the buffer frees it even while an exception's traceback refers to this frame.
            with io.BytesIO() as buffer, self._acquire_client() as client:
                async with client.stream(method, url, **options) as stream:
                    status_label = str(stream.status_code)
                    self._record_clock_lag(stream.headers)
                    await self._read_body(stream, output_file or buffer, operation)
                response = HttpResponse(
                    operation, stream.status_code, stream.headers, buffer.getvalue()
                )
        except httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError:
            raise ConfigurationError(
                f"The URL or token for {self.name} has characters that cannot be sent."
            ) from None
        except httpx.DecodingError:
            raise InvalidResponseError(
                f"{operation} returned a response whose compression is invalid."
            ) from None
        except httpx.TransportError as error:
            raise UnreachableError(
                f"{operation} failed: the server could not be reached ({type(error).__name__}). "
                "The next run retries; if this persists, check its URL and that it is running."
                f"{get_connection_hint(url, error)}"
            ) from None
        finally:
            self._request_counter.labels(self._limits.kind, status_label).inc()

        if response.status in self._limits.retryable_statuses:
            raise UnreachableError(
                f"{response.summary}. The next run retries.", _parse_retry_after(response.headers)
            )
        return response

    def _record_clock_lag(self, headers: httpx.Headers) -> None:
        server_time = _parse_http_date(headers.get("date", ""))
        if server_time is not None:
            self.clock_lag_seconds = max(0, self.deadline.clock.now() - server_time)

    async def _read_body(self, stream: httpx.Response, output: IO[bytes], operation: str) -> None:
        if self._limits.is_file_server:
            stream.headers.pop("content-encoding", None)
        if "," in stream.headers.get("content-encoding", ""):
            # One chunk of such a body could decompress to gigabytes.
            raise InvalidResponseError(
                f"{operation} returned a response that is compressed more than once."
            )
        content_length = stream.headers.get("content-length", "")
        if content_length.isdecimal():
            self._check_response_size(int(content_length), operation)

        output.seek(0)
        output.truncate()  # an earlier attempt may have written to it
        async for chunk in stream.aiter_bytes():
            self._check_response_size(output.tell() + len(chunk), operation)
            output.write(chunk)

    def _check_response_size(self, byte_count: int, operation: str) -> None:
        max_bytes = self._limits.max_response_bytes
        if byte_count > max_bytes:
            raise ResponseTooLargeError(
                f"{operation} returned a response over the limit of {max_bytes // MIB} MiB, "
                "so it was not used."
            )


def _parse_http_date(value: str) -> int | None:
    try:
        parsed = parsedate_to_datetime(value)
    except ValueError, OverflowError:
        return None
    if parsed.year < _MIN_VALID_YEAR:
        return None
    return int(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp())


def _parse_retry_after(headers: httpx.Headers) -> float | None:
    value = headers.get("retry-after", "").strip()
    if value.isdecimal():
        return float(value)
    retry_time = _parse_http_date(value)
    return None if retry_time is None else max(0, retry_time - time.time())
