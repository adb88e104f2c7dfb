"""The responses of the routes that are not operations. Each class's name is part of the API."""

from typing import Literal

from msgspec import Struct

from app.actions.registration import RegisteredType


class Refusal(Struct):
    """An error and its remedy. A failed run has the fields of its report beside `detail`."""

    detail: str


class Health(Struct):
    """The process responds."""

    status: Literal["healthy"]
    version: str


class Readiness(Struct):
    """Whether the state store is reachable."""

    ready: bool


class Freshness(Struct):
    """Whether every chart is known to be up to date."""

    fresh: bool


class Acknowledged(Struct):
    """The event was received."""

    acknowledged: bool


class Started(Struct):
    """The run continues in the background."""

    started: bool


class Types(Struct):
    """The integration types."""

    types: list[RegisteredType]


RESPONSE_TYPES = (Refusal, Health, Readiness, Freshness, Acknowledged, Started, Types)
