"""Coalescing of scheduled triggers, which arrive in a burst after a paused subscription."""

from collections.abc import Hashable

from app.reconcile.request import ActionTrigger, RunRequest
from app.storage.typed_store import compute_fingerprint


class TriggerCoalescer:
    """Tracks the scheduled runs that have not yet begun to read gear.

    Such a run will see every change that a later, equal trigger would, so it serves both.
    """

    def __init__(self) -> None:
        self._pending: dict[Hashable, RunRequest] = {}

    def try_add(self, request: RunRequest) -> bool:
        """Return False if an equal trigger is pending."""
        key = _get_key(request)
        return key is None or self._pending.setdefault(key, request) is request

    def discard(self, request: RunRequest) -> None:
        key = _get_key(request)
        if self._pending.get(key) is request:
            del self._pending[key]


def _get_key(request: RunRequest) -> Hashable | None:
    if not (isinstance(request, ActionTrigger) and request.is_scheduled):
        return None
    return (
        request.connection_id.strip().lower(),
        request.action_id.strip().lower(),
        compute_fingerprint(sorted(request.config_overrides.items())),
    )
