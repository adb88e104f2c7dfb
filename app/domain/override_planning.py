"""The step that applies overrides to one site's desired state, and labels the resulting changes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import replace

from app.domain.change_builders import mark_as_hauled
from app.domain.model import (
    Change,
    GearSet,
    SetsById,
    get_hardware_ids,
)
from app.domain.overrides import (
    EndReason,
    Override,
    OverrideMode,
    find_counterpart,
    has_all_devices,
    is_deployed_later,
)
from app.domain.reasons import Reason


def apply_overrides(
    desired_sets: Sequence[GearSet],
    current_sets: SetsById,
    overrides: Sequence[Override],
    site_url: str,
    now: int,
) -> tuple[Sequence[GearSet], dict[str, Override]]:
    """Return the desired sets with the active `overrides` applied, and the overrides by set ID."""
    if not overrides:
        return desired_sets, {}

    desired_by_id = {gear.id: gear for gear in desired_sets}
    desired_index = _LiveSetIndex(desired_sets)
    current_index = _LiveSetIndex(current_sets.values())
    overrides_by_set_id: dict[str, Override] = {}
    for override in overrides:
        live_copies = list(filter(override.applies_to, current_index.find_related_sets(override)))
        live_reports = [
            gear
            for gear in desired_index.find_related_sets(override)
            if _is_overruled(gear, override)
        ]
        if override.mode is OverrideMode.HIDE:
            hidden_sets = [*live_copies, *live_reports]
            if override.has_blocked_move and site_url in override.site_copies:
                # The move stays latched for as long as the plan names the site's own set ID.
                hidden_sets.insert(0, override.site_copies[site_url])
            replacements = [mark_as_hauled(gear, Reason.OVERRIDE_HIDE, now) for gear in hidden_sets]
        else:
            # A live report can be a site's own copy, whose deploy time an old runner recorded late.
            live_copies += [
                current
                for report in live_reports
                if (current := current_sets.get(report.id)) and current.is_live
            ]
            for report in live_reports:
                desired_by_id.pop(report.id, None)
            replacements = _build_keep_replacements(override, live_copies, site_url, now)

        for gear in replacements:
            desired_by_id[gear.id] = gear
            overrides_by_set_id[gear.id] = override
    return list(desired_by_id.values()), overrides_by_set_id


def find_released_sets(
    desired_sets: Sequence[GearSet], ended: Sequence[Override]
) -> dict[str, Override]:
    """Return the `ended` overrides by the IDs of their live sets, which no window limits."""
    if not ended:
        return {}
    index = _LiveSetIndex(desired_sets)
    return {
        gear.id: override
        for override in ended
        for gear in index.find_related_sets(override)
        if _is_overruled(gear, override)
    }


def select_restoring_keeps(
    released_by_set_id: Mapping[str, Override], current_sets: SetsById
) -> list[Override]:
    """Return a `keep` for each hidden set that would return at the positions of a blocked move.

    It applies until the set is live again. The move is then planned, and is still blocked.
    """
    keeps = {}
    for set_id, override in released_by_set_id.items():
        was_ended_by_source = override.end_reason not in (None, EndReason.DELETED)
        if (
            override.mode is OverrideMode.KEEP
            or was_ended_by_source
            or not override.has_blocked_move
        ):
            continue
        current = current_sets.get(set_id)
        if not (current and current.is_live):
            reason = f"restored without its blocked move after a hide: {override.reason}"
            keeps[override.id] = replace(override, mode=OverrideMode.KEEP, reason=reason)
    return list(keeps.values())


class _LiveSetIndex:
    """Live sets, by set ID and hardware ID."""

    def __init__(self, sets: Iterable[GearSet]) -> None:
        self._sets_by_key: dict[str, list[GearSet]] = defaultdict(list)
        for gear in sets:
            if gear.is_live:
                for key in (gear.id, *get_hardware_ids(gear)):
                    self._sets_by_key[key].append(gear)

    def find_related_sets(self, override: Override) -> list[GearSet]:
        """Return the sets that share a set ID or a unit with `override`, ordered by ID."""
        keys = override.set_ids | get_hardware_ids(override.gear)
        related = {gear.id: gear for key in keys for gear in self._sets_by_key.get(key, ())}
        return [related[set_id] for set_id in sorted(related)]


def _is_overruled(report: GearSet, override: Override) -> bool:
    """An old copy of the source can show an earlier deployment of the same devices as live."""
    if report.cause is Reason.OWN_UPLOAD:
        return False
    if override.applies_to(report):
        return True
    bound_devices = override.gear.devices
    counterparts = [find_counterpart(device, bound_devices) for device in report.devices]
    return bool(counterparts) and all(
        bound and not is_deployed_later(device, bound)
        for device, bound in zip(report.devices, counterparts, strict=True)
    )


def _build_keep_replacements(
    override: Override, live_copies: Sequence[GearSet], site_url: str, now: int
) -> list[GearSet]:
    """Return the kept set, after hauls of its fragments, such as one unit of a kept line."""
    stored_copy = override.site_copies.get(site_url, override.gear)
    whole_copies = []
    fragments = []
    for gear in live_copies:
        if gear.id == stored_copy.id or has_all_devices(gear, override.gear):
            whole_copies.append(gear)
        else:
            fragments.append(mark_as_hauled(gear, Reason.OVERRIDE_KEEP, now))
    site_copy = whole_copies[0] if whole_copies else stored_copy
    return [*fragments, _build_kept_set(override, site_copy, now)]


def _build_kept_set(override: Override, site_copy: GearSet, now: int) -> GearSet:
    """Return the kept positions under the IDs and deploy times of `site_copy`."""
    devices = []
    for kept in override.gear.devices:
        known = find_counterpart(kept, site_copy.devices) or kept
        devices.append(replace(known, position=kept.position, serial=kept.serial, updated=None))
    for device in site_copy.devices:
        if not find_counterpart(device, override.gear.devices):
            devices.append(replace(device, updated=None))
    return GearSet(
        id=site_copy.id,
        manufacturer=override.gear.manufacturer,
        is_live=True,
        updated=now,
        devices=tuple(devices),
        display_id=site_copy.display_id,
        cause=Reason.OVERRIDE_KEEP,
    )


def attribute_changes(
    changes: Sequence[Change], overrides_by_set_id: Mapping[str, Override]
) -> list[Change]:
    """Give each change of an overridden set the override's reason, and mark it as verified."""
    attributed = []
    for change in changes:
        override = overrides_by_set_id.get(change.gear.id)
        if override is None:
            attributed.append(change)
            continue
        is_hidden = override.mode is OverrideMode.HIDE
        reason = change.reason
        if change.is_write:
            reason = Reason.OVERRIDE_HIDE if is_hidden else Reason.OVERRIDE_KEEP
        elif reason in (Reason.IN_SYNC, Reason.NOT_DEPLOYED):
            reason = Reason.HIDDEN if is_hidden else Reason.KEPT
        attributed.append(
            replace(
                change,
                reason=reason,
                note=override.description,
                override_id=override.id,
                unverified_reason=None,
                uncorroborated_haul_time=None,
            )
        )
    return attributed
