"""Runs on commit 4096509's source, whose names it uses. It fills stores, and notes what each gives."""

import sys
from pathlib import Path

import numpy as np

from harness.envs import wire
from harness.replay.layout import Field, Layout
from harness.replay.store import Store
from harness.util import trees

FIELDS = {"picture": Field(shape=(16, 16), dtype="uint8"), "speed": Field(shape=(3,), dtype="float64")}

for case in range(30):
    folder = Path(sys.argv[1], str(case))
    folder.mkdir()
    rng = np.random.default_rng(case)
    parts = {name: FIELDS[name] for name in [["picture"], ["speed"], list(FIELDS)][case % 3]}
    sizes = {"capacity": int(rng.choice([2, 31, 100])), "frame_stack": int(rng.integers(1, 5))}
    envs = int(rng.integers(1, 5))
    sizes |= {"lanes": envs, "chunk_bytes": 800, "min_segment_bytes": 1}
    store = Store(folder, Layout(observation=parts, action=Field(shape=(), dtype="int64"), **sizes))

    def observe(rng=rng, parts=parts):
        return {name: rng.integers(256, size=part.shape).astype(part.dtype) for name, part in parts.items()}

    for env in range(envs):
        store.begin(env, observe())
    for number in range(envs * int(rng.integers(1, 80))):
        reward = rng.random()
        ending = rng.random()
        store.add(np.int64(number), reward, ending < 0.1, observe())
        if ending < 0.2:
            store.begin(number % envs, observe())
    state = trees.copy(store.save())
    store.release(state["spans"])
    batches = [vars(store.read(np.arange(*store.window), 3, 0.9))]
    next_step = observe()
    for _ in range(envs):
        store.add(np.int64(0), 1.0, False, next_step)
    batches.append(vars(store.read(np.arange(*store.window), 3, 0.9)))
    folder.with_suffix(".state").write_bytes(wire.encode([state, next_step, batches]))
