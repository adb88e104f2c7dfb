"""Request bodies, and their parsing within limits of size and depth."""

import base64
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from fastapi import HTTPException, Request
from pydantic import (
    BaseModel,
    ConstrainedStr,
    Field,
    StrictBool,
    StrictStr,
    ValidationError,
    root_validator,
)
from starlette.requests import ClientDisconnect

from app.integrations.registry import INTEGRATION_TYPES
from app.transport.decoding import MAX_NESTING_DEPTH, exceeds_json_depth
from app.transport.http import MIB

_MAX_REPORTED_ERRORS = 5


class _Name(ConstrainedStr):
    strict = True
    min_length = 1
    max_length = 200


class DraftConfiguration(BaseModel):
    """One action's settings."""

    action_value: StrictStr
    data: dict[str, Any] | None = None


class Draft(BaseModel):
    """An integration as the portal's wizard holds it."""

    type_value: StrictStr
    configurations: list[DraftConfiguration] | None = None


class Command(BaseModel):
    """A request for a run. Unknown keys are ignored; a setting belongs in config_overrides."""

    integration_id: _Name | None = Field(None, description="Or a connection's name, without Gundi.")
    action_id: _Name
    run_in_background: StrictBool | None = False
    config_overrides: dict[str, Any] | None = None
    integration_state: Draft | None = Field(
        None, description="An integration that is not saved yet; only for auth."
    )

    class Config:
        schema_extra: ClassVar[dict[str, Any]] = {
            "anyOf": [
                {
                    "required": ["integration_id"],
                    "properties": {"integration_id": {"type": "string"}},
                },
                {
                    "required": ["integration_state"],
                    "properties": {
                        "integration_state": {"type": "object"},
                        "action_id": {"const": "auth"},
                    },
                },
            ]
        }

    @root_validator(pre=True)
    def _reject_top_level_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Ignoring a top-level dry_run would write to the charts."""
        settings = {
            _normalize_key(name): name
            for integration in INTEGRATION_TYPES
            for name in integration.setting_names
        }
        for key in sorted(values.keys() - cls.__fields__.keys()):
            if setting_name := settings.get(_normalize_key(key)):
                raise ValueError(f"{setting_name} is a setting, and belongs in config_overrides")
            if "override" in key.lower():
                raise ValueError("overrides belong in config_overrides, with that exact name")
        return values

    @root_validator(skip_on_failure=True)
    def _require_connection(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not values["integration_id"] and not values["integration_state"]:
            raise ValueError("give integration_id, or integration_state for a draft")
        return values


def _normalize_key(key: str) -> str:
    return re.sub("[^a-z]", "", key.lower())


class _Message(BaseModel):
    data: str = Field(..., description="A command as base64 JSON.")


class Push(BaseModel):
    """Pub/Sub's envelope."""

    message: _Message

    def decode_command(self) -> Command:
        try:
            return parse_body(base64.urlsafe_b64decode(self.message.data + "=="), Command)
        except ValueError:
            raise HTTPException(422, "message.data is not base64.") from None


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, "The request body is over the limit of 1 MiB.")
    if int(request.headers.get("content-length", 0)) > MIB:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MIB:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The request body is truncated.") from None
    return bytes(body)


def parse_body[Body: BaseModel](body: bytes, model_type: type[Body]) -> Body:
    """An error never quotes the body, which may hold secrets."""
    try:
        return model_type.parse_obj(_decode_object(body))
    except ValidationError as error:
        messages = []
        for field_error in error.errors()[:_MAX_REPORTED_ERRORS]:
            location = ".".join(map(str, field_error["loc"]))
            prefix = "" if location == "__root__" else f"{location}: "
            messages.append(prefix + field_error["msg"])
        raise HTTPException(422, f"Correct the request: {'; '.join(messages)}.") from None


def parse_struct_body[Body: msgspec.Struct](body: bytes, struct_type: type[Body]) -> Body:
    return _convert_fields(_decode_object(body), struct_type, strict=True)


def parse_parameters[Query: msgspec.Struct](
    parameters: Mapping[str, str], struct_type: type[Query]
) -> Query:
    return _convert_fields(parameters, struct_type, strict=False)


def _convert_fields[T: msgspec.Struct](
    fields: Mapping[str, Any], struct_type: type[T], strict: bool
) -> T:
    known_names = struct_type.__struct_encode_fields__
    if not fields.keys() <= set(known_names):
        accepted = ", ".join(known_names) or "none"
        raise HTTPException(422, f"Correct the request: it takes only these fields: {accepted}.")
    try:
        return msgspec.convert(fields, struct_type, strict=strict)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"Correct the request: {error}.") from None


def _decode_object(body: bytes) -> dict[str, Any]:
    if exceeds_json_depth(body, MAX_NESTING_DEPTH):
        raise HTTPException(
            422, f"The request body is nested past the limit of {MAX_NESTING_DEPTH} levels."
        )
    try:
        value = msgspec.json.decode(body)
    except ValueError:
        raise HTTPException(400, "The request body is not JSON.") from None
    if not isinstance(value, dict):
        raise HTTPException(422, "Correct the request: it must be a JSON object.")
    return value
