"""The activity log. Events always go to the process's log, and to Pub/Sub if a project is set."""

import base64
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, to_builtins

from app.errors import SyncError
from app.gundi.google_credentials import GoogleCredentials
from app.settings import Settings
from app.transport.concurrency import capture_error
from app.transport.deadline import Clock, Deadline
from app.transport.http import RETRYABLE_STATUSES, HttpClientPool, ServiceLimits, UpstreamClient

log = logging.getLogger(__name__)

_PUBSUB_SERVICE = ServiceLimits(
    "pubsub", max_concurrency=16, timeout_seconds=4, retryable_statuses=(*RETRYABLE_STATUSES, 500)
)
_PUBLISH_TIMEOUT_SECONDS = 4.5  # the longest that publishing may delay a run

type ActivityEvent = tuple[str, dict[str, Any]]
"""The name of a gundi-core event, and its payload."""


class EventPublisher:
    """Sends events to the integration events topic."""

    def __init__(
        self,
        settings: Settings,
        http_pool: HttpClientPool,
        clock: Clock,
        get_token: Callable[[], Awaitable[str]] | None = None,
    ) -> None:
        from gundi_core import events  # slow to import, and a connections file needs none of it

        self._events = events
        self._http_pool = http_pool
        self._clock = clock

        self._base_url = "https://pubsub.googleapis.com"
        self._get_token: Callable[[], Awaitable[str]] | None = None
        if settings.pubsub_emulator_host:
            self._base_url = f"http://{settings.pubsub_emulator_host}"
        else:
            self._get_token = get_token or GoogleCredentials().get_token

        # A shadow run shares its integration with the production runner, and its failures must
        # not mark that integration unhealthy.
        self.publish_path: str | None = None
        if settings.gcp_project_id and not settings.dry_run:
            topic = f"projects/{settings.gcp_project_id}/topics/{settings.integration_events_topic}"
            self.publish_path = f"/v1/{topic}:publish"

    async def publish_events(
        self, batch: list[ActivityEvent], after: Awaitable[object] | None = None
    ) -> bool:
        """Await `after`, then publish `batch`. Return whether it was delivered; never raises."""
        deadline = Deadline(_PUBLISH_TIMEOUT_SECONDS, self._clock)
        if after:
            await after
        if not self.publish_path:
            return True
        error = await capture_error(self._send_batch(self.publish_path, batch, deadline))
        if error:
            log.warning("Activity events were not published: %s", error)
        return not error

    async def _send_batch(self, path: str, batch: list[ActivityEvent], deadline: Deadline) -> None:
        async with deadline.limit_wait("Google's credentials"):
            token = await self._get_token() if self._get_token else None
        events = [getattr(self._events, name)(payload=payload) for name, payload in batch]
        messages = [{"data": base64.b64encode(event.json().encode()).decode()} for event in events]
        pubsub = UpstreamClient(
            self._http_pool, deadline, _PUBSUB_SERVICE, "Pub/Sub", self._base_url
        )
        response = await pubsub.send_request("POST", path, token=token, json={"messages": messages})
        if response.status != 200:
            raise pubsub.build_status_error(
                response, "the service account's permission to publish", "INTEGRATION_EVENTS_TOPIC"
            )


class ActivityLog:
    """One run's events. Started is published in the background; `flush` publishes the rest."""

    def __init__(self, publisher: EventPublisher | None, tasks: TaskGroup) -> None:
        self._publisher = publisher
        self._tasks = tasks
        # The portal shows a payload to every viewer unredacted, so it holds no configuration.
        self.context: dict[str, str] = {}
        self._start_task: anyio.TaskHandle[bool] | None = None
        self._pending_events: list[ActivityEvent] = []

    def bind_action(self, integration_id: str, action_id: str) -> ActivityLog:
        self.context = {"integration_id": integration_id, "action_id": action_id}
        return self

    @property
    def has_publisher(self) -> bool:
        return self._publisher is not None

    @property
    def is_publishing_enabled(self) -> bool:
        return bool(self._publisher and self._publisher.publish_path)

    def log_start(self) -> None:
        self._write_log(logging.INFO, "Started", {})
        if self._publisher:
            event = ("IntegrationActionStarted", self.context)
            self._start_task = self._tasks.create_task(self._publisher.publish_events([event]))

    def log_message(self, level: int, title: str, data: dict[str, Any]) -> None:
        self._write_log(level, title, data)
        payload = {**self.context, "level": level, "title": title[:200], "data": data}
        self._pending_events.append(("IntegrationActionCustomLog", payload))

    def log_completion(self, summary: Struct) -> None:
        result = to_builtins(summary)
        self._write_log(logging.INFO, "Complete", {"result": result})
        self._pending_events.append(
            ("IntegrationActionComplete", {**self.context, "result": result})
        )

    def log_failure(self, error: SyncError) -> None:
        self._write_log(logging.ERROR, f"Failed: {error}", {})
        if not self._start_task:  # it failed before it could begin
            self._pending_events.insert(0, ("IntegrationActionStarted", self.context))
        self._pending_events.append(
            ("IntegrationActionFailed", {**self.context, "error": str(error)})
        )

    async def flush(self) -> bool:
        if self._publisher is None:
            return True
        return await self._publisher.publish_events(self._pending_events, after=self._start_task)

    def _write_log(self, level: int, text: str, data: dict[str, Any]) -> None:
        integration_id = self.context["integration_id"]
        action_id = self.context["action_id"]
        fields = self.context | data
        log.log(level, "%s %s: %s", integration_id, action_id, text, extra={"fields": fields})
