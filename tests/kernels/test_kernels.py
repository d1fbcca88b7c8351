import ctypes
import shutil
import subprocess
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import Refused
from harness.kernels import library, pictures, threads
from harness.kernels.program import Activation, Program

SIDES = st.integers(1, 70) | st.sampled_from([128, 257, 530])


def numbers(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def product(a, b, bias=None, onto=None, run=Program.run):
    """Into the middle of a larger matrix, whose border must stay as it is."""
    whole = np.full((len(a) + 2, b.shape[1] + 2), 7, np.float32)
    program = Program()
    c = whole[1:-1, 1:-1]
    c[...] = np.nan if onto is None else onto
    program.product(a, b, c, bias, adds=onto is not None)
    run(program)
    found = c.copy()
    c[...] = 7
    assert (whole == 7).all()
    return found


@settings(max_examples=100)
@given(SIDES, SIDES, SIDES, st.booleans(), st.booleans(), st.sampled_from(["plain", "bias", "onto"]))
def test_a_product_of_any_shape_and_layout_is_right(rows, inner, columns, turn_a, turn_b, start):
    a = numbers(0, inner, rows).T if turn_a else numbers(0, rows, inner)
    b = numbers(1, columns, inner).T if turn_b else numbers(1, inner, columns)
    starts = {"plain": {}, "bias": {"bias": numbers(2, columns)}, "onto": {"onto": numbers(3, rows, columns)}}
    expected = a.astype(float) @ b + sum(starts[start].values())
    np.testing.assert_allclose(product(a, b, **starts[start]), expected, atol=2e-4)


def test_a_row_is_the_same_bits_in_any_batch_and_with_any_threads():
    a = numbers(0, 500, 300)
    b = numbers(1, 300, 77)
    whole = product(a, b)
    assert np.array_equal(np.concatenate([product(a[:1], b), product(a[1:8], b)]), whole[:8])
    for _ in range(50):
        assert np.array_equal(product(a, b, run=threads.pool(3).run), whole)


@pytest.mark.parametrize("shape", [(5, 3, 2), (256, 513, 32), (577, 1300, 70), (48, 9000, 17)])
def test_a_long_product_is_right_and_the_same_with_any_threads(shape):
    rows, inner, columns = shape
    program = Program()
    a = numbers(0, inner, rows).T
    b = numbers(1, inner, columns)
    c = program.empty(rows, columns)
    program.long_product(a, b, c)
    program.run()
    alone = c.copy()
    np.testing.assert_allclose(alone, a.astype(float) @ b, atol=1e-3)
    c[...] = np.nan
    threads.pool(3).run(program)
    assert np.array_equal(c, alone)


@pytest.mark.parametrize("entries", [1, 7, 67])
def test_products_add_up_where_they_overlap_and_threads_change_no_bit(entries):
    a = numbers(0, entries, 81, 64)
    sums = np.zeros((entries, 83, 40), np.float32)
    program = Program()
    pairs = [(numbers(at, 64, 40), sums[:, at : at + 81]) for at in range(3)]
    expected = sums.astype(float)
    for at, (b, _) in enumerate(pairs):
        expected[:, at : at + 81] += a @ b
    program.add_products(a, pairs)
    program.run()
    alone = sums.copy()
    np.testing.assert_allclose(alone, expected, atol=2e-4)
    for _ in range(20):
        sums[...] = 0
        threads.pool(3).run(program)
        assert np.array_equal(sums, alone)


def test_a_program_that_has_begun_ends_without_its_caller():
    program = Program()
    values = np.zeros(100_000, np.float32)
    pause = threading.Event()
    program.add_each("fill", values.size, values, values.size, 1.0)
    for _ in range(20):
        program.add_each("polyak", values.size, values, np.zeros_like(values), values.size, 0.5)
    threads.pool(1).begin(program)
    while not (values == 2.0**-20).all():
        pause.wait(0.01)
    threads.pool(1).finish()
    assert (values == 2.0**-20).all()


@pytest.mark.parametrize("kind", [float, np.float64, np.float32, np.float16])
def test_any_float_reaches_a_kernel_as_a_double(kind):
    values = np.zeros(3, np.float32)
    program = Program()
    program.add("fill", values, np.int32(values.size), kind(2.5))
    program.run()
    assert values.tolist() == [2.5, 2.5, 2.5]


def test_a_number_of_another_kind_is_not_cut_to_an_integer():
    with pytest.raises(TypeError, match="not a Fraction"):
        Program().add("fill", np.zeros(3, np.float32), 3, Fraction(5, 2))


def test_tanh_is_within_a_few_roundings_and_keeps_what_is_no_number():
    given = np.concatenate([np.geomspace(1e-20, 50, 4000), [0, np.inf, np.nan]]).astype(np.float32)
    values = np.concatenate([given, -given])
    program = Program()
    expected = np.tanh(values.astype(float))
    program.activate(Activation.TANH, values)
    program.run()
    np.testing.assert_allclose(values, expected, rtol=4e-7)


@pytest.mark.parametrize(("planes", "channels"), [(1, 1), (1, 3), (4, 1), (4, 3), (2, 3), (3, 1), (2, 5)])
@pytest.mark.parametrize("step", [1, -1])
def test_pictures_are_woven_as_numpy_would(planes, channels, step):
    stacks = np.random.default_rng(0).integers(256, size=(3, planes + 1, 37, channels), dtype=np.uint8)
    given = stacks[:, 1:][:, ::step]
    floats = np.full(3 * 37 * planes * channels + 1, -1, np.float32)
    pictures.weave(given, 1 / 255, floats[:-1])
    expected = given.transpose(0, 2, 1, 3).astype(np.float32) * np.float32(1 / 255)
    assert floats.tolist() == [*expected.ravel().tolist(), -1]


def test_a_library_is_built_once(tmp_path, monkeypatch):
    made = library.build(library.levels()[-1], "-O1", folder=tmp_path)
    assert ctypes.CDLL(str(made)).product
    monkeypatch.setattr(subprocess, "run", None)
    assert library.build(library.levels()[-1], "-O1", folder=tmp_path) == made
    assert list(tmp_path.iterdir()) == [made]


def test_a_failed_build_gives_the_compilers_words_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "FOLDER", shutil.copytree(library.FOLDER, tmp_path / "source"))
    (tmp_path / "source/adam.c").write_text("#error it is broken\n")
    with pytest.raises(Refused, match=r"(?s)could not be compiled.*it is broken"):
        library.build(library.levels()[0], "-O1", folder=tmp_path / "built")
    assert not list((tmp_path / "built").iterdir())
