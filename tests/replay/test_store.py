import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import trees
from harness.replay.layout import Field, Layout
from harness.replay.segments import Damaged
from harness.replay.store import Store
from tests.support import flip

FIELDS = {"picture": Field(shape=(16, 16), dtype="uint8"), "speed": Field(shape=(3,), dtype="float64")}
GAMMA = 0.9


def layout(parts=tuple(FIELDS), **sizes):
    sizes = {"capacity": 40, "chunk_bytes": 800, "min_segment_bytes": 1} | sizes
    return Layout(
        observation={name: FIELDS[name] for name in parts}, action=Field(shape=(), dtype="int64"), **sizes
    )


class Naive:
    """Plays into a store, and keeps every episode whole in a list."""

    def __init__(self, store):
        self.store, self.rng = store, np.random.default_rng(0)
        self.steps, self.episodes = [], [None] * store.layout.envs

    def observe(self):
        fields = self.store.layout.observation.items()
        return {name: self.rng.integers(256, size=field.shape).astype(field.dtype) for name, field in fields}

    def play(self, ending=None):
        env = len(self.steps) % len(self.episodes)
        if self.episodes[env] is None:
            self.episodes[env] = {"seen": [self.observe()], "rewards": [], "terminated": False}
            self.store.begin(env, self.episodes[env]["seen"][0])
        episode = self.episodes[env]
        self.steps.append((episode, len(episode["rewards"])))
        episode["seen"].append(self.observe())
        episode["rewards"].append(float(self.rng.integers(10)))
        episode["terminated"] = ending == "terminated"
        self.store.add(
            np.int64(len(self.steps)), episode["rewards"][-1], episode["terminated"], episode["seen"][-1]
        )
        if ending:
            self.episodes[env] = None

    def check(self, n_step):
        depth, numbers = self.store.layout.frame_stack, np.arange(*self.store.window)[::-1]
        assert numbers.tolist()[::-1] == list(range(len(self.steps)))[-self.store.layout.capacity :]
        batch = self.store.read(numbers, n_step, GAMMA)
        for row, number in enumerate(numbers):
            episode, at = self.steps[number]
            rewards = episode["rewards"][at : at + n_step]
            end = at + len(rewards)
            assert (batch.actions[row], batch.n_steps[row]) == (number + 1, len(rewards))
            assert batch.rewards[row] == pytest.approx(sum(r * GAMMA**k for k, r in enumerate(rewards)))
            assert batch.terminated[row] == (episode["terminated"] and end == len(episode["rewards"]))
            assert batch.begins_episode[row] == (at == 0)
            for stacks, newest in ((batch.observations, at), (batch.next_observations, end)):
                for name in episode["seen"][0]:
                    frames = [episode["seen"][max(0, newest - back)][name] for back in reversed(range(depth))]
                    assert np.array_equal(stacks[name][row], frames)


@settings(max_examples=60)
@given(
    parts=st.sampled_from([("picture",), ("speed",), tuple(FIELDS)]),
    capacity=st.integers(1, 40),
    frame_stack=st.integers(1, 4),
    envs=st.integers(1, 3),
    n_step=st.integers(1, 4),
    moves=st.lists(
        st.sampled_from([None] * 8 + ["terminated", "truncated", "crash"]), min_size=20, max_size=90
    ),
)
def test_the_store_gives_what_a_naive_one_would(parts, capacity, frame_stack, envs, n_step, moves):
    with tempfile.TemporaryDirectory() as folder:
        shape = layout(parts, capacity=capacity, frame_stack=frame_stack, envs=envs)
        naive = Naive(Store(Path(folder), shape))
        naive.play()
        for move in moves:
            if move != "crash":
                naive.play(move)
                continue
            naive.check(n_step)
            state = trees.copy(naive.store.save())
            naive.store.release(state["spans"])
            for _ in range(7):  # What a dying writer leaves after its last checkpoint.
                naive.store.add(np.int64(-1), -1.0, True, naive.observe())
            naive.store.close()
            naive.store = Store(Path(folder), shape)
            naive.store.load(state)
            naive.store.cut()
        naive.check(n_step)
        assert list(Store(Path(folder), shape).verify(naive.store.save()["spans"])) == []
        naive.store.close()


@pytest.fixture
def saved(tmp_path):
    naive = Naive(Store(tmp_path, layout()))
    for _ in range(38):
        naive.play()
    return trees.copy(naive.store.save())


def test_a_flipped_bit_anywhere_is_found_when_read(tmp_path, saved):
    for path in sorted(tmp_path.iterdir()):
        for offset in range(0, path.stat().st_size, 29):
            flip(path, offset)
            (damage, *_) = Store(tmp_path, layout()).verify(saved["spans"])
            assert path.name in str(damage)
            assert damage.touches(saved["spans"])
            with pytest.raises(Damaged, match=path.name):
                store = Store(tmp_path, layout())
                store.load(saved)
                store.read(np.arange(*store.window), 1, GAMMA)
            flip(path, offset)


def test_a_cut_or_missing_file_is_found_at_load(tmp_path, saved):
    for path in sorted(tmp_path.iterdir()):
        content = path.read_bytes()
        for spoil in (lambda: path.write_bytes(content[:-1]), path.unlink):  # noqa: B023
            spoil()
            with pytest.raises(Damaged, match=f"{path.name} is cut short"):
                Store(tmp_path, layout()).load(saved)
        path.write_bytes(content)


def test_noise_stays_within_the_planned_disk(tmp_path):
    shape = layout(capacity=200, frame_stack=4)
    naive, states, most = Naive(Store(tmp_path, shape)), [], 0
    for step in range(1, 2001):
        naive.play("truncated" if step % 10 == 0 else None)
        if step % 50 == 0:
            states = [*states[-1:], naive.store.save()]
            most = max(most, sum(path.stat().st_size for path in tmp_path.iterdir()))
            naive.store.release(states[0]["spans"])
    assert 0.8 < most / shape.disk_bytes(2000, 2 * 50, episode_steps=10) <= 1


def test_a_frame_is_stored_once_and_compressed(tmp_path):
    store = Store(tmp_path, layout(["picture"], capacity=1000, frame_stack=4, chunk_bytes=2**16))
    store.begin(0, {"picture": np.zeros((16, 16), np.uint8)})
    for step in range(1000):
        store.add(np.int64(0), 0.0, False, {"picture": np.full((16, 16), step % 256, np.uint8)})
    store.save()
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("frames*")) < 1000 * 256 / 10
