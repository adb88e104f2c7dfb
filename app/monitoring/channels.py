"""Delivery to the Apprise URLs and the heartbeat URL. A URL is a secret, and is never quoted."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anyio
import httpx

from app.errors import ConfigurationError
from app.monitoring.messages import AlertMessage
from app.settings import Settings
from app.transport.concurrency import map_concurrently
from app.transport.http import HttpClientPool
from app.transport.metrics import Metrics

DELIVERY_TIMEOUT_SECONDS = 20  # when no run is waiting
TIMEOUT_MESSAGE = "It did not respond before the timeout."

_REJECTED_MESSAGE = "It is unreachable, or rejected the message or a recipient. Check ALERT_URLS."
_READ_TIMEOUT_SECONDS = 15  # Apprise's own 4 s would fail a slow service after it has delivered
_UNKNOWN_CHECK_BODY = b"OK (not found)"  # Healthchecks sends it with HTTP 200
_RECIPIENT_ATTRIBUTES = ("targets", "topics", "channels")  # the names in Apprise's plugins
_TEST_MESSAGE = AlertMessage(
    "info", "gearsync: test", "This is a test from gearsync check --alerts. No action is needed."
)


@dataclass(frozen=True)
class DeliveryResult:
    """The outcome of one delivery. `name` identifies the URL without quoting it."""

    name: str
    error: str | None


class SendOutcome(NamedTuple):
    error: str | None
    delivered_recipients: frozenset[int] = frozenset()  # indexes, in Apprise's order


@dataclass(frozen=True)
class AlertChannel:
    """One URL of ALERT_URLS."""

    name: str
    url: str = field(repr=False)

    def send_message(
        self, message: AlertMessage, delivered_recipients: Collection[int] = ()
    ) -> SendOutcome:
        """Send `message` to all but the `delivered_recipients`, blocking the thread."""
        import apprise

        notifier = apprise.Apprise(
            asset=apprise.AppriseAsset(app_id="gearsync", app_desc="gearsync", async_mode=False)
        )
        if not notifier.add([self.url]):
            return SendOutcome(
                "Apprise cannot parse it. Check ALERT_URLS against Apprise's list of services."
            )
        service = notifier[0]
        if "overflow=" not in self.url:
            service.overflow_mode = apprise.OverflowMode.SPLIT
        if "rto=" not in self.url:
            service.socket_read_timeout = _READ_TIMEOUT_SECONDS

        error = None
        delivered = set(delivered_recipients)
        for index, attributes in enumerate(_split_recipients(service)):
            if index in delivered:
                continue
            vars(service).update(attributes)
            if notifier.notify(
                message.body,
                message.title,
                apprise.NotifyType(message.severity),
                body_format=apprise.NotifyFormat.TEXT,
            ):
                delivered.add(index)
            else:
                error = _REJECTED_MESSAGE
        return SendOutcome(error, frozenset(delivered))


def _split_recipients(service: Any) -> list[dict[str, list[Any]]]:
    """Return the attributes that limit `service` to each recipient, as it reports only a total.

    A service that sends one request for several recipients is not split.
    """
    for name in _RECIPIENT_ATTRIBUTES:
        recipients = vars(service).get(name)
        if isinstance(recipients, list) and len(recipients) == len(service) > 1:
            return [{name: [recipient]} for recipient in recipients]
    return [{}]


def parse_alert_channels(settings: Settings) -> list[AlertChannel]:
    """Split ALERT_URLS. The first call imports Apprise, which is slow."""
    if not settings.alert_urls:
        return []
    from apprise.utils.parse import parse_urls

    logging.getLogger("apprise").disabled = True  # it logs URLs and response bodies
    text = settings.alert_urls.get_secret_value().strip(",; ")
    urls: list[str] = parse_urls(text)  # type: ignore[no-untyped-call]
    if urls and not text.startswith(urls[0]):  # Apprise drops text before the first scheme
        urls.insert(0, text.partition(urls[0])[0])

    channels = []
    for number, url in enumerate(dict.fromkeys(urls), 1):
        scheme = re.match(r"([a-z0-9]{1,20})://", url, re.IGNORECASE)
        suffix = f" ({scheme[1]})" if scheme else ""
        channels.append(AlertChannel(f"Alert URL {number}{suffix}", url))
    return channels


async def send_heartbeat(http_pool: HttpClientPool, url: str, deadline: float) -> DeliveryResult:
    """Request `url`. `deadline` is on anyio's clock."""
    error: str | None = TIMEOUT_MESSAGE
    with anyio.CancelScope(deadline=deadline):
        try:
            with http_pool.acquire_client("heartbeat", "") as client:
                async with client.stream("GET", url, headers={"Accept": "*/*"}) as response:
                    chunks = response.aiter_bytes(len(_UNKNOWN_CHECK_BODY))
                    body_start = await anext(chunks, b"")
            if not response.is_success:
                error = f"It returned HTTP {response.status_code}. Check HEARTBEAT_URL."
            elif body_start == _UNKNOWN_CHECK_BODY:
                error = "Healthchecks has no check with that ID. Correct HEARTBEAT_URL."
            else:
                error = None
        except ConfigurationError as cause:  # an invalid proxy or certificate variable
            error = str(cause)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as cause:
            error = f"It is unreachable ({type(cause).__name__}). Check HEARTBEAT_URL."
    return DeliveryResult("The heartbeat", error)


async def send_test_alerts(settings: Settings) -> list[DeliveryResult]:
    """Send a test message to each alert URL, and one heartbeat."""
    channels = parse_alert_channels(settings)
    if not channels and not settings.heartbeat_url:
        raise ConfigurationError("There is nothing to test. Set ALERT_URLS, HEARTBEAT_URL or both.")

    async def send_test(channel: AlertChannel) -> DeliveryResult:
        error: str | None = TIMEOUT_MESSAGE
        with anyio.move_on_after(DELIVERY_TIMEOUT_SECONDS):
            error, _ = await anyio.to_thread.run_sync(
                channel.send_message, _TEST_MESSAGE, abandon_on_cancel=True
            )
        return DeliveryResult(channel.name, error)

    results = await map_concurrently(send_test, channels)
    if settings.heartbeat_url:
        http_pool = HttpClientPool(Metrics())
        try:
            deadline = anyio.current_time() + DELIVERY_TIMEOUT_SECONDS
            url = settings.heartbeat_url.get_secret_value()
            results.append(await send_heartbeat(http_pool, url, deadline))
        finally:
            await http_pool.close()
    return results
