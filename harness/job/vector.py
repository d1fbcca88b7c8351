"""The env pool as a Gymnasium VectorEnv, in the env's own spaces."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from harness.config.schema import Config
from harness.envs import spaces as described
from harness.envs.calls import Kind
from harness.envs.spec import MASK, mask_of
from harness.errors import Refused
from harness.job.answers import Answers
from harness.job.collector import Collector, Transition
from harness.job.replay import as_array
from harness.job.status import Status, outside_a_turn
from harness.replay.observations import Observation
from harness.replay.store import Batch


class Envs(VectorEnv[Any, Any, np.ndarray]):
    """An env whose episode ends is reset in the same step, and `info["final_obs"]` has its last observation.

    With env.frame_stack, a stack axis follows the envs' axis, oldest frame first.
    """

    def __init__(self, collector: Collector, config: Config, status: Status, *, keeps_answers: bool) -> None:
        self._collector = collector
        self._pool = collector.pool
        self._status = status
        self._seed = config.seed
        self._depth = config.env.frame_stack
        self._keeps_answers = keeps_answers
        if self._pool.description.get("idles"):
            raise Refused(
                f"run.envs() resets in the same step, and {config.env.id} spends a step on each reset. "
                "Give it AutoresetMode.SAME_STEP or DISABLED, or set env.vector=false."
            )
        self._frame_space, actions = map(described.build, self._pool.description["spaces"])
        self._first_choice = getattr(actions, "start", 0)
        self._is_offset = bool(np.any(self._first_choice))
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = config.train.total_envs
        self.single_action_space = actions
        self.action_space = batch_space(actions, self.num_envs)
        self.single_observation_space = self._frame_space
        if self._depth > 1:
            self.single_observation_space = batch_space(self._frame_space, self._depth)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.single_action_space.seed(2 * config.seed)
        self.action_space.seed(2 * config.seed + 1)
        self.answers = Answers()
        self.last_step: Transition | None = None

    def action_streams(self) -> "_SpaceStreams":
        """Returns what must be tracked, so that drawing random actions repeats."""
        return _SpaceStreams((self.single_action_space, self.action_space))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Returns where each episode stands. Inside the loop, it first begins new episodes.

        It takes no `options`, and no `seed` but the run's.
        """
        if options or seed not in (None, self._seed):
            raise Refused(
                "The run's seed decides every episode, so envs.reset() takes no options or other seed."
            )
        if self._status.is_in_turn:
            self._pool.prepare()
            self._pool.truncate()
        return self.observations(), self._mask_info()

    def observations(self) -> Any:
        """Returns where each episode stands."""
        self._pool.prepare()
        self._status.beat()
        return self._own(self._pool.observations)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Takes one step in every env. `actions` has a row for each."""
        if not self._status.is_in_turn:
            raise outside_a_turn("envs.step()")
        if self._is_offset:
            actions = as_array(actions) - self._first_choice
        actions = self._collector.checked(actions)
        columns: dict[str, Any] = {}
        replay = self._collector.replay
        if replay is not None:
            columns = replay.attached
            replay.attached = {}
        if not self._pool.is_ready:
            self._pool.prepare()
        step = self._collector.step(actions, columns)
        self.last_step = step
        info = self._info(step) if step.ended or self._collector.numbers else {}
        if not self._pool.is_ready:
            self._pool.prepare()
        if MASK in self._pool.observations:
            info |= self._mask_info()
        return self._own(self._pool.observations), step.rewards, step.terminated, step.truncated, info

    def call(self, name: str, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls the method `name` of each env with `arguments` and `keywords`, and returns the results.

        An attribute that is no method is returned as it is.
        """
        return tuple(self.reach(range(self.num_envs), "call", name, arguments, keywords))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns the attribute `name` of each env. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets the attribute `name` of each env to `values`. A list or a tuple has a value for each env."""
        if not isinstance(values, list | tuple):
            self.reach(range(self.num_envs), "set", name, [values])
            return
        if len(values) != self.num_envs:
            raise Refused(
                f"envs.set_attr() was given {len(values)} values of {name} for {self.num_envs} envs. To give "
                "all of them one list, repeat it for each."
            )
        for env, value in enumerate(values):
            self.reach([env], "set", name, [value])

    def reach(
        self,
        envs: Sequence[int],
        kind: Kind,
        name: str,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Does `EnvPool.call_envs`, unless a restart repeats a call whose effect the envs already have."""
        request = (list(envs), kind, name, list(arguments), dict(keywords or {}))
        if not self._keeps_answers:
            return self._pool.call_envs(*request)
        answers = self.answers.of(request, self._pool.call_envs)
        self._status.beat()
        return answers

    def action_masks(self) -> np.ndarray:
        """Returns a row of flags for each env, which says which choices its next step allows."""
        self._pool.prepare()
        mask = mask_of(self._pool.observations)
        if mask is None:
            raise Refused("envs.action_masks() needs an env with a mask, and env.action_mask=auto or true.")
        return mask.copy()

    def convert(self, batch: Batch) -> Batch:
        """Returns a batch of the store in the env's own spaces."""
        shape = self.single_action_space.shape or ()
        masks = {MASK: mask_of(batch.observations), f"next_{MASK}": mask_of(batch.next_observations)}
        return replace(
            batch,
            observations=self._own(batch.observations),
            next_observations=self._own(batch.next_observations),
            actions=batch.actions.reshape(-1, *shape) + self._first_choice,
            columns=batch.columns | {name: mask for name, mask in masks.items() if mask is not None},
        )

    def _mask_info(self) -> dict[str, Any]:
        mask = mask_of(self._pool.observations)
        if mask is None:
            return {}
        return _as_info({MASK: (mask.copy(), np.ones(self.num_envs, bool))})

    def _info(self, step: Transition) -> dict[str, Any]:
        numbers = self._collector.numbers
        if not step.ended:
            return _as_info(numbers)
        ended = step.terminated | step.truncated
        last_observations = np.full(self.num_envs, None, object)
        returns = np.zeros(self.num_envs)
        lengths = np.zeros(self.num_envs, int)
        for episode in step.ended:
            env = episode.env
            stacks = {name: part[env, None] for name, part in step.next_observations.items()}
            last_observations[env] = self._own(stacks, 0)
            returns[env] = episode.total_reward
            lengths[env] = episode.length
        episodes = _as_info({"r": (returns, ended), "l": (lengths, ended)})
        final: dict[str, tuple[Any, np.ndarray]] = {"episode": (episodes, ended)}
        for key, (values, given) in numbers.items():
            final[key] = (np.where(ended, values, 0.0), given & ended)
        return _as_info(
            {**numbers, "final_obs": (last_observations, ended), "final_info": (_as_info(final), ended)}
        )

    def _own(self, stacks: Observation, rows: Any = slice(None)) -> Any:
        """Returns these rows of the pool's flat stacks in the env's own observation space."""
        if self._depth > 1:
            return described.nested(self._frame_space, (part[rows] for part in stacks.values()))
        if type(self._frame_space) is spaces.Box:  # The usual case, at every step.
            return stacks["observation"][rows, 0].copy()
        return described.nested(self._frame_space, (part[:, 0][rows] for part in stacks.values()))


class _SpaceStreams:
    """The generators of some spaces. Each is looked up anew, since seeding a space replaces it."""

    def __init__(self, own: tuple[spaces.Space[Any], ...]) -> None:
        self._spaces = [leaf for space in own for leaf in (space, *getattr(space, "spaces", ()))]

    def state_dict(self) -> list[Any]:
        return [space.np_random for space in self._spaces]

    def load_state_dict(self, _: list[Any]) -> None:
        """Does nothing, since the generators were restored in place."""


def _as_info(columns: Mapping[str, tuple[Any, np.ndarray]]) -> dict[str, Any]:
    """Returns an info as Gymnasium's vector envs give it: beside each key, `_key` says which envs have it."""
    info = {}
    for key, (values, given) in columns.items():
        if given.any():
            info[key] = values
            info[f"_{key}"] = given.copy()
    return info
