import json
import os
import socket
import struct
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from harness.config.compose import compose
from harness.envs.transport import wire
from harness.envs.transport.clients import Lost, SidecarClient, call
from harness.envs.transport.shared_memory import IS_OFFERED, Outbox
from harness.errors import Corrupt
from harness.util import trees
from harness.worker.protocol import rendezvous
from tests.inprocess import RecordingLink

PICTURE = np.arange(84 * 84).astype(np.uint8).reshape(84, 84)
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


@pytest.mark.parametrize("is_unix", {False, rendezvous.IS_UNIX})
def test_only_a_caller_with_the_token_is_heard_and_garbage_loses_it(tmp_path, monkeypatch, is_unix):
    monkeypatch.setattr(rendezvous, "IS_UNIX", is_unix)
    link = RecordingLink(tmp_path)
    client = SidecarClient(compose([]), link, 0)
    wanted = link.sent[0]
    with (
        rendezvous.connect(wanted["port"], "0" * 32) as stranger,
        rendezvous.connect(wanted["port"], wanted["token"]) as sidecar,
    ):
        wire.Channel(sidecar, is_host=True).send({"result": PICTURE})
        sidecar.sendall(b"\xff" * 8)
        np.testing.assert_equal(call(client, "describe", 0), PICTURE)
        assert stranger.recv(1) == b""
        with pytest.raises(Lost):
            call(client, "describe", 0)
    client.close()


@pytest.fixture
def ends():
    if not IS_OFFERED:
        pytest.skip("Only Linux shares memory.")
    ours, theirs = socket.socketpair()
    with closing(wire.Channel(ours)) as trainer, closing(wire.Channel(theirs, is_host=True)) as host:
        yield trainer, host


def test_pictures_cross_through_shared_memory_and_outlive_the_next_ones(ends):
    trainer, host = ends
    arrived = []
    sent = [
        [np.full((envs, 84, 84), envs % 256, np.uint8), np.arange(3.0), b"odd"] for envs in (2, 1, 500, 3)
    ]
    for message in sent:
        host.send(message)
        assert len(trainer.connection.recv(2**16, socket.MSG_PEEK)) < 200
        arrived.append(trainer.receive())
    np.testing.assert_equal(arrived, sent)


@pytest.mark.parametrize(("is_sealed", "problem"), [(False, "not sealed"), (True, "larger than")])
def test_shared_memory_that_could_shrink_or_is_too_small_is_refused(ends, is_sealed, problem):
    trainer, host = ends
    outbox = Outbox()
    file = outbox.put([b"12345678"], 8) if is_sealed else os.memfd_create("open")
    socket.send_fds(host.connection, [struct.pack("<II", 0, 2**31 + 4096)], [file])
    os.close(file)
    with pytest.raises(Corrupt, match=problem):
        trainer.receive()
