"""A fake Gundi portal, with its OAuth and sensors APIs, and a fake Pub/Sub for activity events."""

import base64
import json
import re
import uuid
from collections import deque
from typing import override
from urllib.parse import parse_qsl

from httpx import Request, Response

from app.sandbox.fake_server import FakeServer, Record, TimeSource, build_json_response


class FakePortal(FakeServer):
    """Integrations, their routes and the registered types."""

    client_secret = "sandbox-portal-secret"
    _token = "sandbox-portal-token"

    def __init__(self, now: TimeSource) -> None:
        super().__init__(now)
        self.integrations: dict[str, Record] = {}
        self.destinations: dict[str, list[str]] = {}
        self.types: dict[str, Record] = {}
        self.observations: list[list[Record]] = []

    def add_integration(
        self, slug: str, name: str, configs: dict[str, Record], base_url: str = ""
    ) -> str:
        key = str(uuid.uuid5(uuid.NAMESPACE_URL, f"sandbox/{slug}/{name}"))
        summary = {
            "id": key,
            "name": name,
            "type": {"value": slug},
            "owner": {},
            "base_url": base_url,
        }
        self.integrations[key] = {**summary, "enabled": True, "configs": configs}
        return key

    @override
    def handle(self, request: Request, path: str) -> Response:
        if path.startswith("realm/"):
            return self._handle_authentication(request, path)
        if path == "v2/observations/":
            if not request.headers.get("apikey", "").startswith("sandbox-key-"):
                return build_json_response(401, {"detail": "No such key"})
            self.observations.append(json.loads(request.content))
            return build_json_response(200, [{} for _ in self.observations[-1]])
        if request.headers.get("authorization") != f"Bearer {self._token}":
            return build_json_response(401, {"detail": "Not signed in"})
        match path.split("/"):
            case ["v2", "integrations", "types", ""] if request.method == "POST":
                return self._register_type(json.loads(request.content))
            case ["v2", "integrations", key, ""] if key in self.integrations:
                return build_json_response(200, self._serialize_details(key))
            case ["v2", "integrations", key, "api-key", ""] if key in self.integrations:
                return build_json_response(200, {"api_key": f"sandbox-key-{key}"})
            case ["v2", "connections", key, ""] if (
                key in self.destinations and key in self.integrations
            ):
                sites = [self._serialize_summary(site) for site in self.destinations[key]]
                return build_json_response(
                    200,
                    {"id": key, "provider": self._serialize_summary(key), "destinations": sites},
                )
        return build_json_response(404, {"detail": "Not found."})

    def _handle_authentication(self, request: Request, path: str) -> Response:
        issuer = f"{str(request.url).removesuffix(path)}realm"
        if path == "realm/.well-known/openid-configuration":
            return build_json_response(200, {"issuer": issuer, "token_endpoint": f"{issuer}/token"})
        if dict(parse_qsl(request.content.decode())).get("client_secret") != self.client_secret:
            return build_json_response(401, {"error": "invalid_client"})
        return build_json_response(
            200, {"access_token": self._token, "token_type": "Bearer", "expires_in": 3600}
        )

    def _register_type(self, body: Record) -> Response:
        slugs = [body["value"], *(action["value"] for action in body["actions"])]
        action_types = {action["type"] for action in body["actions"]}
        has_valid_slugs = all(re.fullmatch("[a-z0-9_]+", slug) for slug in slugs)
        if not has_valid_slugs or not action_types <= {"auth", "pull", "push", "generic"}:
            return build_json_response(400, {"detail": "A slug or an action type is invalid"})
        self.types[body["value"]] = body
        return build_json_response(
            201, {key: value for key, value in body.items() if key != "actions"}
        )

    def _serialize_summary(self, key: str) -> Record:
        return {
            name: self.integrations[key][name]
            for name in ("id", "name", "type", "owner", "base_url")
        }

    def _serialize_details(self, key: str) -> Record:
        integration = self.integrations[key]
        rows = [
            {"action": {"value": action}, "data": data}
            for action, data in integration["configs"].items()
        ]
        return {
            **self._serialize_summary(key),
            "enabled": integration["enabled"],
            "configurations": rows,
        }


class FakePubSub(FakeServer):
    """Stores the events that are published to the activity feed."""

    def __init__(self, now: TimeSource) -> None:
        super().__init__(now)
        self.events: deque[Record] = deque(maxlen=5000)

    @override
    def handle(self, request: Request, path: str) -> Response:
        if not re.fullmatch(r"projects/[\w-]+/topics/integration-events:publish", path):
            return build_json_response(404, {"error": {"message": "Resource not found"}})
        messages = json.loads(request.content)["messages"]
        self.events += [json.loads(base64.b64decode(message["data"])) for message in messages]
        return build_json_response(
            200, {"messageIds": [str(index) for index in range(len(messages))]}
        )
