import json
import socket
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from harness import trees
from harness.config.compose import compose
from harness.envs import wire
from harness.envs.clients import Lost, SidecarClient, call
from harness.errors import Corrupt
from tests.inprocess import RecordingLink

ARRAYS = arrays(st.sampled_from(list(trees.DTYPES.values())), array_shapes(min_dims=0, min_side=0))
LEAVES = st.none() | st.integers() | st.floats() | st.text() | st.binary() | ARRAYS
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


def framed(header, body=b""):
    return struct.pack("<II", len(header), len(body)) + header + body


@given(TREES)
def test_a_message_arrives_as_it_was_sent(tree):
    arrived = wire.decode_bytes(wire.encode(tree))
    np.testing.assert_equal(arrived, tree)
    assert wire.encode(arrived) == wire.encode(tree)


@given(st.binary() | st.builds(framed, st.binary(), st.binary()))
def test_garbage_is_a_clear_error(content):
    with pytest.raises(Corrupt, match="The sidecar's wire carried"):
        wire.decode_bytes(content)


@given(TREES, st.integers(0), st.integers(1, 255))
def test_a_damaged_message_raises_nothing_but_corrupt(tree, place, change):
    content = bytearray(wire.encode(tree))
    content[place % len(content)] ^= change
    try:
        assert len(wire.encode(wire.decode_bytes(bytes(content)))) < 4 * len(content)
    except Corrupt as error:
        assert len(str(error)) < 300


@pytest.mark.parametrize(
    "content",
    [
        struct.pack("<II", 2**32 - 1, 0),
        struct.pack("<II", 2, 2**32 - 1),
        framed(b"[" * 10**5),
        framed(json.dumps([None, [["|O", [1]]]]).encode(), bytes(8)),
        framed(json.dumps([None, [["<f8", [2**31] * 30]]]).encode(), bytes(8)),
        framed(json.dumps([[{"$bytes": 0}] * 9999, [["|u1", [80000]]]]).encode(), bytes(80000)),
    ],
    ids=["huge header", "huge body", "deep", "objects", "huge shape", "one array many times"],
)
def test_a_hostile_message_is_refused_in_bounded_memory(content):
    tracemalloc.start()
    with pytest.raises(Corrupt):
        wire.decode_bytes(content)
    assert tracemalloc.get_traced_memory()[1] < 2**23
    tracemalloc.stop()


def test_only_a_caller_with_the_token_is_heard_and_garbage_loses_it(tmp_path):
    link = RecordingLink(tmp_path)
    client, wanted = SidecarClient(compose([]), link, 0), link.sent[0]
    address = ("127.0.0.1", wanted["port"])
    with socket.create_connection(address) as stranger, socket.create_connection(address) as sidecar:
        stranger.sendall(b"0" * 32)
        sidecar.sendall(wanted["token"].encode() + wire.encode({"result": "ours"}) + b"\xff" * 8)
        assert call(client, "describe", 0) == "ours"
        assert stranger.recv(1) == b""
        with pytest.raises(Lost):
            call(client, "describe", 0)
    client.close()
