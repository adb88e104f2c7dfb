"""A fake receiver for alerts and heartbeats."""

from collections import deque
from typing import override

import msgspec
from httpx import Request, Response

from app.sandbox.fake_server import (
    FakeServer,
    Record,
    TimeSource,
    build_json_response,
    format_timestamp,
)


class _Alert(msgspec.Struct):
    message: str
    title: str = ""
    type: str = "info"


class FakeAlertReceiver(FakeServer):
    """Stores what Apprise posts to a json:// URL, counts heartbeats, and lists both."""

    def __init__(self, now: TimeSource) -> None:
        super().__init__(now)
        self.alerts: deque[Record] = deque(maxlen=1000)
        self.heartbeat_count = 0
        self.last_heartbeat: str | None = None

    @override
    def handle(self, request: Request, path: str) -> Response:
        match request.method, path.strip("/"):
            case "POST", "alerts":
                return self._receive_alert(request.content)
            case _, "heartbeat":
                self.heartbeat_count += 1
                self.last_heartbeat = format_timestamp(self.now())
                return build_json_response(200, {})
            case "GET", "":
                inbox = {
                    "alerts": [*self.alerts],
                    "heartbeats": self.heartbeat_count,
                    "last_heartbeat": self.last_heartbeat,
                }
                return build_json_response(
                    200, msgspec.json.format(msgspec.json.encode(inbox)) + b"\n"
                )
        return build_json_response(
            404,
            {"detail": "The inbox has GET /inbox, POST /inbox/alerts and GET /inbox/heartbeat."},
        )

    def _receive_alert(self, content: bytes) -> Response:
        try:
            alert = msgspec.json.decode(content, type=_Alert)
        except msgspec.DecodeError as error:
            return build_json_response(400, {"detail": f"An alert is JSON with a message: {error}"})
        self.alerts.append(
            {
                "at": format_timestamp(self.now()),
                "title": alert.title,
                "message": alert.message,
                "type": alert.type,
            }
        )
        return build_json_response(200, {})
