"""The schema of a dump row.

Fields that are not declared here are never parsed, because a release code can surface gear.
"""

from typing import Any

from msgspec import Raw, Struct


class UnitState(Struct, rename="camel", gc=False):
    """A unit's current state. Any field may be absent or have any type."""

    last_updated: Any = None
    is_deleted: Any = None
    is_deployed: Any = None
    date_deployed: Any = None
    lat_deg: Any = None
    lon_deg: Any = None
    end_lat_deg: Any = None
    end_lon_deg: Any = None
    is_two_unit_line: Any = None
    start_unit: Any = None
    end_unit: Any = None
    date_recovered: Any = None
    recovered_lat_deg: Any = None
    recovered_lon_deg: Any = None


class DumpRow(Struct, rename="camel", gc=False):
    """One unit in one account."""

    serial_number: Any = None
    user_id: Any = None
    current_state: Raw = Raw()
    change_records: Raw = Raw()


_JsonScalar = str | int | float | bool | None


class UnitDetails(Struct, rename="camel", omit_defaults=True, gc=False):
    """The allow-list for a device's additional data."""

    model_number: _JsonScalar = None
    status_battery_so_c: _JsonScalar = None
    status_is_tilted: _JsonScalar = None
    status_range_m: _JsonScalar = None
    recovered_range_m: _JsonScalar = None
    date_of_manufacture: _JsonScalar = None
    date_of_battery_charge: _JsonScalar = None
    date_status: _JsonScalar = None
    date_deployed: _JsonScalar = None
    date_recovered: _JsonScalar = None
    last_updated: _JsonScalar = None
    is_two_unit_line: _JsonScalar = None
    start_unit: _JsonScalar = None
    end_unit: _JsonScalar = None


class UnitFieldChange(Struct, rename="camel", gc=False):
    """One changed field. Its values are parsed only if the field can record a haul."""

    key: Any = None
    old_value: Raw = Raw()
    new_value: Raw = Raw()


class UnitChangeRecord(Struct, gc=False):
    """One entry of a unit's history."""

    timestamp: Any = None
    changes: list[UnitFieldChange] | None = None
