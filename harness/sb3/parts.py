"""The objects that make up a model's training, and which of their attributes are state."""

import inspect
import io
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import gymnasium
import torch
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from harness import job
from harness.job import foreign
from harness.util.trees import State

# Links to other parts, what the script makes anew, and where output goes.
NOT_STATE = (
    *(BaseAlgorithm, BaseBuffer, BaseCallback, VecEnv, gymnasium.Env, job.Job),
    *(gymnasium.Space, gymnasium.envs.registration.EnvSpec, torch.device),
    *(Logger, KVWriter, ResultsWriter, io.IOBase, logging.Logger),
)
WRITERS = ("torch.utils.tensorboard", "tensorboardX", "tqdm", "wandb")
SCHEDULES = (utils.FloatSchedule, utils.ConstantSchedule, utils.LinearSchedule)
# What Stable-Baselines3's own classes have that is a setting, a clock's reading, or lasts for one call.
NOT_SAVED = {
    BaseAlgorithm: (
        *("start_time", "_total_timesteps", "_num_timesteps_at_start", "_custom_logger", "tensorboard_log"),
        *("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs", "train_freq", "verbose"),
    ),
    BaseCallback: ("locals", "globals", "callbacks", "log_path", "best_model_save_path", "save_path"),
    BaseBuffer: ("goal_selection_strategy", "obs_shape"),
    VecEnv: ("class_attributes", "metadata", "obs_spaces", "envs", "buf_infos", "reset_infos", "t_start"),
    gymnasium.Env: ("metadata", "_metadata", "_saved_kwargs", "t_start", "episode_times"),
}
LAST_OBSERVATIONS = ("_last_obs", "_last_original_obs", "_last_episode_starts", "_last_lstm_states")


class Part:
    """One object, of which all attributes are saved but those that are `left_out` or are no state."""

    def __init__(self, owner: Any, left_out: Sequence[str] = ()) -> None:
        self.owner = owner
        self._name = type(owner).__name__
        self._left_out = {*left_out}
        for kind, names in NOT_SAVED.items():
            if isinstance(owner, kind):
                self._left_out.update(names)
        self._first_functions = self._functions()

    def capture(self) -> tuple[State, list[str]]:
        """Returns the state, and the path of each attribute that a restart loses."""
        state, lost = foreign.capture(self._name, self._attributes())
        for name, function in self._functions().items():
            if function != self._first_functions.get(name):
                lost.append(f"the function that training put in {self._name}.{name}")
        return state, lost

    def restore(self, state: State) -> list[str]:
        """Returns the path of each attribute that could not be restored."""
        return foreign.restore(self._name, self._attributes(), state, partial(setattr, self.owner))

    def _functions(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.owner).items() if _is_function(value)}

    def _attributes(self) -> dict[str, Any]:
        attributes = vars(self.owner).items()
        return {name: value for name, value in attributes if name not in self._left_out and _is_state(value)}


def wrappers_of(env: Any) -> Iterator[Any]:
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def callbacks_in(given: Sequence[Any]) -> list[BaseCallback]:
    """Returns these callbacks and all that they hold, each once."""
    found: dict[int, BaseCallback] = {}

    def visit(value: Any) -> None:
        if isinstance(value, BaseCallback) and id(value) not in found:
            found[id(value)] = value
            for name, inner in vars(value).items():
                if name != "parent":
                    visit(inner)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], BaseCallback):
            for inner in value:
                visit(inner)

    visit(given)
    return list(found.values())


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, (partial, *SCHEDULES))


def _is_state(value: Any) -> bool:
    if isinstance(value, list | tuple) and value and isinstance(value[0], BaseCallback):
        return False
    if isinstance(value, NOT_STATE):
        return False
    return not (_is_function(value) or inspect.ismodule(value) or type(value).__module__.startswith(WRITERS))
