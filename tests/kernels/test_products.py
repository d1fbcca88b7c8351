"""The faster ways to a product, each held to the bits of the plain one."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from harness.kernels import library, threads
from harness.kernels.program import Activation, Program

SIDES = [1, 2, 3, 4, 5, 8, 9, 24, 31, 64, 65, 100, 128, 136, 200, 259, 530]
PLAIN_ACTIVATIONS = {
    Activation.NONE: lambda x, _: x,
    Activation.RELU: lambda x, _: np.maximum(x, 0),
    Activation.TANH: lambda x, _: np.tanh(x),
    Activation.RELU_BACKWARD: lambda x, outputs: x * (outputs > 0),
    Activation.TANH_BACKWARD: lambda x, outputs: x * (1 - outputs**2),
}


@pytest.fixture(params=["own", "other"], autouse=True)
def vector_width(request, monkeypatch):
    """Vectors of sixteen are tried on any CPU, as pairs of its own."""
    if request.param == "other":
        level, *narrower = library.levels()
        path = library.build(narrower[0]) if level == "x86_64_v4" else library.build(level, "-DLANES=16")
        other = ctypes.CDLL(str(path))
        monkeypatch.setattr(library, "load", lambda: other)


def matrix(rng, rows, columns, zeros=0.0):
    """In either layout."""
    values = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) >= zeros)
    return np.array(values, np.float32, order=rng.choice(["C", "F"]))


def with_dead_lines(rng, values):
    """Zeroes whole rows, whole columns, both or neither."""
    values[rng.random(len(values)) < rng.choice([0, 0.6])] = 0
    values[:, rng.random(values.shape[1]) < rng.choice([0, 0.6])] = -0.0
    return values


def scattered(values):
    """No two of its numbers lie side by side, so only the plain product can read it."""
    spread = np.zeros((*values.shape, 2), np.float32)[..., 0]
    spread[...] = values
    return spread


def product(a, b, start=None, activation=Activation.NONE, outputs=None, *, fuses=True, run=Program.run):
    program = Program()
    c = np.full((len(a), b.shape[1]), np.nan, np.float32)
    adds = start is not None and start.ndim == 2
    if adds:
        c[...] = start
    program.product(a, b, c, None if adds else start, adds=adds)
    if not fuses:
        program.copy(c, c)
    assert program.has_just_made(c) == fuses
    program.activate(activation, c, outputs)
    run(program)
    return c


@pytest.mark.parametrize("seed", range(4))
def test_skipped_zeros_thin_shapes_and_fused_activations_change_no_bit(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        rows, inner, columns = map(int, rng.choice(SIDES, 3))
        a = with_dead_lines(rng, matrix(rng, rows, inner, zeros=rng.choice([0, 0, 0.5, 0.5, 0.9, 1])))
        b = matrix(rng, inner, columns)
        starts = [None, matrix(rng, 1, columns)[0], matrix(rng, rows, columns, zeros=0.5)]
        start = starts[rng.integers(3)]
        activation = Activation(rng.integers(len(Activation)))
        outputs = np.ascontiguousarray(matrix(rng, rows, columns, zeros=0.3).clip(-1, 1))
        plain = product(scattered(a), scattered(b), start, activation, outputs, fuses=False)
        sums = a.astype(float) @ b + (0 if start is None else start)
        assert np.abs(plain - PLAIN_ACTIVATIONS[activation](sums, outputs)).max() < 3e-4
        for run in (Program.run, threads.pool(2).run):
            assert product(a, b, start, activation, outputs, run=run).tobytes() == plain.tobytes()


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 3e38])
def test_a_skipped_zero_hides_nothing_that_is_not_finite(odd):
    rng = np.random.default_rng(0)
    for _ in range(100):
        a = with_dead_lines(rng, matrix(rng, 43, 203, zeros=rng.choice([0, 0.7])))
        b = matrix(rng, 203, 260)
        spoiled = (a, b)[rng.integers(2)]
        spoiled[tuple(rng.choice([rng.integers(size), -1]) for size in spoiled.shape)] = odd
        activation = Activation(rng.choice([Activation.NONE, Activation.RELU]))
        plain = product(scattered(a), scattered(b), None, activation, fuses=False)
        np.testing.assert_array_equal(product(a, b, None, activation), plain)


def test_a_sum_that_underflows_has_the_same_sign_with_or_without_the_zeros_after_it():
    a = np.zeros((16, 64), np.float32)
    a[:, 0] = -1e-30
    b = np.full((64, 128), 1e-30, np.float32)
    assert product(a, b).tobytes() == product(scattered(a), scattered(b)).tobytes()


def test_a_product_takes_one_activation_and_only_of_its_whole_result():
    rng = np.random.default_rng(0)
    a = matrix(rng, 10, 7)
    b = matrix(rng, 7, 20)
    c = np.zeros((10, 20), np.float32)
    program = Program()
    program.product(a, b, c)
    program.activate(Activation.RELU, c[:5])
    program.product(a[5:], b, c[5:])
    program.activate(Activation.TANH, c[5:])
    program.activate(Activation.RELU, c[5:])
    program.run()
    np.testing.assert_allclose(c[:5], (a @ b)[:5].clip(0), atol=1e-5)
    np.testing.assert_allclose(c[5:], np.tanh(a @ b)[5:].clip(0), atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="It protects pages through the C library.")
def test_no_product_reads_beyond_the_end_of_an_operand():
    def before_a_forbidden_page(values):
        size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[size:].ctypes.data), mmap.PAGESIZE, 0) == 0
        placed = np.ndarray(values.shape, np.float32, memory, size - values.nbytes, values.strides)
        placed[...] = values
        return placed

    rng = np.random.default_rng(0)
    for _ in range(200):
        rows, inner, columns = map(int, rng.choice(SIDES[:-3], 3))
        a = with_dead_lines(rng, matrix(rng, rows, inner, zeros=rng.choice([0, 0.6])))
        b = matrix(rng, inner, columns)
        bias = matrix(rng, 1, columns)[0]
        outputs = np.ascontiguousarray(matrix(rng, rows, columns))
        expected = product(a, b, bias, Activation.RELU_BACKWARD, outputs)
        a, b, bias, outputs = map(before_a_forbidden_page, (a, b, bias, outputs))
        assert np.array_equal(product(a, b, bias, Activation.RELU_BACKWARD, outputs), expected)
