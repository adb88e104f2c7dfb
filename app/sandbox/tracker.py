"""A fake EdgeTech Trap Tracker, with its Auth0 tenant and its download host."""

import gzip
import secrets
from typing import Any, override
from urllib.parse import parse_qsl, urlencode

import msgspec
from httpx import Request, Response

from app.sandbox.fake_server import (
    FakeServer,
    Position,
    Record,
    TimeSource,
    build_json_response,
    format_timestamp,
)

USER_ID = "0123456789abcdef01234567"
RELEASE_CODE = "F00DFACE01"
LICENCE = "SANDBOX-LICENCE-1"
SIGNATURE = "sandbox-signature"
_REDIRECT_URI = "https://app.local"  # the sign-in redirects here; nothing serves it
_DEPLOYMENT_FIELDS = (
    "dateDeployed",
    "latDeg",
    "lonDeg",
    "endLatDeg",
    "endLonDeg",
    "isTwoUnitLine",
    "startUnit",
    "endUnit",
)
_RECOVERY_FIELDS = ("dateRecovered", "recoveredLatDeg", "recoveredLonDeg")


def _format_timestamp_ms(seconds: float) -> str:
    return format_timestamp(seconds, "milliseconds").replace("+00:00", "Z")


class FakeTracker(FakeServer):
    """The units of every account, the dump that lists them, and the tokens that authorize it."""

    client_id = "sandbox-client"

    def __init__(self, now: TimeSource) -> None:
        super().__init__(now)
        self.rows: list[Any] = []
        self.access_token = "sandbox-access-0"
        self.refresh_token = "sandbox-refresh-0"
        self.rotates_refresh_token = False
        self.refresh_count = 0
        self.required_poll_count = 0
        self.max_change_records = 4
        self.dump_override: bytes | None = None  # served in place of the rows
        self._poll_count = 0
        self._scope_by_code: dict[str, str] = {}  # the scope of each sign-in whose code is unused

    def add_unit(self, serial: str, user: str = USER_ID, at: float | None = None) -> Record:
        at = at or self.now()
        codes = {"releaseCommand": RELEASE_CODE, "statusCommand": serial, "idCommand": "FFFFFFFF00"}
        state = {
            "isDeleted": False,
            "serialNumber": serial,
            **codes,
            "licenseNumber": LICENCE,
            "modelNumber": "5112",
        }
        state |= {
            "isNfcTag": True,
            "positionSetByCapri": False,
            "statusBatterySoC": 88,
            "lastUpdated": _format_timestamp_ms(at),
        }
        unit = {"serialNumber": serial, "userId": user, "currentState": state, "changeRecords": []}
        self.rows.append(unit)
        return unit

    def update_unit(self, unit: Record, reported: float | None = None, **values: Any) -> Record:
        """A value of None leaves its key out, as the dump does."""
        at = reported or self.now()
        state = unit["currentState"]
        values["lastUpdated"] = _format_timestamp_ms(at)
        changes = [
            {"key": key, "oldValue": state.get(key), "newValue": values[key]}
            for key in sorted(values)
            if state.get(key) != values[key]
        ]
        merged = {**state, **values, "etag": f'"{int(at * 1000)}"'}
        unit["currentState"] = {key: value for key, value in merged.items() if value is not None}
        record = {"type": "MODIFY", "timestamp": _format_timestamp_ms(int(at)), "changes": changes}
        unit["changeRecords"] = [record, *unit["changeRecords"]][: self.max_change_records]
        return unit

    def deploy_unit(
        self,
        unit: Record,
        at: float,
        start: Position,
        end: Position | None = None,
        reported: float | None = None,
        **fields: Any,
    ) -> Record:
        values: Record = dict.fromkeys(_DEPLOYMENT_FIELDS + _RECOVERY_FIELDS)
        values |= {
            "isDeployed": True,
            "dateDeployed": _format_timestamp_ms(at),
            "latDeg": start[0],
            "lonDeg": start[1],
        }
        if end:
            values |= {"endLatDeg": end[0], "endLonDeg": end[1]}
        return self.update_unit(unit, reported, **values | fields)

    def deploy_line(
        self, first: Record, last: Record, at: float, start: Position, end: Position, **fields: Any
    ) -> None:
        self.deploy_unit(
            first, at, start, isTwoUnitLine=True, endUnit=last["serialNumber"], **fields
        )
        self.deploy_unit(
            last, at, end, isTwoUnitLine=True, startUnit=first["serialNumber"], **fields
        )

    def retrieve_unit(
        self,
        unit: Record,
        at: float,
        position: Position | None = None,
        reported: float | None = None,
    ) -> Record:
        values: Record = dict.fromkeys(_DEPLOYMENT_FIELDS) | {
            "isDeployed": False,
            "dateRecovered": _format_timestamp_ms(at),
        }
        if position:
            values |= {"recoveredLatDeg": position[0], "recoveredLonDeg": position[1]}
        return self.update_unit(unit, reported, **values)

    def take_snapshot(self) -> bytes:
        return self.build_dump()

    def build_dump(self) -> bytes:
        return _compress_rows(self.rows)

    def serve_snapshot(self, snapshot: bytes) -> None:
        """Serve an earlier dump, until `serve_current`."""
        self.dump_override = snapshot

    def report_all_hauled(self) -> None:
        """Report every deployed unit as hauled, with no recovery, until `serve_current`."""
        self.dump_override = _compress_rows(
            [_copy_as_hauled(unit, self.now()) for unit in self.rows]
        )

    def serve_nothing(self) -> None:
        """Serve an empty dump, as for an account that sees no units, until `serve_current`."""
        self.dump_override = _compress_rows([])

    def serve_current(self) -> None:
        self.dump_override = None

    @override
    def handle(self, request: Request, path: str) -> Response:
        if path == "authorize":
            return self._handle_authorize(request)
        if path == "oauth/token":
            form = dict(parse_qsl(request.content.decode()))
            if form.get("grant_type") == "authorization_code":
                return self._exchange_code(form)
            return self._handle_token_refresh(form)
        if path == "dump.json.gz":
            return self._handle_download(request)
        if request.headers.get("authorization") != f"Bearer {self.access_token}":
            return build_json_response(401, {"message": "Unauthorized"})
        if (request.method, path) == ("POST", "v1/database-dump/tasks"):
            self._poll_count = 0
            return build_json_response(303, location="/v1/database-dump/tasks/1")
        if (request.method, path) != ("GET", "v1/database-dump/tasks/1"):
            return build_json_response(404, {"message": "Not Found"})
        self._poll_count += 1
        if self._poll_count <= self.required_poll_count:
            return build_json_response(200, {})
        base_url = str(request.url).removesuffix(path)
        download_url = f"{base_url}dump.json.gz?signature={SIGNATURE}"
        return build_json_response(303, location=download_url)

    def _handle_download(self, request: Request) -> Response:
        is_signed = request.url.params.get("signature") == SIGNATURE
        if not is_signed or "authorization" in request.headers:
            return build_json_response(403, {"message": "Only one way to authenticate is allowed"})
        if self.dump_override is not None:
            return Response(200, content=self.dump_override)
        return Response(200, content=self.build_dump())

    def _handle_authorize(self, request: Request) -> Response:
        """Serve the sign-in page, which redirects at once as if the user had signed in."""
        query = request.url.params
        audience = str(request.url.copy_with(query=None)).removesuffix("authorize") + "v1"
        expected = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": _REDIRECT_URI,
            "audience": audience,
        }
        for name, value in expected.items():
            if query.get(name) != value:
                return build_json_response(
                    400,
                    {"error": "invalid_request", "error_description": f"{name} must be {value}"},
                )
        code = secrets.token_urlsafe(12)
        self._scope_by_code[code] = query.get("scope", "")
        state = {"state": query["state"]} if "state" in query else {}
        return build_json_response(
            302, location=f"{_REDIRECT_URI}/?{urlencode({'code': code, **state})}"
        )

    def _exchange_code(self, form: dict[str, str]) -> Response:
        scope = self._scope_by_code.pop(form.get("code", ""), None)
        is_same_client = form.get("client_id") == self.client_id
        if scope is None or not is_same_client or form.get("redirect_uri") != _REDIRECT_URI:
            return _build_invalid_grant_response("Invalid authorization code")
        return self._build_token_response(
            scope, with_refresh_token="offline_access" in scope.split()
        )

    def _handle_token_refresh(self, form: dict[str, str]) -> Response:
        expected = {
            "grant_type": "refresh_token",
            "client_id": self.client_id,
            "refresh_token": self.refresh_token,
        }
        if not expected.items() <= form.items():
            return _build_invalid_grant_response("Unknown or invalid refresh token.")
        self.refresh_count += 1
        self.access_token = f"sandbox-access-{self.refresh_count}"
        if self.rotates_refresh_token:
            self.refresh_token = f"sandbox-refresh-{self.refresh_count}"
        return self._build_token_response(
            form.get("scope", ""), with_refresh_token=self.rotates_refresh_token
        )

    def _build_token_response(self, scope: str, with_refresh_token: bool) -> Response:
        granted = {
            "access_token": self.access_token,
            "id_token": "sandbox-id-token",
            "scope": scope,
        }
        if with_refresh_token:
            granted["refresh_token"] = self.refresh_token
        return build_json_response(200, {**granted, "expires_in": 86400, "token_type": "Bearer"})


def _build_invalid_grant_response(description: str) -> Response:
    return build_json_response(403, {"error": "invalid_grant", "error_description": description})


def _compress_rows(rows: list[Any]) -> bytes:
    return gzip.compress(msgspec.json.encode(rows), 1)


def _copy_as_hauled(unit: Record, at: float) -> Record:
    if not unit["currentState"].get("isDeployed"):
        return unit
    state = {
        key: value for key, value in unit["currentState"].items() if key not in _DEPLOYMENT_FIELDS
    }
    return {
        **unit,
        "currentState": {**state, "isDeployed": False, "lastUpdated": _format_timestamp_ms(at)},
    }
