"""A run context for client tests, with HTTP mocked by respx."""

import json
from contextlib import asynccontextmanager

import httpx
import respx

from app.cache.listing import ListOptions, ListPolicy
from app.reconcile.connection import Connection
from app.reconcile.context import RunContext
from app.reconcile.incremental import PlanCheckpoints
from app.reconcile.request import SyncRequest
from app.storage.factory import open_store
from app.transport.deadline import Deadline
from app.transport.http import MIB, HttpClientPool
from app.transport.metrics import Metrics
from tests.support.harness import FakeClock, build_settings

TRANSIENT_FAULTS = [
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.ReadTimeout,
    httpx.RemoteProtocolError,
    *(httpx.Response(status) for status in (429, 502, 503, 504)),
]
MALFORMED_RESPONSES = [
    (b"", "truncated or not JSON"),
    (b'{"data": {"results": [], "sets": [{', "truncated or not JSON"),
    (b"\xff\xfe\x00", "truncated or not JSON"),
    (b"\n<html>Sign in</html>", "a web page"),
    (b"null", "not in the expected shape"),
    (b"[]", "not in the expected shape"),
    (b"{}", "not in the expected shape"),
    (b'{"data": null, "sets": null}', "not in the expected shape"),
]


class ClientHarness:
    """`router` mocks every service. A request that matches no route fails the test."""

    def __init__(self, directory):
        self.router = respx.Router(assert_all_called=False)
        self.clock = FakeClock()
        self.settings = build_settings({}, directory)
        self.store = open_store(self.settings)
        self.network = HttpClientPool(Metrics(), httpx.MockTransport(self.router.async_handler))

    def build_run_context(self, timeout_seconds=540):
        return RunContext(
            request=SyncRequest("maine"),
            connection=Connection("maine", "Maine", "rmwhub", {}),
            config={},
            credentials={},
            window_start=0,
            deadline=Deadline(timeout_seconds, self.clock),
            task_group=None,
            settings=self.settings,
            http_pool=self.network,
            store=self.store,
            list_options=ListOptions(ListPolicy.MANUAL),
            checkpoints=PlanCheckpoints(),
            shadow_state={},
            send_observations=None,
            overrides=None,
        )


@asynccontextmanager
async def open_client_harness(directory):
    harness = ClientHarness(directory)
    yield harness
    await harness.network.close()
    await harness.store.close()


def get_request_bodies(route):
    return [json.loads(call.request.content) for call in route.calls]


def build_unbounded_response():
    async def generate_padding():
        while True:
            yield b" " * MIB

    return httpx.Response(200, content=generate_padding())
