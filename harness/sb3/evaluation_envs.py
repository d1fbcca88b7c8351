"""An env that a callback holds, such as EvalCallback's, in a checkpoint.

An env in plain Python is saved whole. A simulator cannot be, so it gets a new seed for each evaluation, which
makes its episodes independent of those before.
"""

import inspect
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from harness.envs.wrapping.layers import layers_of
from harness.errors import Refused
from harness.job.status import Status
from harness.sb3.parts import Part, wrappers_of
from harness.sb3.vec_env import RunEnvs
from harness.util import seeds
from harness.util.trees import State
from harness.worker.protocol.heartbeat import Heartbeat, Phase

ON_THE_RUNS_ENVS = (
    "{} evaluates on sb3.envs(), which are the training envs, and would break into their episodes. Give it "
    "an env of its own, as from make_vec_env(run.config.env.id)."
)
OUT_OF_REACH = (
    "A restart loses the state of {}, a {}. Make it a DummyVecEnv, as make_vec_env does by default."
)
SIMULATOR = "A restart loses {}, in the env of {}. Give that env get_state() and set_state()."


class EvaluationEnv:
    """`path` names the callback's attribute, and `seed` differs from that of the script's other such envs."""

    def __init__(self, env: Any, path: str, seed: int, status: Status, heartbeat: Heartbeat) -> None:
        self._path = path
        self._first_seed = seed
        self._status = status
        self._heartbeat = heartbeat
        self._vector = env.unwrapped if isinstance(env, VecEnv) else None
        self._copies = getattr(self._vector, "envs", []) if self._vector else [env]
        if isinstance(self._vector, RunEnvs):
            raise Refused(ON_THE_RUNS_ENVS.format(path))
        self._beat_at_each_step()
        self._seed_if_unseeded()
        self.parts = [Part(wrapper) for wrapper in wrappers_of(env)]
        if self._vector is None or isinstance(self._vector, DummyVecEnv):
            self._simulators = self._find_layers()
        else:
            self._simulators = []
            status.inexact(OUT_OF_REACH.format(path, type(self._vector).__name__))

    def before_turn(self) -> None:
        """Gives a simulator the seed of its next reset, if it has used the last."""
        if self._simulators and self._vector and self._vector._seeds[0] is None:
            self._vector.seed(self._seed(self._status.step))

    def simulator_states(self) -> list[State | None]:
        return [each.get_state() if _has_state(each) else None for each in self._simulators]

    def set_simulator_states(self, states: list[State | None]) -> None:
        for simulator, state in zip(self._simulators, states, strict=False):
            if state is not None:
                simulator.set_state(state)

    def _find_layers(self) -> list[Any]:
        """Adds the layers that can be saved whole to the parts, and returns the others."""
        if self._vector:
            self.parts.append(Part(self._vector))
        simulators = []
        for layer in (layer for copy in self._copies for layer in layers_of(copy)):
            _, lost = Part(layer).capture()
            if not lost:
                self.parts.append(Part(layer))
                continue
            simulators.append(layer)
            # Only a VecEnv can be given a seed, and a user's own class may count its episodes.
            if not (_has_state(layer) or (self._vector and _is_installed(type(layer)))):
                self._status.inexact(SIMULATOR.format(lost[0], self._path))
        return simulators

    def _seed_if_unseeded(self) -> None:
        """Seeds each env that would draw on the system's entropy, with which no two runs would be alike."""
        envs = [copy.unwrapped for copy in self._copies]
        unseeded = [env for env in envs if env._np_random is None or (env._np_random_seed or 0) >= 2**64]
        for offset, env in enumerate(unseeded):
            env.np_random = np.random.default_rng(self._seed(0) + offset)
        if unseeded and self._vector and self._vector._seeds[0] is None:
            self._vector.seed(self._seed(0))

    def _seed(self, step: int) -> int:
        return seeds.derive(self._first_seed, seeds.Stream.EVALUATION, step)

    def _beat_at_each_step(self) -> None:
        """Has each step give a sign of life, since an evaluation may take longer than train.timeout_s."""
        vector: Any = self._vector

        def step_wait() -> Any:
            if self._heartbeat.read()["phase"] != Phase.CLOSING:
                self._status.beat()
            return type(vector).step_wait(vector)

        if vector:
            vector.step_wait = step_wait


def is_env(value: Any) -> bool:
    return isinstance(value, VecEnv | gymnasium.Env)


def _has_state(layer: Any) -> bool:
    return hasattr(layer, "get_state") and hasattr(layer, "set_state")


def _is_installed(kind: type) -> bool:
    return any(part.endswith("-packages") for part in Path(inspect.getfile(kind)).parts)
