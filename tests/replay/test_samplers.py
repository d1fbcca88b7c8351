import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.replay.samplers import Priorities, Prioritized, Uniform


@pytest.mark.parametrize(("size", "levels"), [(5000, 1), (9001, 2), (270_001, 3)])
@given(data=st.data(), share=st.floats(0, 1))
def test_the_tree_finds_what_a_running_sum_would(size, levels, data, share):
    tree = Priorities(size)
    plain = np.zeros(size)
    assert len(tree._levels) == levels
    priorities = data.draw(st.dictionaries(st.integers(0, size - 1), st.integers(1, 1000), min_size=1))
    slots = np.array(list(priorities))
    values = np.array(list(priorities.values()), np.float32)
    tree.set(slots, values)
    plain[slots] = values
    (found,) = tree.find(np.array([share]))
    assert plain[found] > 0
    assert plain[:found].sum() - 1e-6 <= share * plain.sum() <= plain[: found + 1].sum() + 1e-6


@pytest.mark.parametrize("size", [9001, 270_001])
def test_a_full_tree_that_was_changed_or_loaded_finds_what_a_running_sum_would(size):
    rng = np.random.default_rng(0)
    tree = Priorities(size)
    loaded = Priorities(size)
    plain = rng.integers(0, 100, size)
    shares = rng.random(1000)
    tree.set(np.arange(size), plain)
    changed = rng.choice(size, 50, replace=False)
    plain[changed] = 10_000
    tree.set(changed, plain[changed])
    loaded.load(tree.leaves[:size])
    expected = plain.cumsum().searchsorted(shares * plain.sum(), "right").tolist()
    assert tree.find(shares).tolist() == expected
    assert loaded.find(shares).tolist() == expected


def test_draws_follow_the_errors_and_weights_undo_that():
    sampler = Prioritized(np.random.default_rng(0), 4, alpha=0.5, beta=1.0)
    sampler.draw((6, 10), 1)
    sampler.update(np.arange(6, 10), np.array([1, 4, 9, 16], np.float32))
    numbers, weights = sampler.draw((6, 10), 1000)
    assert np.bincount(numbers - 6) == pytest.approx([100, 200, 300, 400], abs=2)
    assert weights == pytest.approx(1 / (numbers - 5), rel=1e-4)


def test_a_new_transition_takes_the_oldest_slot_with_the_highest_priority():
    sampler = Prioritized(np.random.default_rng(0), 3, alpha=1.0, beta=0.0)
    sampler.draw((0, 3), 1)
    sampler.update(np.arange(3), np.array([1, 1, 8], np.float32))
    assert np.bincount(sampler.draw((1, 4), 1700)[0]) == pytest.approx([0, 100, 800, 800], abs=2)


def test_uniform_draws_cover_exactly_the_window():
    assert set(Uniform(np.random.default_rng(0)).draw((5, 9), 200)[0]) == {5, 6, 7, 8}
