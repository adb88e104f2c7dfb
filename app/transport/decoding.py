"""Decodes upstream JSON: an invalid response fails whole, and an invalid record fails alone."""

import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from app.errors import InvalidResponseError, NestingLimitError

MAX_RECORDS = 200_000  # tiny ones pass a limit in bytes, yet each costs time and memory
MAX_RESPONSE_DEPTH = 500
MAX_NESTING_DEPTH = 32  # for request bodies, the connections file, and values that are passed on
MAX_NOTES_BYTES = 256 * 1024
_LONE_SURROGATE = re.compile(rb"(\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\u[dD][89a-fA-F]..")
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1 as signed bytes
_NON_STRUCTURAL_BYTES = bytes(byte for byte in range(256) if byte not in b'[{]}"')
_SCAN_CHUNK_BYTES = 64 * 1024

RawRecords = Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_RECORDS)]


def decode_response[T](body: bytes, response_type: type[T], service_name: str) -> T:
    if exceeds_json_depth(body, MAX_RESPONSE_DEPTH):
        raise _build_nesting_error(service_name)
    return _decode_response(body, response_type, service_name)


def split_json_array(body: bytes, service_name: str) -> list[msgspec.Raw]:
    """Like `decode_response` for a list, but it scans only the long elements for their depth."""
    elements = _decode_response(body, list[msgspec.Raw], service_name)
    max_element_depth = MAX_RESPONSE_DEPTH - 1
    for element in elements:
        is_long = len(element) > 2 * max_element_depth
        if is_long and exceeds_json_depth(bytes(element), max_element_depth):
            raise _build_nesting_error(service_name)
    return elements


def _build_nesting_error(service_name: str) -> NestingLimitError:
    return NestingLimitError(
        f"{service_name} sent a response that is nested too deeply "
        f"(the limit is {MAX_RESPONSE_DEPTH} levels), so it was not used."
    )


def _decode_response[T](body: bytes, target_type: type[T], service_name: str) -> T:
    try:
        return _decode_json(body, target_type)
    except RecursionError:
        raise _build_nesting_error(service_name) from None
    except msgspec.ValidationError as error:
        cause = "is not in the expected shape"
        if f"length <= {MAX_RECORDS}" in str(error):
            cause = f"is over the limit of {MAX_RECORDS:,} records"
    except ValueError:
        cause = "is truncated or not JSON"
        if body[:200].lstrip().startswith(b"<"):
            cause = "is a web page, not JSON"
    raise InvalidResponseError(
        f"{service_name} sent a response that {cause}, so it was not used. "
        "If this persists, check its URL."
    )


def _decode_json[T](body: bytes, target_type: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=target_type)
    except msgspec.DecodeError:
        # A lone surrogate, as in a truncated emoji, is valid JSON that msgspec rejects.
        return msgspec.json.decode(
            _LONE_SURROGATE.sub(lambda match: match[1] or b"?", body), type=target_type
        )


def decode_record[T](raw: bytes | msgspec.Raw, record_type: type[T]) -> T | None:
    """Return None if `raw` is not a valid `record_type`."""
    try:
        record: T = _get_decoder(record_type)(raw)  # type: ignore[arg-type]  # it is hashable
    except ValueError, RecursionError:
        return None
    return record


@cache
def _get_decoder(target_type: Any) -> Callable[[bytes | msgspec.Raw], Any]:
    return msgspec.json.Decoder(target_type).decode


def exceeds_json_depth(document: bytes, max_depth: int) -> bool:
    """Return whether `document` nests more than `max_depth` levels, without parsing it.

    msgspec has no depth limit, and the depth at which it raises RecursionError depends on the size
    of the C stack. Every response passes through here, so `bytes` methods do all per-byte work.
    """
    is_small = len(document) <= _SCAN_CHUNK_BYTES  # counting never settles a large one
    if is_small and document.count(b"[") + document.count(b"{") <= max_depth:
        return False
    if b"\\" in document:
        document = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = 0
    quote_count = 0
    for offset in range(0, len(document), _SCAN_CHUNK_BYTES):
        tokens = document[offset : offset + _SCAN_CHUNK_BYTES].translate(
            _DEPTH_DELTAS, _NON_STRUCTURAL_BYTES
        )
        # Segments alternate between outside and inside a string, with or without adjacent quotes.
        segments = tokens.replace(b'""', b"").split(b'"')
        deltas = b"".join(segments[quote_count % 2 :: 2])
        if max_depth + 1 in accumulate(memoryview(deltas).cast("b"), initial=depth):
            return True
        depth += deltas.count(0x01) - deltas.count(0xFF)
        quote_count += len(segments) - 1
    return False


def is_nested_too_deeply(value: object, max_depth: int = MAX_NESTING_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(is_nested_too_deeply(member, max_depth - 1) for member in members)


def encode_notes(fields: dict[str, object]) -> bytes | None:
    """Return additional data for a site, or None if it would block the set, as a NUL does."""
    if not fields or is_nested_too_deeply(fields):
        return None
    notes = msgspec.json.encode(fields)
    return notes if len(notes) <= MAX_NOTES_BYTES and b"\\u0000" not in notes else None
