"""Nesting limits are exact, and do not depend on the interpreter's stack size."""

import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.actions.connections_file import FileDirectory
from app.errors import ConfigurationError, InvalidResponseError
from app.integrations.edgetech.dump import iter_row_batches
from app.sandbox.fake_server import build_json_response
from app.transport.decoding import decode_response, exceeds_json_depth

strings = st.text('[]{}"\\é\n', max_size=6)
json_values = st.recursive(
    strings | st.none(), lambda values: st.lists(values) | st.dictionaries(strings, values)
)


def build_nested_array(depth):
    return b"[" * depth + b"]" * depth


def measure_depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 0
    return 1 + max(map(measure_depth, value), default=0)


@given(value=json_values, padding_length=st.just(0) | st.integers(65_500, 65_536))
def test_scanned_depth_equals_parsed_depth(value, padding_length):
    document = b" " * padding_length + json.dumps([value]).encode()
    depth = measure_depth([value])

    assert not exceeds_json_depth(document, depth)
    assert exceeds_json_depth(document, depth - 1)


def test_response_with_500_levels_is_decoded():
    assert len(decode_response(build_nested_array(500), list, "RMW Hub")) == 1


@pytest.mark.parametrize("depth", [501, 1_000_000])
def test_response_with_more_than_500_levels_is_rejected(depth):
    with pytest.raises(InvalidResponseError, match="limit is 500 levels"):
        decode_response(build_nested_array(depth), list, "RMW Hub")


def test_dump_with_500_levels_is_read():
    (rows,) = iter_row_batches(io.BytesIO(gzip.compress(build_nested_array(500))))

    assert len(rows) == 1


@pytest.mark.parametrize("depth", [501, 1_000_000])
def test_nested_row_in_large_dump_is_reported_as_nesting(depth):
    nested_row = b'{"userId":%s},' % build_nested_array(depth - 2)
    valid_row = b'{"userId":"%s"},' % (b"x" * 4000)
    dump = gzip.compress(b"[" + nested_row + valid_row * 5000 + b"{}]", compresslevel=1)

    with pytest.raises(InvalidResponseError, match="limit is 500 levels"):
        list(iter_row_batches(io.BytesIO(dump)))


def test_status_command_rejects_nested_response(run_cli, sandbox):
    sandbox.alert_receiver.inject_fault(
        response=lambda _: build_json_response(200, b'{"x":%s}' % build_nested_array(501))
    )

    process = run_cli("status", "--json", f"--url={sandbox.url}/inbox")

    assert "limit of 500 levels" in json.loads(process.stdout)["error"]


@pytest.mark.parametrize("depth", [33, 5000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ("{a=", "}")])
def test_connections_file_with_more_than_32_levels_is_rejected(tmp_path, depth, opening, closing):
    path = tmp_path / "connections.toml"
    path.write_text(f"connection = {opening * depth}1{closing * depth}")

    with pytest.raises(ConfigurationError, match="limit of 32 levels"):
        FileDirectory(path).list_connections()
