"""Replay that the release stored is read as it was."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from harness.envs.transport import wire
from harness.replay import opening


def test_a_format_1_store_of_any_shape_gives_the_same_transitions_and_goes_on(release_1, tmp_path):
    root = tmp_path / "stores"
    root.mkdir()
    program = Path(__file__).with_name("old_stores.py")
    subprocess.run([sys.executable, program, root], env={"PYTHONPATH": str(release_1 / "source")}, check=True)
    paths = list(root.glob("*.state"))
    assert len(paths) == 30
    for path in paths:
        state, next_step, batches = wire.decode_bytes(path.read_bytes())
        state["envs"] = state.pop("lanes")
        state["layout"]["envs"] = state["layout"].pop("lanes")
        folder = path.with_suffix("")
        store, found = opening.reopen(folder, state, lambda: None)
        assert not found.texts
        for expected in batches:
            opening.release(folder, store, store.save()["spans"])
            batch = vars(store.read(np.arange(*store.window), 3, 0.9))
            expected["rewards"] = expected.pop("returns")
            np.testing.assert_equal({name: batch[name] for name in expected}, expected)
            store.add(0, 1.0, False, next_step)
        assert not list(folder.glob("steps-??????.bin"))
