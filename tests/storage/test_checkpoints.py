import hashlib
import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import Corrupt, Diverged, Refused
from harness.storage.checkpoints import ARRAYS, MANIFEST, SUMS, Checkpoints
from harness.storage.folder import RunFolder
from harness.storage.migrations import CHECKPOINT_FORMAT
from harness.storage.policies import Policy

STATE = {
    "step": 5,
    "weights": {"w": np.arange(6, dtype=np.float32)},
    "odd": {(1, 2): b"x", "$": 2**100},
}
KEYS = st.sampled_from(
    ["$array", "$scalar", "$bytes", "$tuple", "$items", "step", "weights", "sizes", "format", ARRAYS]
)
JSON = st.recursive(
    st.none() | st.integers(-2, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
)


@pytest.fixture
def checkpoints(tmp_path):
    RunFolder(tmp_path).make_subfolders()
    checkpoints = Checkpoints(RunFolder(tmp_path))
    checkpoints.write(5, STATE)
    return checkpoints


def forge(folder, name, content):
    """Replaces a file, with checksums to match."""
    (folder / name).write_bytes(content)
    lines = [f"{hashlib.sha256((folder / n).read_bytes()).hexdigest()}  {n}\n" for n in (MANIFEST, ARRAYS)]
    (folder / SUMS).write_text("".join(lines))


def test_state_comes_back_as_it_was(checkpoints):
    state = checkpoints.read(5)
    assert state["odd"] == STATE["odd"]
    assert state["weights"]["w"].tolist() == [0, 1, 2, 3, 4, 5]


def test_weights_that_are_also_tracked_are_stored_once(checkpoints):
    large = np.arange(2.0**17).reshape(2, -1).T
    assert checkpoints.write(6, {"step": 6, "weights": {"w": large}, "tracked": [large]}) < 1.1 * large.nbytes
    np.testing.assert_equal(checkpoints.read(6)["weights"]["w"], large)


@given(name=st.sampled_from([MANIFEST, ARRAYS, SUMS]), place=st.integers(0, 9999), bit=st.integers(0, 8))
def test_any_flipped_bit_or_cut_is_corrupt(checkpoints, name, place, bit):
    path = checkpoints.path(5) / name
    good = path.read_bytes()
    at = place % len(good)
    path.write_bytes(good[:at] if bit == 8 else good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :])
    with pytest.raises(Corrupt, match="checksum"):
        checkpoints.read(5)
    path.write_bytes(good)


@given(field=st.sampled_from(["state", "sizes", "format", "weights", None]), garbage=JSON | st.binary())
def test_garbage_with_good_checksums_is_a_clear_error(checkpoints, field, garbage):
    folder = checkpoints.path(5)
    name = ARRAYS if isinstance(garbage, bytes) and field else MANIFEST
    good = (folder / name).read_bytes()
    if not isinstance(garbage, bytes):
        garbage = json.dumps(json.loads(good) | {field: garbage} if field else garbage).encode()
    forge(folder, name, garbage)
    try:
        assert checkpoints.read(5)["step"] == 5
    except (Corrupt, Refused) as error:
        assert 0 < len(str(error)) < 400
    forge(folder, name, good)


@pytest.mark.parametrize("name", [MANIFEST, ARRAYS, SUMS])
def test_an_oversized_file_is_refused_unread(checkpoints, name):
    os.truncate(checkpoints.path(5) / name, 2**36)
    tracemalloc.start()
    with pytest.raises(Corrupt, match="longer than"):
        checkpoints.read(5)
    assert tracemalloc.get_traced_memory()[1] < 2**20
    tracemalloc.stop()
    os.truncate(checkpoints.path(5) / name, 0)


def test_endless_nesting_is_corrupt(checkpoints):
    forge(checkpoints.path(5), MANIFEST, b"[" * 10**6)
    with pytest.raises(Corrupt, match="malformed"):
        checkpoints.read(5)


def test_a_newer_format_is_refused_and_not_thrown_away(checkpoints):
    forge(checkpoints.path(5), MANIFEST, json.dumps({"format": CHECKPOINT_FORMAT + 1}).encode())
    with pytest.raises(Refused, match="Upgrade"):
        checkpoints.restore(lambda state: None, expected=True)
    assert checkpoints.steps() == [5]


def test_weights_that_are_not_finite_never_become_a_checkpoint(checkpoints):
    with pytest.raises(Diverged, match="weight w is not finite"):
        checkpoints.write(6, {"step": 6, "weights": {"w": np.array([1, np.inf])}})
    assert checkpoints.steps() == [5]


@given(st.integers(0, 9999))
def test_a_damaged_policy_file_never_gives_other_weights(place):
    content = bytearray(Policy({"w": np.ones(4, np.float32)}, 3, 1.5).pack())
    content[place % len(content)] ^= 1
    with pytest.raises(Corrupt, match="checksum"):
        Policy.unpack(bytes(content), "best")
