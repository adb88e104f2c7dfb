"""The streaming JSON encoder gives the same bytes as msgspec."""

import msgspec
import pytest
from fastapi.responses import StreamingResponse
from msgspec import UNSET, Struct, UnsetType, field

from app.api.encoding import build_json_response


class Point(Struct, array_like=True):
    latitude: float
    longitude: float


class Sparse(Struct, omit_defaults=True):
    count: int = 0


class Node(Struct):
    omitted: int | UnsetType = UNSET
    label: str = field(name="renamed", default='é"')
    children: list[object] = []


@pytest.mark.parametrize("child_count", [0, 1, 100, 101, 200])
def test_small_response_is_not_streamed(child_count):
    content = Node(
        children=[Node(1, children=[Point(1, 2), Sparse(), (), {"a": None}])] * child_count
    )

    assert build_json_response(content).body == msgspec.json.encode(content)


async def test_long_nested_list_is_streamed_in_bounded_chunks():
    content = Node(children=[Node(children=[Node(index) for index in range(50_000)])])

    response = build_json_response(content, 502)
    chunks = [chunk async for chunk in response.body_iterator]

    assert isinstance(response, StreamingResponse)
    assert response.status_code == 502
    assert b"".join(chunks) == msgspec.json.encode(content)
    assert max(map(len, chunks)) < 300_000
