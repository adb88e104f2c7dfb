"""Whether a triggered run goes ahead, as which request, and with what settings. It does no I/O."""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from app.domain.ids import sanitize_label
from app.domain.times import MINUTE
from app.errors import ConfigurationError
from app.integrations.base import IntegrationType
from app.integrations.configs import ScheduledActionConfig, SiteAuthConfig, SyncConfig
from app.reconcile.connection import Connection
from app.reconcile.context import MIN_SYNC_WINDOW_SECONDS
from app.reconcile.request import (
    ActionRole,
    ActionTrigger,
    CredentialCheckRequest,
    DryRunRequest,
    RunRequest,
    SyncRequest,
)


@dataclass(frozen=True)
class RunConfigs:
    """A connection's settings for one run, with the request's `config_overrides`."""

    auth: Mapping[str, Any] = field(repr=False)
    sync: Mapping[str, Any] = field(repr=False)
    audit: Mapping[str, Any] = field(repr=False)


def resolve_trigger(trigger: ActionTrigger, role: ActionRole) -> RunRequest:
    """Return the request for an action that has `role`."""
    common_fields = _get_common_fields(trigger)
    if role is ActionRole.AUTH:
        return CredentialCheckRequest(**common_fields, draft=trigger.draft)
    if role is ActionRole.AUDIT:
        return DryRunRequest(**common_fields, role=role)
    return SyncRequest(**common_fields, role=role)


def convert_to_dry_run(request: RunRequest) -> DryRunRequest:
    if isinstance(request, DryRunRequest):
        return request
    return DryRunRequest(
        **_get_common_fields(request),
        role=request.role,
        since=request.since,
        haul_set_ids=request.haul_set_ids,
    )


def build_run_configs(
    connection: Connection, integration: IntegrationType, request: RunRequest
) -> RunConfigs:
    def get_stored_config(role: ActionRole) -> Mapping[str, Any]:
        return connection.configs.get(integration.get_action(role).id, {})

    def apply_overrides(stored: Mapping[str, Any], role: ActionRole) -> dict[str, Any]:
        setting_names = integration.get_action(role).config_model.__fields__
        return {**stored, **{key: overrides[key] for key in overrides if key in setting_names}}

    overrides = request.config_overrides
    sync = get_stored_config(ActionRole.SYNC)
    if request.role is ActionRole.DAILY:
        sync = _merge_daily_config(get_stored_config(ActionRole.DAILY), sync)

    stored_keys = [key for stored in connection.configs.values() for key in stored]
    _reject_unknown_overrides(overrides, [*integration.setting_names, *stored_keys])
    _reject_url_overrides(integration, request, sync)
    return RunConfigs(
        auth=apply_overrides(get_stored_config(ActionRole.AUTH), ActionRole.AUTH),
        sync=apply_overrides(sync, ActionRole.SYNC),
        audit=apply_overrides(get_stored_config(ActionRole.AUDIT), ActionRole.AUDIT),
    )


def get_pause_reason(
    connection: Connection, integration: IntegrationType, configs: RunConfigs
) -> str | None:
    """Return why scheduled runs skip `connection`, if its settings say that they do."""
    if not connection.is_enabled:
        return "the connection is disabled"
    sync_setting_names = integration.get_action(ActionRole.SYNC).config_model.__fields__
    needs_auth = integration.secret_setting not in sync_setting_names
    if not configs.sync or (needs_auth and not configs.auth):
        return "the connection is not configured"
    if not ScheduledActionConfig.parse_config(configs.sync).run_on_schedule:
        return "run_on_schedule is off"
    return None


def compute_window_start(request: RunRequest, config: SyncConfig, now: int) -> int:
    window_start = now - max(MIN_SYNC_WINDOW_SECONDS, config.minutes_to_sync * MINUTE)
    if request.since is not None:
        window_start = min(window_start, request.since)
    return max(0, window_start)


def apply_site_tokens(connection: Connection, configs: RunConfigs) -> Connection:
    """Return `connection` with its `er_token` on each site, and with no site URL twice."""
    shared_token = SiteAuthConfig.parse_config(configs.auth).er_token
    names_by_url: dict[str, str] = {}
    sites = []
    for site in connection.destinations:
        if site.url in names_by_url:
            reason = f"it has the same URL as {names_by_url[site.url]}"
            site = replace(site, exclusion_reason=reason)
        elif site.url:
            names_by_url[site.url] = site.name
            if shared_token:
                site = replace(site, token=shared_token.get_secret_value())
        sites.append(site)
    return replace(connection, destinations=tuple(sites))


def _get_common_fields(request: RunRequest) -> dict[str, Any]:
    return {common.name: getattr(request, common.name) for common in fields(RunRequest)}


def _merge_daily_config(daily: Mapping[str, Any], sync: Mapping[str, Any]) -> Mapping[str, Any]:
    """The daily sync uses the frequent sync's settings, but for its own pause and dry_run."""
    if not sync:
        return daily
    merged = dict(sync)
    if "minutes_to_sync" in daily:
        merged.setdefault("minutes_to_sync", daily["minutes_to_sync"])
    switches = ScheduledActionConfig.parse_config(daily)
    if not switches.run_on_schedule:
        merged["run_on_schedule"] = False
    if switches.dry_run:
        merged["dry_run"] = True
    return merged


def _reject_unknown_overrides(overrides: Mapping[str, Any], known_keys: list[str]) -> None:
    """Ignoring a mistyped `dry_run` would write."""
    for key in overrides:
        if key not in known_keys:
            matches = get_close_matches(key[:100].lower(), known_keys, n=1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise ConfigurationError(
                f"config_overrides has {sanitize_label(key, '?')!r}, which is not a setting.{hint}"
            )


def _reject_url_overrides(
    integration: IntegrationType, request: RunRequest, stored: Mapping[str, Any]
) -> None:
    """Another URL would receive the stored secret and, in a sync, the fishers' positions."""
    overrides = request.config_overrides
    model = integration.address_model
    url_keys = [key for key in overrides if key in model.__fields__]
    has_own_secret = bool(str(overrides.get(integration.secret_setting) or "").strip())
    if not url_keys or (request.role is ActionRole.AUTH and has_own_secret):
        return
    try:
        is_unchanged = model.parse_config({**stored, **overrides}) == model.parse_config(stored)
    except ConfigurationError:
        is_unchanged = False
    if not is_unchanged:
        raise ConfigurationError(
            f"config_overrides cannot change {', '.join(url_keys)}, except for auth with its own "
            f"{integration.secret_setting}. Change it in the saved configuration."
        )
