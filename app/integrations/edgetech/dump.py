"""Decompresses and splits the dump in chunks, so that it is never all in memory.

The dump is one JSON array. Each chunk is cut between two rows, and msgspec splits it without
parsing the rows. A streaming parser such as ijson would build every value, release codes included,
and takes eight times as long.
"""

import io
import re
from collections.abc import Iterator
from typing import IO

from isal import igzip, isal_zlib
from msgspec import Raw

from app.errors import InvalidResponseError, NestingLimitError
from app.integrations.edgetech.client import TRACKER_NAME
from app.transport.decoding import split_json_array
from app.transport.http import MIB

MAX_DUMP_BYTES = 2048 * MIB
MAX_ROW_BYTES = 16 * MIB
MAX_ROW_COUNT = 1_000_000
_CHUNK_BYTES = MIB // 4
_FIRST_KEY_PATTERN = re.compile(rb'\s*\[\s*\{\s*"(\w+)"')
_ROW_KEYS = rb"serialNumber|userId|currentState|changeRecords"


def iter_row_batches(file: IO[bytes]) -> Iterator[list[Raw]]:
    """Yield the dump's rows in batches of about 256 KiB. A batch may be empty."""
    row_count = 0
    for rows in _split_rows(file):
        row_count += len(rows)
        if row_count > MAX_ROW_COUNT:
            raise InvalidResponseError(
                f"{TRACKER_NAME}'s dump is over the limit of {MAX_ROW_COUNT:,} records, "
                "so it was not used."
            )
        yield rows


def _split_rows(file: IO[bytes]) -> Iterator[list[Raw]]:
    pending = b""
    for chunk in _iter_decompressed_chunks(file):
        if not chunk:
            yield []
        search_start = len(pending)
        pending += chunk
        boundary = _find_last_row_boundary(pending, search_start)
        if boundary:
            try:
                # A match inside a row leaves invalid JSON; the next chunk offers another boundary.
                rows = split_json_array(pending[: boundary.start() + 1] + b"]", TRACKER_NAME)
            except NestingLimitError:
                raise
            except InvalidResponseError:
                pass
            else:
                pending = b"[" + pending[boundary.end() :]
                yield rows
        if len(pending) > MAX_ROW_BYTES:
            raise InvalidResponseError(
                f"{TRACKER_NAME}'s dump is not a list of units, or has a unit over the limit of "
                f"{MAX_ROW_BYTES // MIB} MiB, so it was not used."
            )
    yield split_json_array(pending, f"{TRACKER_NAME}, for its dump,")


def _find_last_row_boundary(text: bytes, search_start: int) -> re.Match[bytes] | None:
    """Return a probable row boundary after `search_start`, near the end of `text` if possible."""
    row_keys = _ROW_KEYS
    if first_key := _FIRST_KEY_PATTERN.match(text):
        row_keys += b"|" + first_key[1]
    pattern = re.compile(rb'\}\s*+,(?=\s*+\{\s*+"(?:%s)")' % row_keys)
    tail_start = max(search_start, len(text) - _CHUNK_BYTES // 16)
    return pattern.search(text, tail_start) or pattern.search(text, search_start)


def _iter_decompressed_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the decompressed chunks, and empty chunks while the total size is being measured.

    Decompressing is far faster than parsing, so a dump that may exceed MAX_DUMP_BYTES is measured
    before the rest of it is parsed.
    """
    # A gzip file ends with its uncompressed size, modulo 4 GiB.
    file_size = file.seek(0, io.SEEK_END)
    file.seek(max(0, file_size - 4))
    declared_size = int.from_bytes(file.read(), "little")
    measure_offset = 0
    if declared_size <= MAX_DUMP_BYTES:
        measure_offset = min(declared_size, MAX_DUMP_BYTES // 4)

    offset = 0
    for chunk in _decompress_with_limit(file):
        if offset <= measure_offset < offset + len(chunk):
            file_offset = file.tell()
            yield from (b"" for _ in _decompress_with_limit(file))
            file.seek(file_offset)
        offset += len(chunk)
        yield chunk


def _decompress_with_limit(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    try:
        with igzip.IGzipFile(fileobj=file, mode="rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                if stream.tell() > MAX_DUMP_BYTES:
                    raise InvalidResponseError(
                        f"{TRACKER_NAME}'s dump decompresses to over the limit of 2 GiB, "
                        "so it was not used."
                    )
                yield chunk
    except OSError, EOFError, isal_zlib.error:  # type: ignore[misc]  # its stub lacks the class
        raise InvalidResponseError(
            f"{TRACKER_NAME}'s dump is truncated or is not a gzip file, so it was not used. "
            "The next run retries."
        ) from None
