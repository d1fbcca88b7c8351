"""The task of `env=fmu` without a file: two pumps hold two water levels at targets that keep changing.

An observation is level1, level2, upper1, upper2, target1 and target2, in metres. An action is the two pumps'
speeds, from 0 to 1.
"""

import shutil
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.envs.simulators import arguments

NAME = "Tanks.fmu"
MODEL = Path(__file__).with_name("tanks_model.py")
INPUTS = {"pump1": [0, 1], "pump2": [0, 1]}
RANDOM_PARAMETERS = {"start_level1": [0.1, 0.8], "start_level2": [0.1, 0.8], "target_seed": [0, 2**31 - 1]}
# The pumps' speeds that hold two levels are this matrix times the levels' square roots.
STEADY_PUMPS = np.linalg.inv(1.2 * np.array([[0.65, 0.35], [0.35, 0.65]])).round(6)
GAIN = 8.0  # of a pump's speed, for each metre that its tank is too low


def reward(values: Mapping[str, Any]) -> float:
    """Returns minus the metres by which the two levels miss their targets."""
    return -abs(values["level1"] - values["target1"]) - abs(values["level2"] - values["target2"])


def controller(observation: np.ndarray) -> np.ndarray:
    """Returns the pumps' speeds of a proportional controller, on top of those that hold the targets."""
    levels = observation[:2]
    targets = observation[4:]
    steady = (STEADY_PUMPS * np.sqrt(targets)).sum(axis=1)
    return np.clip(steady + GAIN * (targets - levels), 0, 1).astype(np.float32)


def random_parameters(without: Collection[str]) -> dict[str, Any]:
    """Returns the ranges that each episode draws from, but for the names that the user has fixed."""
    fixed = {name.casefold() for name in without}
    return {name: limits for name, limits in RANDOM_PARAMETERS.items() if name not in fixed}


def build(folder: Path) -> Path:
    """Packs the model into an FMU in this folder, and returns its path."""
    pythonfmu = arguments.package("pythonfmu", "fmu")
    source = shutil.copy(MODEL, folder / "harness_tanks.py")  # pythonfmu imports it by this name.
    path = list(sys.path)
    try:
        return pythonfmu.FmuBuilder.build_FMU(
            source, folder / NAME, canGetAndSetFMUstate=True, canSerializeFMUstate=True
        )
    finally:
        sys.path[:] = path
        Path(source).unlink()
