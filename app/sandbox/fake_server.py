"""The base of every fake server: a clock, a request log, latency and fault injection."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import Any

import anyio
import msgspec
from httpx import ReadError, Request, Response

type TimeSource = Callable[[], float]
type Position = tuple[float, float]
type Record = dict[str, Any]
# A predicate, or a substring of "METHOD URL".
type RequestMatcher = str | Callable[[Request], bool]

DAY = 24 * 60 * 60
ROUND_TRIP_SECONDS = 0.04  # assumed: no real one has been recorded


@lru_cache(maxsize=1024)  # a row repeats its times
def format_timestamp(seconds: float, timespec: str = "seconds", time_zone: tzinfo = UTC) -> str:
    return datetime.fromtimestamp(seconds, time_zone).isoformat(timespec=timespec)


def parse_timestamp(text: str, default_zone: tzinfo = UTC) -> float:
    parsed = datetime.fromisoformat(text)
    return parsed.replace(tzinfo=parsed.tzinfo or default_zone).timestamp()


def build_json_response(
    status: int, body: object = None, cost_seconds: float = 0, **headers: str
) -> Response:
    """`cost_seconds` is how long the real service spends on it."""
    content = body if isinstance(body, bytes) else msgspec.json.encode(body)
    return Response(
        status,
        content=content,
        headers={"content-type": "application/json", **headers},
        extensions={"cost_seconds": cost_seconds},
    )


def _matches_request(matcher: RequestMatcher, request: Request) -> bool:
    return matcher(request) if callable(matcher) else matcher in f"{request.method} {request.url}"


@dataclass
class Fault:
    """A response that replaces the normal one for matching requests."""

    matcher: RequestMatcher
    response: int | Callable[[Request], Response] | None  # None drops the connection
    remaining_count: float
    after_handling: bool

    def applies_to(self, request: Request) -> bool:
        return self.remaining_count > 0 and _matches_request(self.matcher, request)


class FakeServer:
    """One external service. A subclass implements `handle`."""

    def __init__(self, now: TimeSource) -> None:
        self.now = now
        self.requests: deque[Request] = deque(maxlen=5000)
        self.faults: list[Fault] = []
        self.latency_factor = 0.0  # a multiple of the real service's latency
        self.in_flight = self.max_in_flight = 0
        self.stalled_count = 0  # requests that are hanging now
        self.rows_served = 0
        self._hang_matchers: list[RequestMatcher] = []

    def inject_fault(
        self,
        matcher: RequestMatcher = "",
        response: int | Callable[[Request], Response] | None = 500,
        times: float = math.inf,
        after_handling: bool = False,
    ) -> None:
        self.faults.append(Fault(matcher, response, times, after_handling))

    def drop_next_response(self, matcher: str = "POST", times: float = 1) -> None:
        self.inject_fault(matcher, None, times, after_handling=True)

    def hang_requests(self, matcher: RequestMatcher = "") -> None:
        """Block matching requests until `release_requests` or `clear_faults` is called."""
        self._hang_matchers.append(matcher)

    def release_requests(self) -> None:
        self._hang_matchers = []

    def clear_faults(self) -> None:
        self.faults.clear()
        self.release_requests()

    def on_request_received(self, request: Request) -> None:
        """Called when `request` arrives. Other requests may be handled before it."""

    def handle(self, request: Request, path: str) -> Response:
        raise NotImplementedError

    async def serve_request(self, request: Request, path: str) -> Response:
        self.requests.append(request)
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            await self._wait_while_hung(request)
            self.on_request_received(request)
            await anyio.sleep(ROUND_TRIP_SECONDS * self.latency_factor)
            started_at = time.monotonic()
            response = self._handle_or_fail(request, path)
            elapsed_seconds = time.monotonic() - started_at
            cost_seconds = response.extensions.get("cost_seconds", 0) * self.latency_factor
            await anyio.sleep(max(0, cost_seconds - elapsed_seconds))
            return response
        finally:
            self.in_flight -= 1

    async def _wait_while_hung(self, request: Request) -> None:
        self.stalled_count += 1
        try:
            # Polled, since the release may come from another thread.
            while self._is_hung(request):  # noqa: ASYNC110
                await anyio.sleep(0.01)
        finally:
            self.stalled_count -= 1

    def _is_hung(self, request: Request) -> bool:
        return any(_matches_request(matcher, request) for matcher in self._hang_matchers)

    def _handle_or_fail(self, request: Request, path: str) -> Response:
        fault = next((fault for fault in self.faults if fault.applies_to(request)), None)
        if fault is None:
            return self.handle(request, path)
        fault.remaining_count -= 1
        if fault.after_handling:
            self.handle(request, path)
        if fault.response is None:
            raise ReadError("the connection was dropped")
        if callable(fault.response):
            return fault.response(request)
        return Response(fault.response, html="<html>Injected fault</html>")
