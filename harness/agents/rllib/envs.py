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
from harness.envs.layers import method_of, time_limit_of
from harness.envs.making import Place, decoded, make, wrapped
from harness.envs.scoring import meter_for
from harness.envs.spaces import nested
from harness.envs.spec import MASK, Spec
from harness.envs.vector.making import make_vector
from harness.errors import CannotMakeEnv, EnvFault
from harness.rl.features import Features

SIDES_OF_RLLIB = ((96, 96), (84, 84), (64, 64), (42, 42), (10, 10))  # of the pictures that it has layers for


@dataclass(frozen=True)
class Maker:
    """RLlib calls it for each env, in whichever process that is to live."""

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
        try:
            yield
        except Exception as error:
            if isinstance(fault := explained(error), EnvFault):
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
        config, self._is_clipped = maker.config, maker.config.clip_reward
        self._frames: deque[Any] = deque(maxlen=config.frame_stack)
        self._features: Features | None = None
        self._reader: ObservationReader | None = None
        self._writer: ActionWriter | None = None
        self.action_space = actions
        self.ignores_mask = (
            not maker.has_own_networks
            and isinstance(observations, spaces.Dict)
            and MASK in observations.spaces
        )
        if not maker.has_own_networks and (
            np.any(getattr(actions, "start", 0)) or isinstance(actions, spaces.MultiBinary)
        ):
            choices = (writer := ActionWriter(actions)).spec.choices
            self._writer = writer
            self.action_space = (
                spaces.MultiDiscrete(list(choices)) if writer.spec.shape else spaces.Discrete(choices[0])
            )
        try:
            self._reader = ObservationReader(observations, config)
        except EnvFault:
            if (
                not maker.has_own_networks
                or config.leave_out
                or config.clip_observations
                or config.one_hot is not None
            ):
                raise
        self.observation_space = space = self._reader.space if self._reader else observations
        self._is_image = (
            isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)
        )
        if self._reader and not (maker.has_own_networks or self._suits_rllib(maker)):
            self._features = Features(
                Spec(observation=self._reader.parts, actions=ActionWriter(spaces.Discrete(1)).spec),
                config.frame_stack,
                False,
            )
            self._features.is_measuring = False
            shapes = list(self._features.shapes.values())
            self.observation_space = spaces.Box(
                -np.inf, np.inf, shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)
            )
        elif config.one_hot is not None:
            raise CannotMakeEnv(
                "Your own networks get observations as they are, so env.one_hot would do nothing."
            )
        elif self._is_image or config.frame_stack > 1:
            if not isinstance(space, spaces.Box):
                raise CannotMakeEnv("With your own networks, env.frame_stack needs Box observations.")
            low, high = (self._joined([each] * config.frame_stack) for each in (space.low, space.high))
            self.observation_space = spaces.Box(low, high)

    def forget(self) -> None:
        self._frames.clear()

    def observation(self, given: Any, method: str) -> Any:
        if not self._reader:
            return given
        try:
            parts = self._reader.read(given)
        except EnvFault as fault:
            raise bad_value(method, fault) from fault
        self._frames.extend([parts] * (1 if self._frames else self._frames.maxlen or 1))
        if self._features:
            found = self._features(
                {name: np.array([[each[name] for each in self._frames]]) for name in parts}
            )
            return (
                np.concatenate([each.numpy().ravel() for each in found.values()])
                if isinstance(found, dict)
                else found.numpy()[0]
            )
        frames = [nested(self._reader.space, iter(each.values())) for each in self._frames]
        return self._joined(frames) if self._is_image or len(frames) > 1 else frames[0]

    def action(self, chosen: Any) -> Any:
        return self._writer.write(np.asarray(chosen)) if self._writer else chosen

    def reward(self, given: Any) -> float:
        return min(max(checked_reward(given), -1), 1) if self._is_clipped else checked_reward(given)

    def _suits_rllib(self, maker: Maker) -> bool:
        if not isinstance(space := self.observation_space, spaces.Box):
            return False
        if len(space.shape) == 3 or self._is_image:
            return maker.has_own_filters or space.shape[:2] in SIDES_OF_RLLIB
        return len(space.shape) == 1 and np.dtype(space.dtype).kind == "f"

    def _joined(self, frames: list[np.ndarray]) -> np.ndarray:
        """As floats, with a frame stack along the last axis."""
        joined = np.concatenate([np.atleast_3d(each) if self._is_image else each for each in frames], axis=-1)
        return joined.astype(np.float32) / (255 if self._is_image else 1)


class One(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An env with one agent. `made` is that env, or the vector env that it stands for."""

    def __init__(self, env: Any, made: Any, maker: Maker) -> None:
        super().__init__(env)
        self._maker, self._view = maker, View(env.observation_space, env.action_space, maker)
        self.observation_space, self.action_space = self._view.observation_space, self._view.action_space
        self._options = decoded("env.reset_options", maker.config.reset_options)
        meter = meter_for(made) if maker.config.score != "wrapped" else None
        self._monitor = Monitor(made, maker.config, meter)
        self.time_limit = time_limit_of(made)
        # No module can call the env's method, so one of the user's own needs the mask in the observation.
        is_observed = isinstance(env.observation_space, spaces.Dict) and MASK in env.observation_space.spaces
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
        self.env = env = _of_pettingzoo(made) if self._zoo else made
        self._reset, self._step = env.reset, env.step
        self._views = {
            agent: View(env.get_observation_space(agent), env.get_action_space(agent), maker)
            for agent in env.possible_agents or env.agents
        }
        seen = {agent: view.observation_space for agent, view in self._views.items()}
        done = {agent: view.action_space for agent, view in self._views.items()}
        if (
            any(
                (env.get_observation_space(agent), env.get_action_space(agent)) != (seen[agent], done[agent])
                for agent in seen
            )
            or self._zoo
        ):
            env.observation_spaces, env.action_spaces = seen, done
            env.observation_space, env.action_space = spaces.Dict(seen), spaces.Dict(done)
            env.get_observation_space, env.get_action_space = seen.get, done.get
        env.ignores_mask = any(view.ignores_mask for view in self._views.values())
        env.time_limit = None
        env.ask_monitor = self.ask_monitor
        env.reset, env.step = self.reset, self.step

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

    def _seen(self, seen: dict[Any, Any], method: str) -> dict[Any, Any]:
        if not self._views:  # An env that names no agents beforehand keeps its spaces.
            return seen
        return {agent: self._views[agent].observation(each, method) for agent, each in seen.items()}


def _of_pettingzoo(zoo: Any) -> Any:
    """RLlib's own constructors reset the env with no options, and know only the agents that begin it."""
    is_turn_based = hasattr(zoo, "agent_iter")
    env: Any = object.__new__(PettingZooEnv if is_turn_based else ParallelPettingZooEnv)
    MultiAgentEnv.__init__(env)
    env.env = env.par_env = zoo
    env.agents, env.possible_agents = list(zoo.possible_agents), list(zoo.possible_agents)
    env._agent_ids = set(zoo.possible_agents)
    env.observation_spaces = {agent: zoo.observation_space(agent) for agent in env.agents}
    env.action_spaces = {agent: zoo.action_space(agent) for agent in env.agents}
    return env


class OneOfVector(gymnasium.Env[Any, Any]):
    """RLlib makes its own vector of envs, so each is a vector env of one."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        self.observation_space, self.action_space = (
            vector.single_observation_space,
            vector.single_action_space,
        )

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        return self._first(self._vector.reset(**arguments)[0]), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        actions = concatenate(self.action_space, [action], create_empty_array(self.action_space))
        seen, rewards, terminated, truncated, info = self._vector.step(actions)
        last = info.get("final_obs") if terminated[0] or truncated[0] else None
        observation = (
            self._first(seen) if last is None else self._first(last) if isinstance(last, dict) else last[0]
        )
        return observation, rewards[0], bool(terminated[0]), bool(truncated[0]), {}

    def close(self) -> None:
        self._vector.close()

    def _first(self, batch: Any) -> Any:
        return next(iterate(batch_space(self.observation_space, 1), batch))
