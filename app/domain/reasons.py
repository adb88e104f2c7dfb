"""Why a change is applied, skipped or unverified.

Each value is a stable code that is stored in the journal and returned as `reason_code`. The
descriptions are for people and may be reworded.
"""

from enum import StrEnum


class Reason(StrEnum):
    """Reasons to write, followed by reasons to skip."""

    NEW = "new"
    REACTIVATED = "reactivated"
    MOVED = "moved"
    DEVICES_CHANGED = "devices_changed"
    DEPLOYED_LATER = "deployed_later"
    DEVICE_REMOVED = "device_removed"
    DEVICE_TRANSFERRED = "device_transferred"

    RETRIEVED = "retrieved"
    DELETED = "deleted"
    REDEPLOYED = "redeployed"
    PAIRING_CHANGED = "pairing_changed"
    SUPERSEDED = "superseded"
    MANUAL_HAUL = "manual_haul"
    DEACTIVATED = "deactivated"
    EXCLUDED = "excluded"
    OVERRIDE_HIDE = "override_hide"
    OVERRIDE_KEEP = "override_keep"

    HUB_DIFFERS = "hub_differs"
    UNCONFIRMED = "unconfirmed"
    HISTORY = "history"
    EXCLUDED_FROM_UPLOAD = "excluded_from_upload"

    IN_SYNC = "in_sync"
    NOT_DEPLOYED = "not_deployed"
    OTHER_MANUFACTURER = "other_manufacturer"
    OWN_UPLOAD = "own_upload"
    OTHER_CONNECTION = "other_connection"
    UPLOADED_BY_REPLICA = "uploaded_by_replica"
    UPLOAD_DISABLED = "upload_disabled"
    DUPLICATE_DEPLOYMENT = "duplicate_deployment"
    SITE_UNAVAILABLE = "site_unavailable"
    OUTSIDE_SYNC_WINDOW = "outside_sync_window"
    SOURCE_INCOMPLETE = "source_incomplete"
    POSSIBLY_STALE = "possibly_stale"
    HIDDEN = "hidden"
    KEPT = "kept"
    ROUTED_OUT = "routed_out"
    UNROUTED = "unrouted"
    EXCLUDED_NOT_DEPLOYED = "excluded_not_deployed"

    MISSING_AT_SOURCE = "missing_at_source"
    MISSING_ON_SITES = "missing_on_sites"
    HAUL_NOT_UPLOADED = "haul_not_uploaded"

    INVALID_RECORD = "invalid_record"
    UNKNOWN_STATUS = "unknown_status"  # the `cause` of an invalid record that may be deployed
    UNREADABLE_GROUP = "unreadable_group"  # the `cause` of a site's set whose ID got HTTP 403
    OUTDATED = "outdated"
    NO_POSITION = "no_position"
    NO_DEVICES = "no_devices"
    DEVICE_OF_OTHER_MANUFACTURER = "device_of_other_manufacturer"
    DEVICE_IN_NEWER_SET = "device_in_newer_set"

    @property
    def description(self) -> str:
        return _REASON_DESCRIPTIONS[self]


_REASON_DESCRIPTIONS = {
    Reason.NEW: "deployed, and not on the target",
    Reason.REACTIVATED: "deployed, but hauled on the target",
    Reason.MOVED: "a position has changed",
    Reason.DEVICES_CHANGED: "its list of devices has changed",
    Reason.DEPLOYED_LATER: "its deploy time is later than the site's",
    Reason.DEVICE_REMOVED: "its set no longer lists the device",
    Reason.DEVICE_TRANSFERRED: "a later set has taken the device",
    Reason.RETRIEVED: "reported as hauled",
    Reason.DELETED: "its unit was deleted",
    Reason.REDEPLOYED: "its unit was deployed again",
    Reason.PAIRING_CHANGED: "its units are now paired differently",
    Reason.SUPERSEDED: "a later set holds one of its traps",
    Reason.MANUAL_HAUL: "hauled by an operator",
    Reason.DEACTIVATED: "it was deactivated on the site with a device that another set needs",
    Reason.EXCLUDED: "it matches the exclude setting",
    Reason.OVERRIDE_HIDE: "hidden by an operator's override",
    Reason.OVERRIDE_KEEP: "kept by an operator's override",
    Reason.HUB_DIFFERS: "the hub has another version",
    Reason.UNCONFIRMED: "the hub has not confirmed an earlier upload",
    Reason.HISTORY: "hauled, and not on the hub",
    Reason.EXCLUDED_FROM_UPLOAD: "it matches the upload_exclude setting",
    Reason.IN_SYNC: "in sync",
    Reason.NOT_DEPLOYED: "hauled, and not live on the target",
    Reason.OTHER_MANUFACTURER: "the ID belongs to another manufacturer",
    Reason.OWN_UPLOAD: "this connection uploaded it",
    Reason.OTHER_CONNECTION: "another connection with the same API key uploads it",
    Reason.UPLOADED_BY_REPLICA: "another replica has uploaded it since the site last listed it",
    Reason.UPLOAD_DISABLED: "live on the hub, which no longer gets its changes, as upload is false",
    Reason.DUPLICATE_DEPLOYMENT: "the same deployment is uploaded under another ID",
    Reason.SITE_UNAVAILABLE: "a site that may have a later copy has not responded",
    Reason.OUTSIDE_SYNC_WINDOW: "last updated before the sync window",
    Reason.SOURCE_INCOMPLETE: "not in the part of the source that could be read",
    Reason.POSSIBLY_STALE: "hauled on the site, and waiting for a history lookup",
    Reason.HIDDEN: "hidden by an operator's override",
    Reason.KEPT: "kept by an operator's override",
    Reason.ROUTED_OUT: "the routing settings do not send it to this site",
    Reason.UNROUTED: "deployed, but site_areas and download_to send it to no production site",
    Reason.EXCLUDED_NOT_DEPLOYED: "not deployed, because it matches the exclude setting",
    Reason.MISSING_AT_SOURCE: "missing at the source, but no haul is reported",
    Reason.MISSING_ON_SITES: "live on the hub, but no uploading site has it",
    Reason.HAUL_NOT_UPLOADED: "hauled or excluded, but still live on the hub, as upload is false",
    Reason.INVALID_RECORD: "the record is invalid",
    Reason.UNKNOWN_STATUS: "its status is neither deployed nor hauled",
    Reason.UNREADABLE_GROUP: "the site has this ID in a group that the token cannot read",
    Reason.OUTDATED: "the source's report is older than the site's state",
    Reason.NO_POSITION: "it has no valid position",
    Reason.NO_DEVICES: "the site shows none of its devices, so it cannot be hauled",
    Reason.DEVICE_OF_OTHER_MANUFACTURER: "one of its devices is live in another manufacturer's set",
    Reason.DEVICE_IN_NEWER_SET: "one of its devices is live in a set that is no older",
}

SKIPPED_RECORD_REASONS = (
    Reason.INVALID_RECORD,
    Reason.OUTDATED,
    Reason.NO_POSITION,
    Reason.NO_DEVICES,
    Reason.DEVICE_OF_OTHER_MANUFACTURER,
    Reason.DEVICE_IN_NEWER_SET,
)
ORPHANED_SET_REASONS = (Reason.MISSING_AT_SOURCE, Reason.MISSING_ON_SITES, Reason.HAUL_NOT_UPLOADED)
STABLE_REASONS = (
    Reason.IN_SYNC,
    Reason.NOT_DEPLOYED,
    Reason.OTHER_MANUFACTURER,
    Reason.OWN_UPLOAD,
    Reason.OTHER_CONNECTION,
    Reason.EXCLUDED_FROM_UPLOAD,
    Reason.ROUTED_OUT,
    Reason.EXCLUDED_NOT_DEPLOYED,
)
"""A set with one of these reasons needs no planning until one of its records changes."""


class UnverifiedReason(StrEnum):
    """Why the circuit breaker may block a change."""

    NO_HAUL_TIME = "no_haul_time"
    SHARED_HAUL_TIME = "shared_haul_time"
    FAR_MOVE = "far_move"
    EXCLUDED = "excluded"
    DEPENDENT = "dependent"

    @property
    def description(self) -> str:
        return _UNVERIFIED_DESCRIPTIONS[self]


_UNVERIFIED_DESCRIPTIONS = {
    UnverifiedReason.NO_HAUL_TIME: "the source gives no haul time after the deploy time",
    UnverifiedReason.SHARED_HAUL_TIME: "over 10 hauls share its time to the second",
    UnverifiedReason.FAR_MOVE: "it moves over a nautical mile with no later deploy time",
    UnverifiedReason.EXCLUDED: "it is withdrawn by a setting, not by a report",
    UnverifiedReason.DEPENDENT: "it depends on a blocked change",
}
