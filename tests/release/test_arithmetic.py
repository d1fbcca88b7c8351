"""A change that moves any weight must raise ARITHMETIC, so that a run resumed across it says so."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from bootstrap import ROOT
from harness.worker.provenance import ARITHMETIC
from tests.support import ENVS

# With these, x86-64 CPUs that have AVX2 round alike.
PORTABLE = {
    "MKL_CBWR": "COMPATIBLE",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
RELEASED = "2"
# Add an entry for each new value of ARITHMETIC, and never change one.
RECORDED = {
    "2": {
        "dqn": "89ed8fa88f8e96cc",
        "dqn through rllib": "1b9b46d4ecc67433",
        "dqn on pictures": "259efe8b8e29be1f",
        "global streams": "6d84cab3a70a78e1",
        "ppo": "b6c9ff2d79d86d8c",
        "ppo, continuous": "db7f1ef9d444eade",
        "sac": "286ab1645b3b3a14",
        "td3": "dc71765af074a831",
    }
}


def weights(source):
    environment = os.environ | PORTABLE | {"PYTHONPATH": os.pathsep.join([str(source), str(ENVS)])}
    script = Path(__file__).with_name("weights.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_weights_are_those_recorded_for_this_arithmetic(release):
    expected, found = RECORDED[ARITHMETIC], weights(ROOT)
    if found != expected and ARITHMETIC == RELEASED:  # This machine may round in a way of its own.
        expected = weights(release / "source")
    elif platform.machine() != "x86_64":
        pytest.skip("The weights were recorded on x86-64.")
    assert found == expected, "Weights have moved: raise ARITHMETIC, and record them under the new value."
