"""The probes of the `auth` action and of `gearsync check`. Each one fails independently."""

from collections.abc import Sequence
from functools import partial

from app.domain.model import GearSet
from app.errors import (
    ConfigurationError,
    CredentialsRejectedError,
    MissingAddressError,
    RunAbortedError,
    ShutdownError,
    SyncError,
)
from app.integrations.base import CredentialProbe, IntegrationType
from app.integrations.configs import SyncConfig
from app.integrations.earthranger.site import Site
from app.reconcile.context import RunContext
from app.reconcile.request import ActionRole
from app.reconcile.results import CheckResult
from app.reconcile.routing import parse_routing
from app.transport.concurrency import capture_error, map_concurrently

NO_SITE_MESSAGE = (
    "The connection has no enabled EarthRanger site as a destination. "
    "Add one to it, or restore its route."
)
DRAFT_TIMEOUT_SECONDS = 12  # a person is waiting in the portal's wizard


async def check_connection(
    run: RunContext, integration: IntegrationType, sites: Sequence[Site]
) -> list[CheckResult]:
    probes = integration.probe_factory(run)
    for site in sites:
        check_site = partial(_check_site, run, site, integration.manufacturer)
        probes.append(CredentialProbe(site.name, check_site, site.url))
    if run.request.checks_permissions:
        probes += [
            CredentialProbe(f"State ({run.store.description})", partial(_check_store, run)),
            CredentialProbe("Sync settings", partial(_check_settings, run, integration)),
        ]
    return await map_concurrently(partial(_run_probe, run), probes)


async def _run_probe(run: RunContext, probe: CredentialProbe) -> CheckResult:
    outcome = await capture_error(probe.call())
    if not isinstance(outcome, SyncError):
        return CheckResult(probe.name, url=probe.url, note=outcome or probe.note)

    message = str(outcome)
    is_timeout = isinstance(outcome, RunAbortedError) and not isinstance(outcome, ShutdownError)
    if is_timeout and run.request.draft:
        message = f"{probe.name} did not respond within {DRAFT_TIMEOUT_SECONDS} s. Check its URL."
    is_attempted = not isinstance(outcome, MissingAddressError)
    return CheckResult(probe.name, message, probe.url, probe.note, is_attempted)


async def _check_site(run: RunContext, site: Site, manufacturer: str) -> str | None:
    await site.client.fetch_page({"state": "deployed"}, page_size=1)
    if not run.request.checks_permissions:
        return None
    await site.client.check_source_permission()
    if not run.settings.dry_run:
        await site.client.check_write_permission(manufacturer)

    await site.poll()
    note = f"Live sets of all manufacturers: {len(site.cache):,}."
    missing_groups = await _find_missing_groups(site)
    if manufacturer.lower() in map(str.lower, missing_groups):
        raise CredentialsRejectedError(
            f"GET gear/ID/ to {site.name} returned HTTP 403. "
            f"Give the token's user the subject group {manufacturer}."
        )
    for group in missing_groups:
        note += (
            f" Warning: the token's user lacks the subject group {group}, so those sets cannot be "
            "fetched by ID. Add it if this connection uploads them."
        )
    return note


async def _find_missing_groups(site: Site) -> list[str]:
    """A site lists every manufacturer's gear, but a request by ID needs the set's group."""
    samples: dict[str, GearSet] = {}
    for gear in site.cache.values():
        if gear.manufacturer and not gear.validation_error:
            samples.setdefault(gear.manufacturer.lower(), gear)
    set_ids = [gear.id for gear in samples.values()]
    outcomes = await map_concurrently(site.client.can_fetch_set, set_ids)
    return [
        gear.manufacturer
        for gear, can_fetch in zip(samples.values(), outcomes, strict=True)
        if not can_fetch
    ]


async def _check_store(run: RunContext) -> None:
    await run.store.check_health()
    await run.load_state("download", object)  # raises for a newer format


async def _check_settings(run: RunContext, integration: IntegrationType) -> None:
    settings = integration.get_action(ActionRole.SYNC).config_model.parse_config(run.config)
    if not run.connection.sites:
        raise ConfigurationError(NO_SITE_MESSAGE)
    if isinstance(settings, SyncConfig):
        settings.check_site_names([site.name for site in run.connection.destinations])
        parse_routing(settings.build_routing_settings(), run.connection)
