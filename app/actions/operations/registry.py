"""The operations that the API mounts."""

from typing import Any

from app.actions.operations.approve import APPROVE
from app.actions.operations.audit import AUDIT
from app.actions.operations.base import Operation
from app.actions.operations.check import CHECK
from app.actions.operations.explain import EXPLAIN
from app.actions.operations.haul import HAUL
from app.actions.operations.override import CREATE_OVERRIDE, DELETE_OVERRIDE, LIST_OVERRIDES
from app.actions.operations.status import GET_STATUS
from app.actions.operations.sync import SYNC

OPERATIONS: tuple[Operation[Any, Any], ...] = (
    AUDIT,
    EXPLAIN,
    APPROVE,
    CHECK,
    HAUL,
    SYNC,
    CREATE_OVERRIDE,
    LIST_OVERRIDES,
    DELETE_OVERRIDE,
    GET_STATUS,
)
