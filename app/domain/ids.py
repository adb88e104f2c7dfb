"""Identifiers of sets, devices, manufacturers and connections."""

import hashlib
import re
import uuid

RMWHUB = "RMWHub"
EDGETECH = "EdgeTech"
MAX_TEXT_LENGTH = 100  # EarthRanger's limit for any text field

MAX_HUB_SERIAL_LENGTH = 32
# Changing the namespace would give gear that is already on a site a second ID.
_NAMESPACE = uuid.UUID("5d0c1f0e-7a3b-4d58-9c46-2b8e6f91a7d3").bytes
_SITE_UUID_PATTERN = re.compile(
    r"[0-9a-f]{8}-[0-9a-f]{4}-[1-5][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
)
_ANY_UUID_PATTERN = re.compile(
    r"(?:urn:uuid:)?\{?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?"
)
_LEGACY_PREFIX = "edgetech_"
_END_SUFFIXES = ("_A", "_B", "_a", "_b")


def is_valid_site_id(text: str) -> bool:
    """EarthRanger accepts only RFC 4122 UUIDs of versions 1 to 5."""
    return _SITE_UUID_PATTERN.fullmatch(text) is not None


def parse_uuid(text: str) -> uuid.UUID | None:
    match = _ANY_UUID_PATTERN.fullmatch(text.strip().lower())
    return uuid.UUID(match[1]) if match else None


def is_portal_id(connection_id: str) -> bool:
    return parse_uuid(connection_id) is not None


def derive_uuid(name: str) -> str:
    """Return the version 5 UUID of `name`. `uuid.uuid5` is too slow to call for every device."""
    digits = hashlib.sha1(_NAMESPACE + name.encode(), usedforsecurity=False).hexdigest()
    variant = "89ab"[int(digits[16], 16) & 3]
    return f"{digits[:8]}-{digits[8:12]}-5{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:32]}"


def sanitize_label(value: object, fallback: str) -> str:
    """Return upstream `value` as short, printable text that can name a record in a report."""
    if not isinstance(value, str):
        return fallback
    text = value.strip()[:MAX_TEXT_LENGTH]
    return "".join(character if character.isprintable() else "?" for character in text) or fallback


def sanitize_optional_text(value: object) -> str | None:
    """Return text that EarthRanger accepts, or None: an optional field never blocks a set."""
    if not isinstance(value, str):
        return None
    text = value.strip()
    return text if 0 < len(text) <= MAX_TEXT_LENGTH and text.isprintable() else None


def is_same_manufacturer(first: str, second: str) -> bool:
    return first == second or first.strip().lower() == second.strip().lower()


def get_unit_key(mfr_id: str) -> str:
    """Return `serial_hash` of an EdgeTech `mfr_id`, without `edgetech_`, `_A` or `_B`."""
    if mfr_id[: len(_LEGACY_PREFIX)].lower() == _LEGACY_PREFIX:
        mfr_id = mfr_id[len(_LEGACY_PREFIX) :]
    return mfr_id[:-2] if mfr_id.endswith(_END_SUFFIXES) else mfr_id


def is_far_end(mfr_id: str | None) -> bool:
    """Return whether `mfr_id` marks the end of a line that has only one EdgeTech unit."""
    return mfr_id is not None and mfr_id.endswith(("_B", "_b"))


def extract_serial(manufacturer: str, mfr_id: str) -> str:
    if is_same_manufacturer(manufacturer, EDGETECH):
        return get_unit_key(mfr_id).rsplit("_", 1)[0].strip()
    parsed_uuid = parse_uuid(mfr_id)
    return parsed_uuid.hex if parsed_uuid else mfr_id
