"""The sandbox over real HTTP."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.sandbox.environment import Sandbox


class SandboxServer:
    """Serves one sandbox from a background thread."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._socket = socket.create_server((host, port), backlog=512)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client_host = "127.0.0.1" if host == "0.0.0.0" else host
        self.url = f"http://{client_host}:{self._socket.getsockname()[1]}"
        self.sandbox = Sandbox(self.url)
        self._loop = asyncio.new_event_loop()

    @contextmanager
    def run_in_thread(self) -> Iterator[SandboxServer]:
        config = uvicorn.Config(
            self._handle_request,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=300,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(
            target=self._loop.run_until_complete, args=[server.serve([self._socket])], daemon=True
        )
        thread.start()
        try:
            yield self
        finally:
            for fake_server in self.sandbox.fake_servers.values():
                fake_server.release_requests()
            server.should_exit = True
            thread.join(10)
            if not thread.is_alive():
                self._loop.close()

    def call_in_server_thread[T](self, callback: Callable[[], T]) -> T:
        """Run `callback` on the server's event loop, so that it cannot race with a request."""

        async def call() -> T:
            return callback()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        incoming = Request(scope, receive)
        url = f"http://{incoming.headers.get('host', 'sandbox')}{scope['raw_path'].decode()}"
        if scope["query_string"]:
            url += f"?{scope['query_string'].decode()}"
        try:
            request = httpx.Request(
                incoming.method, url, headers=scope["headers"], content=await incoming.body()
            )
            response = await self.sandbox.serve_request(request)
        except ClientDisconnect, httpx.ReadError:
            response = httpx.Response(502)  # as a gateway reports a lost response
        outgoing = Response(response.content, response.status_code, dict(response.headers))
        await outgoing(scope, receive, send)
