"""A change that moves any weight must raise ARITHMETIC, so that a run resumed across it says so."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bootstrap import ROOT
from harness.worker import portable
from harness.worker.provenance import ARITHMETIC
from tests.support import ENVS

# Add an entry for each new value of ARITHMETIC, and never change one.
THROUGH_RLLIB = {
    "2": {
        "dqn through rllib": "1b9b46d4ecc67433",
        "dqn on pictures": "259efe8b8e29be1f",
        "global streams through rllib": "01dd722dd49d9a6b",
        "ppo": "b6c9ff2d79d86d8c",
        "ppo, continuous": "db7f1ef9d444eade",
    }
}
COMPILED = {
    "2": {
        "dqn": "e8dfe311c79f520b",
        "dqn on pictures": "28bee22e0ba59ee7",
        "global streams": "39ea424b9d167e7c",
        "ppo": "d99604a16e5d35c8",
        "ppo, continuous": "c68a3fabdb509097",
        "sac": "799d142a6add851f",
        "td3": "296087b4ca0833b3",
    }
}
RELEASED = "2"
MOVED = "Weights have moved: raise ARITHMETIC, and record them under the new value."

pytestmark = pytest.mark.skipif(not portable.is_possible(), reason="They were recorded on x86-64 with AVX2.")


def weights(source, cases, *overrides):
    environment = os.environ | portable.VARIABLES | {"PYTHONPATH": os.pathsep.join([str(source), str(ENVS)])}
    command = [sys.executable, Path(__file__).with_name("weights.py"), json.dumps(list(cases)), *overrides]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_run_from_before_the_kernels_reaches_the_weights_of_the_release(release_1):
    expected = THROUGH_RLLIB[ARITHMETIC]
    found = weights(ROOT, expected, "agent.compiled=null")
    if found != expected and ARITHMETIC == RELEASED:  # Torch may round in a way of its own on this machine.
        expected = weights(release_1 / "source", expected)
    assert found == expected, MOVED


def test_compiled_runs_reach_the_recorded_weights_on_any_such_cpu():
    assert weights(ROOT, COMPILED[ARITHMETIC]) == COMPILED[ARITHMETIC], MOVED
