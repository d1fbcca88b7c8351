from collections import deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from harness.job.packing import Packer
from harness.util import trees

DTYPES = st.sampled_from(["?", "u1", "i8", "f4"])
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    st.binary(max_size=3),
    DTYPES.flatmap(lambda name: arrays.from_dtype(np.dtype(name)).map(np.dtype(name).type)),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(lambda items: deque(items, maxlen=5)),
        st.lists(inner, max_size=4).map(lambda items: np.fromiter(items, object, len(items))),
        st.dictionaries(st.integers() | st.text(max_size=2), inner, max_size=4),
    ),
)


def stored_and_read(value, packer):
    return packer.unpack(trees.copy(packer.pack(value)))


@settings(max_examples=200)
@given(VALUES)
def test_a_value_comes_back_with_all_its_types(value):
    assert repr(stored_and_read(value, Packer())) == repr(value)


def test_many_values_take_few_arrays():
    infos = [{"at": np.zeros(2), "is_success": step % 2 == 0, "name": "a"} for step in range(5000)]
    assert len(trees.split(Packer().pack(infos))[1]) < 20


def test_pictures_are_not_copied():
    pictures = [np.zeros((3, 64, 64), np.uint8) for _ in range(2)]
    stored = trees.split(Packer().pack(pictures))[1]
    assert any(array is pictures[1] for array in stored)


def test_what_has_no_stored_form_is_named():
    packer = Packer()
    assert stored_and_read({"kept": 1, "handle": object()}, packer) == {"kept": 1, "handle": None}
    assert packer.lost == {"object"}
