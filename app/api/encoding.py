"""Encoding of JSON responses.

A large response is streamed, so that it is never in memory whole. Cloud Run also limits a response
that is not chunked to 32 MiB.
"""

from collections.abc import Iterator
from itertools import batched, chain

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

_CHUNK_BYTES = 256 * 1024
_BATCH_ITEM_COUNT = 100
_HEADERS = {"Cache-Control": "no-store"}
_MEDIA_TYPE = "application/json"


def build_json_response(content: msgspec.Struct | dict[str, object], status: int = 200) -> Response:
    chunks = _iter_chunks(content)
    first_chunk = next(chunks)
    if len(first_chunk) < _CHUNK_BYTES:
        return Response(first_chunk, status, _HEADERS, _MEDIA_TYPE)
    return StreamingResponse(chain([first_chunk], chunks), status, _HEADERS, _MEDIA_TYPE)


def _iter_chunks(content: object) -> Iterator[bytes]:
    """Yield the JSON of `content`. Only the last chunk is shorter than `_CHUNK_BYTES`."""
    buffer = bytearray()
    for fragment in _iter_fragments(content):
        buffer += fragment
        if len(buffer) >= _CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


def _iter_fragments(value: object) -> Iterator[bytes]:
    if isinstance(value, list | tuple):
        yield b"["
        yield from _iter_item_fragments(value)
        yield b"]"
    elif isinstance(value, msgspec.Struct) and _has_default_layout(value):
        yield b"{"
        yield from _iter_field_fragments(value)
        yield b"}"
    else:
        yield msgspec.json.encode(value)


def _iter_item_fragments(items: list[object] | tuple[object, ...]) -> Iterator[bytes]:
    # The items of a short list, such as the connections, may themselves hold long lists.
    is_short = len(items) <= _BATCH_ITEM_COUNT
    batch_size = 1 if is_short else _BATCH_ITEM_COUNT
    for index, batch in enumerate(batched(items, batch_size, strict=False)):
        if index:
            yield b","
        if is_short:
            yield from _iter_fragments(batch[0])
        else:
            yield msgspec.json.encode(batch)[1:-1]


def _iter_field_fragments(struct: msgspec.Struct) -> Iterator[bytes]:
    separator = b""
    values = msgspec.structs.astuple(struct)
    for name, value in zip(struct.__struct_encode_fields__, values, strict=True):
        if value is not msgspec.UNSET:
            yield separator + msgspec.json.encode(name) + b":"
            yield from _iter_fragments(value)
            separator = b","


def _has_default_layout(struct: msgspec.Struct) -> bool:
    config = struct.__struct_config__
    return not (config.array_like or config.omit_defaults or config.tag_field)
