"""The Gymnasium env of an FMU."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import gymnasium
import numpy as np

from harness.envs.simulators import arguments
from harness.envs.simulators.fmu import tanks
from harness.envs.simulators.fmu.clock import clock_for, number
from harness.envs.simulators.fmu.controls import Controls
from harness.envs.simulators.fmu.instance import Batch, Instance
from harness.envs.simulators.fmu.model import Model
from harness.envs.simulators.fmu.starts import Starts, sizes_in
from harness.envs.simulators.fmu.variables import Variable, Variables, by_name
from harness.errors import CannotMakeEnv


class Values(dict[str, Any]):
    """What a reward function is given: outputs, inputs and `time`. Other variables are read on demand."""

    read: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.read(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except CannotMakeEnv:
            return default


class Fmu(gymnasium.Env[np.ndarray, Any]):
    """Sets an FMU's inputs, simulates one step, and observes its outputs. docs/fmu.md has the arguments."""

    FUNCTION_ARGUMENTS = ("reward", "end")

    def __init__(
        self,
        fmu: str | None = None,
        inputs: Any = None,
        outputs: Any = None,
        reward: Any = None,
        end: Any = None,
        step_seconds: float | None = None,
        episode_seconds: float | None = None,
        start_seconds: float | None = None,
        parameters: Any = None,
        random_parameters: Any = None,
        continuous: bool = False,
        tolerance: float | None = None,
        reuse_instance: bool | None = None,
    ) -> None:
        parameters = {} if parameters is None else parameters
        if fmu is None:
            model = Model.shared(tanks.NAME, tanks.NAME, tanks.build)
            inputs = tanks.INPUTS if inputs is None else inputs
            reward = tanks.reward if reward is None else reward
            if random_parameters is None:
                random_parameters = tanks.random_parameters(without=by_name("parameters", parameters))
        else:
            model = Model.of_file(arguments.file("fmu", fmu))
        description = model.description
        self._variables = Variables(description, sizes_in(description, parameters))
        self._starts = Starts(
            self._variables, parameters, {} if random_parameters is None else random_parameters
        )
        self._controls = Controls(self._variables, inputs, continuous=_flag("continuous", continuous))
        self._outputs = _outputs(self._variables, outputs)
        if reward is None:
            raise CannotMakeEnv(
                "Set env.kwargs.reward to module:function in env.code, or to a variable of the FMU."
            )
        self._reward = self._function("reward", reward)
        self._end = None if end is None else self._function("end", end)
        self._clock = clock_for(
            description, start_seconds, step_seconds, episode_seconds, has_end=end is not None
        )
        self._max_episode_steps = self._clock.episode_steps  # The plan reads it, as that of a TimeLimit.
        self._tolerance = number("tolerance", tolerance, None)
        if self._tolerance is not None and not 0 < self._tolerance < 1:
            raise CannotMakeEnv(f"env.kwargs.tolerance must lie between 0 and 1, and is {tolerance}.")
        if reuse_instance is None:
            reuse_instance = model.wears_out
        self._reuses_instance = _flag("reuse_instance", reuse_instance)

        self.action_space = self._controls.space
        size = sum(each.size for each in self._outputs)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self._has_arrays = any(each.shape for each in self._outputs)
        self._input_batches = Batch.each_type(self._controls.variables)
        self._output_batches = Batch.each_type(self._outputs)
        self._other_batches: dict[str, list[Batch]] = {}
        self._steps = 0
        self._instance: Instance | None = None
        self._model: Model | None = _taken(model)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if options:
            raise CannotMakeEnv("An FMU takes no env.reset_options. Use env.kwargs.parameters.")
        super().reset(seed=seed)
        assert self._model, "The env is closed."
        if self._instance and self._reuses_instance and not self._instance.has_failed:
            self._instance.reset()
        else:
            self._free()
            self._instance = Instance(self._model)
        self._drawn = self._starts.draw(self.np_random)
        self._instance.start(self._drawn, self._clock.start_s, self._clock.stop_s, self._tolerance)
        self._steps = 0
        return self._observation(self._instance.read(self._output_batches)), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        assert self._instance, "The env must be reset first."
        clock = self._clock
        inputs = self._controls.named(action)
        terminated = self._instance.step(self._input_batches, inputs, clock.at(self._steps), clock.step_s)
        self._steps += 1
        outputs = self._instance.read(self._output_batches)
        observation = self._observation(outputs)

        values = Values(time=clock.at(self._steps))
        values.update(inputs)
        values.update(outputs)
        values.read = self._read
        reward = self._reward(values)
        if self._end and self._end(values):
            terminated = True
        truncated = self._steps == clock.episode_steps and not terminated
        return observation, reward, terminated, truncated, inputs | outputs

    def close(self) -> None:
        self._free()
        if self._model:
            self._model.is_taken = False
        self._model = None

    def save_episode(self) -> dict[str, Any] | None:
        """Returns the state of the episode under way, or None for an FMU that cannot serialize its own."""
        assert self._model and self._instance
        if not self._model.can_save:
            return None
        return {"setup": self._setup(), "steps": self._steps, "fmu": self._instance.save()}

    def load_episode(self, state: dict[str, Any]) -> None:
        assert self._instance
        if state["setup"] != self._setup():  # The state would bring back the old parameters, as in a fork.
            raise ValueError("the FMU, its parameters or its step have changed since")
        self._instance.load(state["fmu"])
        self._steps = state["steps"]

    def get_state(self) -> None:
        """Says that nothing outlives an episode."""

    def set_state(self, state: None) -> None:
        """Does nothing, as `get_state` gives nothing."""

    def _setup(self) -> list[Any]:
        """Returns what the episode under way was begun with."""
        assert self._model
        values = {each.name: np.ravel(value).tolist() for each, value in self._drawn.items()}
        return [
            self._model.description.guid,
            self._clock.start_s,
            self._clock.step_s,
            self._tolerance,
            values,
        ]

    def _free(self) -> None:
        instance = self._instance
        self._instance = None
        if instance:
            instance.close()

    def _observation(self, outputs: dict[str, Any]) -> np.ndarray:
        values = [outputs[each.name] for each in self._outputs]
        if self._has_arrays:
            return np.concatenate(values, axis=None, dtype=np.float32)
        return np.array(values, np.float32)

    def _read(self, name: str) -> Any:
        assert self._instance
        if name not in self._other_batches:
            self._other_batches[name] = Batch.each_type([self._variables.number("reward or end", name)])
        (value,) = self._instance.read(self._other_batches[name]).values()
        return value

    def _function(self, key: str, given: Any) -> Callable[[Values], Any]:
        """Returns the function that an argument names, or one that reads the FMU's variable of that name."""
        if isinstance(given, str) and (given in self._variables or ":" not in given):
            what = "module:function and no scalar of the FMU"
            variable = self._variables.find(key, given, what, lambda each: each.is_number and not each.shape)
            return itemgetter(variable.name)
        return arguments.function(key, given)


def _outputs(variables: Variables, given: Any) -> list[Variable]:
    if given is None:
        given = variables.with_causality("output")
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, list | tuple) or not given:
        raise CannotMakeEnv(
            f"env.kwargs.outputs must list variables for the agent to see, and is {given!r:.200}."
        )
    return [variables.number("outputs", name) for name in given]


def _flag(key: str, given: Any) -> bool:
    if not isinstance(given, bool):
        raise CannotMakeEnv(f"env.kwargs.{key} must be true or false, and is {given!r:.200}.")
    return given


def _taken(model: Model) -> Model:
    """Returns the model for one more env, unless it allows a process only one and has that."""
    if model.is_taken:
        raise CannotMakeEnv(
            f"The FMU {model.name} can be instantiated only once in a process. Leave env.isolate at auto, or "
            "set it to true."
        )
    model.is_taken = bool(model.description.coSimulation.canBeInstantiatedOnlyOncePerProcess)
    return model
