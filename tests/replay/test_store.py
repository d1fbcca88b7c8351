import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import ReplayOutOfReach
from harness.replay import opening
from harness.replay.layout import Field, Layout
from harness.replay.store import Store
from harness.util import trees
from tests.support import flip

FIELDS = {"picture": Field(shape=(16, 16), dtype="uint8"), "speed": Field(shape=(3,), dtype="float64")}
GAMMA = 0.9


def layout(parts=tuple(FIELDS), **sizes):
    sizes = {"capacity": 40, "chunk_bytes": 800, "min_segment_bytes": 1, "min_segment_records": 1} | sizes
    observation = parts if isinstance(parts, dict) else {name: FIELDS[name] for name in parts}
    return Layout(observation=observation, action=Field(shape=(), dtype="int64"), **sizes)


class Naive:
    """Plays into a store, and keeps every episode whole in a list."""

    def __init__(self, folder, shape):
        self.folder = folder
        self.store = Store(folder, shape)
        self.rng = np.random.default_rng(0)
        self.steps = []
        self.episodes = [None] * shape.envs

    def observe(self):
        fields = self.store.layout.observation.items()
        most = self.rng.choice([2, 256])  # Chunks differ in size.
        return {name: self.rng.integers(most, size=field.shape).astype(field.dtype) for name, field in fields}

    def play(self, ending=None):
        """Takes one step in every env, of which one may end its episode."""
        ended = self.rng.integers(len(self.episodes))
        for env, episode in enumerate(self.episodes):
            if episode is None or self.store.wants_beginnings:
                episode = {"seen": [self.observe()], "rewards": []}
                self.episodes[env] = episode
                self.store.begin(env, episode["seen"][0])
            self.steps.append((episode, len(episode["rewards"])))
            episode["seen"].append(self.observe())
            episode["rewards"].append(float(self.rng.integers(10)))
            episode["terminated"] = ending == "terminated" and env == ended
        self.store.add(
            np.arange(len(self.steps) - len(self.episodes), len(self.steps)),
            [each["rewards"][-1] for each in self.episodes],
            [each["terminated"] for each in self.episodes],
            {name: [each["seen"][-1][name] for each in self.episodes] for name in episode["seen"][0]},
        )
        if ending:
            self.episodes[ended] = None

    def fill(self, rows, episode_steps=5):
        for row in range(1, rows + 1):
            self.play(None if row % episode_steps else "terminated")
        return trees.copy(self.store.save())

    def restart(self, state):
        self.store.close()
        self.store, found = opening.reopen(self.folder, state, lambda: None)
        self.store.cut()
        return found

    def check(self, n_step):
        depth = self.store.layout.frame_stack
        numbers = np.arange(*self.store.window)[::-1]
        assert numbers.tolist()[::-1] == list(range(len(self.steps)))[-self.store.layout.capacity :]
        batch = self.store.read(numbers, n_step, GAMMA)
        lost = self.store.lost
        assert np.array_equal(batch.numbers != numbers, lost.has(numbers))
        for row, number in enumerate(batch.numbers):
            episode, at = self.steps[number]
            ahead = lost.has(number + np.arange(n_step) * len(self.episodes))
            rewards = episode["rewards"][at : at + (ahead.argmax() if ahead.any() else n_step)]
            end = at + len(rewards)
            assert batch.actions[row] == number
            assert batch.n_steps[row] == len(rewards)
            assert batch.rewards[row] == pytest.approx(sum(r * GAMMA**k for k, r in enumerate(rewards)))
            assert batch.terminated[row] == (episode["terminated"] and end == len(episode["rewards"]))
            assert batch.begins_episode[row] == (at == 0)
            for stacks, newest in ((batch.observations, at), (batch.next_observations, end)):
                for name in episode["seen"][0]:
                    frames = [episode["seen"][max(0, newest - back)][name] for back in reversed(range(depth))]
                    assert np.array_equal(stacks[name][row], frames)
        pairs = {
            (id(self.steps[number][0]), own)
            for number, own in zip(batch.numbers, batch.episodes, strict=True)
        }
        assert len(dict(pairs)) == len(pairs)  # Each episode has one number,
        assert len(set(batch.episodes)) == len(pairs)  # and no two share one.


def zero_a_block(path):
    size = path.stat().st_size
    start = size // 2
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(min(4096, size - start)))


SPOILERS = {
    "flip": flip,
    "zero": zero_a_block,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "delete": Path.unlink,
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def findings(folder, state):
    store = Store.load(folder, state)
    return store.check(store.segments(), repair=False)


@settings(max_examples=30)
@given(
    parts=st.sampled_from([("picture",), ("speed",), tuple(FIELDS)]),
    capacity=st.integers(1, 100),
    frame_stack=st.integers(1, 4),
    envs=st.sampled_from([1, 2, 3, 7]),
    n_step=st.integers(1, 4),
    moves=st.lists(
        st.sampled_from([None] * 20 + ["terminated", "truncated"] * 4 + list(SPOILERS)),
        min_size=20,
        max_size=90,
    ),
)
def test_the_store_gives_what_a_naive_one_would_through_crashes_and_damage(
    parts, capacity, frame_stack, envs, n_step, moves
):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        naive = Naive(folder, layout(parts, capacity=capacity, frame_stack=frame_stack, envs=envs))
        naive.play()
        for move in moves:
            if move not in SPOILERS:
                naive.play(move)
                continue
            state = trees.copy(naive.store.save())
            naive.store.release(state["spans"])
            for _ in range(11):  # What a dying writer leaves after its last checkpoint.
                naive.store.begin(0, naive.observe())
                naive.store.add(-1, -1.0, True, naive.observe())
            naive.store.save()
            SPOILERS[move](naive.rng.choice(sorted(path for path in folder.iterdir() if path.stat().st_size)))
            assert not naive.restart(state).lost
            naive.check(n_step)
        naive.check(n_step)
        assert not findings(folder, naive.store.save()).texts


@pytest.fixture
def naive(tmp_path):
    return Naive(tmp_path, layout(capacity=200, frame_stack=3, envs=2))


@pytest.mark.parametrize("spoil", SPOILERS)
def test_any_one_file_is_named_and_repaired_to_the_byte(tmp_path, naive, spoil):
    state = naive.fill(70, 2)
    whole = contents(tmp_path)
    assert len({name.rsplit("-", 2)[0] for name in whole}) == 7
    for name in sorted(whole)[list(SPOILERS).index(spoil) :: 2]:
        SPOILERS[spoil](tmp_path / name)
        spoiled = contents(tmp_path)
        if spoiled == whole:
            continue
        found = findings(tmp_path, state)
        assert len(found.texts) == 1
        assert name in found.texts[0]
        assert found.lost == 0
        assert contents(tmp_path) == spoiled
        assert naive.restart(state) == found
        assert contents(tmp_path) == whole


@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("log", ["steps", "vectors", "frames", "chunks", "first-vectors", "first-frames"])
def test_damage_under_a_running_store_is_repaired_when_it_is_met(tmp_path, naive, log, spoil):
    naive.fill(60, 2)
    told = []
    naive.store.on_repaired = told.append
    path = min(tmp_path.glob(f"{log}-*-0.bin"))
    SPOILERS[spoil](path)
    naive.fill(5)
    naive.check(2)
    (found,) = told
    (text,) = found.texts
    assert path.name in text
    assert found.lost == 0


@pytest.mark.parametrize("at_start", [True, False])
@pytest.mark.parametrize("newest", [True, False])
@pytest.mark.parametrize("log", ["steps", "vectors", "frames", "chunks", "first-vectors", "first-frames"])
def test_what_parity_cannot_repair_is_left_out_and_the_rest_is_right(tmp_path, naive, log, newest, at_start):
    state = naive.fill(90, 1)
    first_lanes = sorted(tmp_path.glob(f"{log}-*-0.bin"))
    segment = first_lanes[-1 if newest else 0].name.removesuffix("0.bin")
    for path in tmp_path.glob(f"{segment}[01p].bin"):
        path.unlink()
    if at_start:
        naive.restart(state)
    naive.check(3)
    assert 0 < naive.store.lost.count(naive.store.window) <= 180
    assert not naive.restart(naive.fill(3)).lost
    naive.check(3)
    naive.fill(100)
    assert not naive.store.lost.spans


def test_a_folder_with_no_file_is_waited_for_until_it_is_given_up(tmp_path, naive):
    state = naive.fill(50)
    for path in tmp_path.iterdir():
        path.unlink()
    with pytest.raises(ReplayOutOfReach):
        naive.restart(state)
    opening.give_up(tmp_path)
    assert naive.restart(state).lost == 100
    naive.play()
    naive.check(1)


def test_noise_stays_within_the_planned_disk(tmp_path):
    shape = layout(capacity=1000, frame_stack=4)
    naive = Naive(tmp_path, shape)
    naive.observe = lambda: {"picture": naive.rng.integers(256, size=(16, 16)), "speed": np.zeros(3)}
    states = []
    most = 0
    for _ in range(40):
        states = [*states[-1:], naive.fill(50, 10)]
        most = max(most, sum(path.stat().st_size for path in tmp_path.iterdir()))
        naive.store.release(states[0]["spans"])
    assert 0.8 < most / shape.disk_bytes(2000, 2 * 50, episode_steps=10) <= 1


@pytest.mark.parametrize(
    "field", [Field(shape=(64, 64, 3), dtype="uint8"), Field(shape=(376,), dtype="float64")]
)
def test_parity_takes_under_fifteen_percent(tmp_path, field):
    shape = Layout(observation={"o": field}, action=Field(shape=(), dtype="int64"), capacity=2000, envs=4)
    Naive(tmp_path, shape).fill(600, 20)
    parity = sum(path.stat().st_size for path in tmp_path.glob("*-p.bin"))
    data = sum(path.stat().st_size for path in tmp_path.glob("*-[0-7].bin"))
    assert 0.12 < parity / data < 0.15


def test_a_frame_is_stored_once_and_compressed(tmp_path):
    store = Store(tmp_path, layout(["picture"], capacity=1000, frame_stack=4, chunk_bytes=2**16))
    store.begin(0, {"picture": np.zeros((16, 16), np.uint8)})
    for step in range(1000):
        store.add(0, 0.0, False, {"picture": np.full((16, 16), step % 256, np.uint8)})
    store.save()
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("frames*")) < 1000 * 256 / 10


def test_a_row_too_wide_to_index_is_read_too(tmp_path):
    naive = Naive(tmp_path, layout({"wide": Field(shape=(40_000,), dtype="float32")}, capacity=20))
    naive.fill(30)
    naive.play()
    naive.check(2)


def test_128_picture_envs_fill_and_sample_a_buffer_with_256_open_files(tmp_path):
    parts = FIELDS | {"picture": Field(shape=(48, 48, 3), dtype="uint8")}
    naive = Naive(tmp_path, layout(parts, capacity=128 * 40, envs=128, frame_stack=2, chunk_bytes=2**14))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    held = len(list(Path("/proc/self/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (held + 128, hard))
    try:
        naive.fill(50)
        naive.check(1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert len(list(tmp_path.iterdir())) > 256


@pytest.mark.parametrize("dtype", ["int32", "uint32", "uint64"])
def test_numbers_of_any_integer_dtype_read_the_same(tmp_path, dtype):
    naive = Naive(tmp_path, layout(["speed"]))
    naive.fill(20)
    naive.play()  # So that some rows are on disk, and one is not.
    numbers = np.arange(*naive.store.window)
    found, expected = (naive.store.read(each, 1, GAMMA) for each in (numbers.astype(dtype), numbers))
    assert np.array_equal(found.observations["speed"], expected.observations["speed"])
    assert np.array_equal(found.next_observations["speed"], expected.next_observations["speed"])
