"""Envs for `agent=rllib`: held to the harness's checks, and in a form that RLlib's own networks take."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

from harness.agents.rllib.monitors import MeterOfAgents, Monitor
from harness.config.schema import EnvConfig
from harness.envs.checks.actions import ActionWriter
from harness.envs.checks.checked import bad_value, checked_reset, checked_reward, explained
from harness.envs.checks.observations import ObservationReader
from harness.envs.making import Place, decoded, make, wrapped
from harness.envs.spaces import nested
from harness.envs.spec import MASK, Spec
from harness.envs.vector.making import make_vector
from harness.envs.wrapping.layers import method_of, time_limit_of
from harness.envs.wrapping.scoring import meter_for
from harness.errors import CannotMakeEnv, EnvFault
from harness.rl.features import Features

SIDES_OF_RLLIB = ((96, 96), (84, 84), (64, 64), (42, 42), (10, 10))  # of the pictures that it has layers for


@dataclass(frozen=True)
class Maker:
    """Makes an env. RLlib calls it for each, in whichever process that is to live."""

    config: EnvConfig
    fault_path: Path  # for a fault's message, since RLlib would restart a runner for ever
    has_own_networks: bool
    has_own_filters: bool

    def __call__(self, context: Any) -> Any:
        with self.reporting():
            place = Place(*(getattr(context, name, 0) or 0 for name in Place._fields))
            if self.config.vector:
                vector = make_vector(self.config, 1)
                return One(OneOfVector(vector), vector, self)
            bare = make(self.config.model_copy(update={"wrappers": []}), place)
            if hasattr(bare, "possible_agents") or isinstance(bare, MultiAgentEnv):
                meter = MeterOfAgents(bare) if self.config.wrappers else None
                return Several(wrapped(bare, self.config.wrappers), meter, self).env
            env = wrapped(bare, self.config.wrappers)
            return One(env, env, self)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Writes down an env's fault that is raised inside it, for `raise_any_fault`."""
        try:
            yield
        except Exception as error:
            fault = explained(error)
            if isinstance(fault, EnvFault):
                self.fault_path.write_text(f"{type(fault).__name__}\n{fault}", "utf-8")
            raise

    def raise_any_fault(self) -> None:
        if self.fault_path.exists():
            kind, _, message = self.fault_path.read_text("utf-8").partition("\n")
            self.fault_path.unlink()  # An evaluation may go on with a new env.
            raise (EnvFault if kind == "EnvFault" else CannotMakeEnv)(message)


class View:
    """One agent's spaces as RLlib sees them. A user's own networks get them as they are."""

    def __init__(self, observations: spaces.Space[Any], actions: spaces.Space[Any], maker: Maker) -> None:
        self._is_clipped = maker.config.clip_reward
        self._frames: deque[Any] = deque(maxlen=maker.config.frame_stack)
        self.ignores_mask = not maker.has_own_networks and _has_mask(observations)

        self._writer: ActionWriter | None = None
        self.action_space = actions
        needs_writer = np.any(getattr(actions, "start", 0)) or isinstance(actions, spaces.MultiBinary)
        if needs_writer and not maker.has_own_networks:
            self._writer = ActionWriter(actions)
            spec = self._writer.spec
            if spec.shape:
                self.action_space = spaces.MultiDiscrete(list(spec.choices))
            else:
                self.action_space = spaces.Discrete(spec.choices[0])

        self._reader = _reader(observations, maker)
        space = self._reader.space if self._reader else observations
        is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
        self._is_image = is_bytes and len(space.shape or ()) in (2, 3)
        self._features: Features | None = None
        if self._reader and not (maker.has_own_networks or self._suits_rllib(space, maker)):
            self._features = _features(self._reader, maker.config.frame_stack)
            self.observation_space = _space_of(self._features)
        else:
            self.observation_space = self._stacked_space(space, maker.config)

    def forget(self) -> None:
        self._frames.clear()

    def observation(self, given: Any, method: str) -> Any:
        if not self._reader:
            return given
        try:
            parts = self._reader.read(given)
        except EnvFault as fault:
            raise bad_value(method, fault) from fault
        if self._frames:
            self._frames.append(parts)
        else:  # An episode's first frame stands in for those before it.
            self._frames.extend([parts] * (self._frames.maxlen or 1))
        if self._features:
            stacks = {name: np.array([[each[name] for each in self._frames]]) for name in parts}
            inputs = self._features(stacks)
            if isinstance(inputs, dict):
                return np.concatenate([each.numpy().ravel() for each in inputs.values()])
            return inputs.numpy()[0]
        frames = [nested(self._reader.space, iter(each.values())) for each in self._frames]
        return self._joined(frames) if self._is_image or len(frames) > 1 else frames[0]

    def action(self, chosen: Any) -> Any:
        return self._writer.write(np.asarray(chosen)) if self._writer else chosen

    def reward(self, given: Any) -> float:
        reward = checked_reward(given)
        return min(max(reward, -1), 1) if self._is_clipped else reward

    def _suits_rllib(self, space: spaces.Space[Any], maker: Maker) -> bool:
        """Says whether RLlib's default networks take this space as it is."""
        if not isinstance(space, spaces.Box):
            return False
        if len(space.shape) == 3 or self._is_image:
            return maker.has_own_filters or space.shape[:2] in SIDES_OF_RLLIB
        return len(space.shape) == 1 and np.dtype(space.dtype).kind == "f"

    def _stacked_space(self, space: spaces.Space[Any], config: EnvConfig) -> spaces.Space[Any]:
        """Returns the space of observations that are only stacked, and scaled if they are pictures."""
        if config.one_hot is not None:
            raise CannotMakeEnv(
                "Your own networks get observations as they are, so env.one_hot would do nothing."
            )
        if not self._is_image and config.frame_stack == 1:
            return space
        if not isinstance(space, spaces.Box):
            raise CannotMakeEnv("With your own networks, env.frame_stack needs Box observations.")
        low = self._joined([space.low] * config.frame_stack)
        high = self._joined([space.high] * config.frame_stack)
        return spaces.Box(low, high)

    def _joined(self, frames: list[np.ndarray]) -> np.ndarray:
        """Returns the frames as floats, stacked along the last axis."""
        joined = np.concatenate([np.atleast_3d(each) if self._is_image else each for each in frames], axis=-1)
        return joined.astype(np.float32) / (255 if self._is_image else 1)


def _has_mask(observations: spaces.Space[Any]) -> bool:
    return isinstance(observations, spaces.Dict) and MASK in observations.spaces


def _reader(observations: spaces.Space[Any], maker: Maker) -> ObservationReader | None:
    """Returns None for a space that we cannot read, and that a user's own networks can have as it is."""
    config = maker.config
    try:
        return ObservationReader(observations, config)
    except EnvFault:
        must_change_it = config.leave_out or config.clip_observations or config.one_hot is not None
        if must_change_it or not maker.has_own_networks:
            raise
        return None


def _features(reader: ObservationReader, frame_stack: int) -> Features:
    unused_actions = ActionWriter(spaces.Discrete(1)).spec
    features = Features(Spec(observation=reader.parts, actions=unused_actions), frame_stack, False)
    features.is_measuring = False
    return features


def _space_of(features: Features) -> spaces.Space[Any]:
    """Returns the space of the one input, or that of one vector with all of several."""
    shapes = list(features.shapes.values())
    if len(shapes) == 1:
        return spaces.Box(-np.inf, np.inf, shapes[0])
    return spaces.Box(-np.inf, np.inf, (sum(map(math.prod, shapes)),))


class One(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An env with one agent. `made` is that env, or the vector env that it stands for."""

    def __init__(self, env: Any, made: Any, maker: Maker) -> None:
        super().__init__(env)
        self._maker = maker
        self._view = View(env.observation_space, env.action_space, maker)
        self.observation_space = self._view.observation_space
        self.action_space = self._view.action_space
        self._options = decoded("env.reset_options", maker.config.reset_options)
        meter = meter_for(made) if maker.config.score != "wrapped" else None
        self._monitor = Monitor(made, maker.config, meter)
        self.time_limit = time_limit_of(made)
        # No module can call the env's method, so one of the user's own needs the mask in the observation.
        is_observed = _has_mask(env.observation_space)
        has_method = method_of(made, "action_masks") is not None
        self.ignores_mask = self._view.ignores_mask or (has_method and not is_observed)

    def ask_monitor(self, method: str, *arguments: Any) -> Any:
        return getattr(self._monitor, method)(*arguments)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        with self._maker.reporting():
            self._monitor.before_reset()
            observation, info = checked_reset(
                self.env.reset, self._options, {"seed": seed, "options": options}
            )
            self._monitor.after_reset()
            self._view.forget()
            if MASK in info and not self._maker.has_own_networks:
                self.ignores_mask = True
            return self._view.observation(observation, "reset"), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with self._maker.reporting():
            observation, reward, terminated, truncated, info = self.env.step(self._view.action(action))
            seen = self._view.observation(observation, "step")
            clipped = self._view.reward(reward)
            terminated = self._monitor.is_terminated(terminated)
            is_cut = self._monitor.after_step(checked_reward(reward), clipped, bool(terminated or truncated))
            return seen, clipped, terminated, truncated or is_cut, info


class Several:
    """Changes a multi-agent env in place, since RLlib has no wrapper for one."""

    def __init__(self, made: Any, meter: MeterOfAgents | None, maker: Maker) -> None:
        self._maker = maker
        self._zoo = None if isinstance(made, MultiAgentEnv) else made
        self._meter = meter if maker.config.score != "wrapped" else None
        self._monitor = Monitor(made, maker.config, self._meter)
        self._options = decoded("env.reset_options", maker.config.reset_options)
        env = _of_pettingzoo(made) if self._zoo else made
        self.env = env
        self._reset = env.reset
        self._step = env.step
        self._views = {
            agent: View(env.get_observation_space(agent), env.get_action_space(agent), maker)
            for agent in env.possible_agents or env.agents
        }
        self._show_spaces()
        env.ignores_mask = any(view.ignores_mask for view in self._views.values())
        env.time_limit = None
        env.ask_monitor = self.ask_monitor
        env.reset = self.reset
        env.step = self.step

    def ask_monitor(self, method: str, *arguments: Any) -> Any:
        return getattr(self._monitor, method)(*arguments)

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        with self._maker.reporting():
            self._monitor.before_reset()
            seen, infos = checked_reset(self._reset, self._options, arguments)
            self._monitor.after_reset()
            for view in self._views.values():
                view.forget()
            has_mask = any(isinstance(info, dict) and MASK in info for info in infos.values())
            if has_mask and not self._maker.has_own_networks:
                self.env.ignores_mask = True
            return self._seen(seen, "reset"), infos

    def step(self, actions: dict[Any, Any]) -> tuple[Any, ...]:
        with self._maker.reporting():
            if self._views:
                actions = {agent: self._views[agent].action(each) for agent, each in actions.items()}
            seen, rewards, terminated, truncated, infos = self._step(actions)
            if self._zoo and not self._zoo.agents:  # RLlib misses an end that is of both kinds.
                terminated["__all__"] = not truncated["__all__"]
            total = sum(map(checked_reward, rewards.values()))
            if self._views:
                rewards = {agent: self._views[agent].reward(each) for agent, each in rewards.items()}
            has_ended = bool(terminated.get("__all__") or truncated.get("__all__"))
            if self._meter and has_ended:
                self._meter.require_called()
            if self._monitor.after_step(total, sum(rewards.values()), has_ended):
                truncated["__all__"] = True
            return self._seen(seen, "step"), rewards, terminated, truncated, infos

    def _show_spaces(self) -> None:
        """Gives the env the spaces that RLlib is to see. An env of RLlib's own keeps those that fit."""
        env = self.env
        observations = {agent: view.observation_space for agent, view in self._views.items()}
        actions = {agent: view.action_space for agent, view in self._views.items()}
        are_same = all(
            env.get_observation_space(agent) == observations[agent]
            and env.get_action_space(agent) == actions[agent]
            for agent in self._views
        )
        if are_same and not self._zoo:
            return
        env.observation_spaces = observations
        env.action_spaces = actions
        env.observation_space = spaces.Dict(observations)
        env.action_space = spaces.Dict(actions)
        env.get_observation_space = observations.get
        env.get_action_space = actions.get

    def _seen(self, seen: dict[Any, Any], method: str) -> dict[Any, Any]:
        if not self._views:  # An env that names no agents beforehand keeps its spaces.
            return seen
        return {agent: self._views[agent].observation(each, method) for agent, each in seen.items()}


def _of_pettingzoo(zoo: Any) -> Any:
    """Returns RLlib's wrapper of a PettingZoo env, made without its constructor.

    That would reset the env with no options, and know only the agents that begin it.
    """
    is_turn_based = hasattr(zoo, "agent_iter")
    env: Any = object.__new__(PettingZooEnv if is_turn_based else ParallelPettingZooEnv)
    MultiAgentEnv.__init__(env)
    env.env = zoo
    env.par_env = zoo
    env.agents = list(zoo.possible_agents)
    env.possible_agents = list(zoo.possible_agents)
    env._agent_ids = set(zoo.possible_agents)
    env.observation_spaces = {agent: zoo.observation_space(agent) for agent in env.agents}
    env.action_spaces = {agent: zoo.action_space(agent) for agent in env.agents}
    return env


class OneOfVector(gymnasium.Env[Any, Any]):
    """Shows a vector env of one as a plain env, since RLlib makes its own vector of envs."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        return self._first(self._vector.reset(**arguments)[0]), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        actions = concatenate(self.action_space, [action], create_empty_array(self.action_space))
        seen, rewards, terminated, truncated, info = self._vector.step(actions)
        last = info.get("final_obs") if terminated[0] or truncated[0] else None
        if last is None:
            observation = self._first(seen)
        elif isinstance(last, dict):
            observation = self._first(last)
        else:
            observation = last[0]
        return observation, rewards[0], bool(terminated[0]), bool(truncated[0]), {}

    def close(self) -> None:
        self._vector.close()

    def _first(self, batch: Any) -> Any:
        return next(iterate(batch_space(self.observation_space, 1), batch))
