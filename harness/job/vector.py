"""The env pool as a Gymnasium VectorEnv, in the env's own spaces."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from harness.envs import spaces as described
from harness.envs.calls import Kind
from harness.envs.spec import MASK, mask_of
from harness.errors import Refused
from harness.job.answers import Answers
from harness.job.collector import Transition
from harness.job.replay import as_array
from harness.replay.observations import Observation
from harness.replay.store import Batch

if TYPE_CHECKING:
    from harness.job.core import Job


class Envs(VectorEnv[Any, Any, np.ndarray]):
    """An env whose episode ends is reset in the same step, and `info["final_obs"]` has its last observation.

    With env.frame_stack, a stack axis follows the envs' axis, oldest frame first.
    """

    def __init__(self, run: "Job") -> None:
        self._run, self._collector = run, run.collector()
        self._pool, self._depth = self._collector.pool, run.config.env.frame_stack
        if self._pool.description.get("idles"):
            raise Refused(
                f"run.envs() resets in the same step, and {run.config.env.id} spends a step on each reset. "
                "Give it AutoresetMode.SAME_STEP or DISABLED, or set env.vector=false."
            )
        self._frame_space, actions = map(described.build, self._pool.description["spaces"])
        self._first_choice = getattr(actions, "start", 0)
        self._is_offset = bool(np.any(self._first_choice))
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = run.config.train.total_envs
        self.single_action_space, self.action_space = actions, batch_space(actions, self.num_envs)
        self.single_observation_space = (
            self._frame_space if self._depth == 1 else batch_space(self._frame_space, self._depth)
        )
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        for offset, space in enumerate((self.single_action_space, self.action_space)):
            space.seed(2 * run.seed + offset)
        self.answers = Answers()
        self.last_step: Transition | None = None
        run.track(**{"envs.answers": self.answers})

    def track_spaces(self) -> None:
        """So that drawing random actions repeats. It comes last, since a script may seed them again."""
        self.answers.stop()
        self._run.track(
            **{"envs.action_spaces": _SpaceStreams((self.single_action_space, self.action_space))}
        )

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Before the loop it gives where each episode stands. Inside it, it begins new episodes."""
        if options or seed not in (None, self._run.seed):
            raise Refused(
                "The run's seed decides every episode, so envs.reset() takes no options or other seed."
            )
        if self._run.is_in_turn:
            self._pool.prepare()
            self._pool.truncate()
        return self.observations(), self._mask_info()

    def observations(self) -> Any:
        """Returns where each episode stands."""
        self._pool.prepare()
        self._run.beat()
        return self._own(self._pool.observations)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self._run.require_turn("envs.step()")
        actions = self._collector.checked(
            as_array(actions) - self._first_choice if self._is_offset else actions
        )
        columns: dict[str, Any] = {}
        if (replay := self._collector.replay) is not None:
            columns, replay.attached = replay.attached, {}
        if not self._pool.is_ready:
            self._pool.prepare()
        step = self.last_step = self._collector.step(actions, columns)
        info = self._info(step) if step.ended or self._collector.numbers else {}
        if not self._pool.is_ready:
            self._pool.prepare()
        if MASK in self._pool.observations:
            info |= self._mask_info()
        return self._own(self._pool.observations), step.rewards, step.terminated, step.truncated, info

    def call(self, name: str, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls a method of each env, and returns the results. An attribute that is no method is returned."""
        return tuple(self.reach(range(self.num_envs), "call", name, arguments, keywords))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns an attribute of each env. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env. A list or a tuple has a value for each env."""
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
        if self._run.link.task.only_begins:  # A fork's own calls must not count as already made.
            return self._pool.call_envs(*request)
        answers = self.answers.of(request, self._pool.call_envs)
        self._run.beat()
        return answers

    def action_masks(self) -> np.ndarray:
        """A row of flags for each env: which choices its next step allows."""
        self._pool.prepare()
        if (mask := mask_of(self._pool.observations)) is None:
            raise Refused("envs.action_masks() needs an env with a mask, and env.action_mask=auto or true.")
        return mask.copy()

    def convert(self, batch: Batch) -> Batch:
        """From what the store holds to the env's own spaces."""
        actions = batch.actions.reshape(-1, *self.single_action_space.shape or ()) + self._first_choice
        now, later = self._own(batch.observations), self._own(batch.next_observations)
        masks = {MASK: mask_of(batch.observations), f"next_{MASK}": mask_of(batch.next_observations)}
        columns = batch.columns | {name: mask for name, mask in masks.items() if mask is not None}
        return replace(batch, observations=now, next_observations=later, actions=actions, columns=columns)

    def _mask_info(self) -> dict[str, Any]:
        mask = mask_of(self._pool.observations)
        return {} if mask is None else _masked({MASK: (mask.copy(), np.ones(self.num_envs, bool))})

    def _info(self, step: Transition) -> dict[str, Any]:
        """In the form of Gymnasium's own vector envs: beside each key, `_key` says which envs have it."""
        numbers = self._collector.numbers
        if not step.ended:
            return _masked(numbers)
        ended, last = step.terminated | step.truncated, np.full(self.num_envs, None, object)
        returns, lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        for episode in step.ended:
            env = episode.env
            last[env] = self._own({name: part[env, None] for name, part in step.next_observations.items()}, 0)
            returns[env], lengths[env] = episode.total_reward, episode.length
        final = {"episode": (_masked({"r": (returns, ended), "l": (lengths, ended)}), ended)}
        own = {key: (np.where(ended, values, 0.0), given & ended) for key, (values, given) in numbers.items()}
        return _masked({**numbers, "final_obs": (last, ended), "final_info": (_masked(final | own), ended)})

    def _own(self, stacks: Observation, rows: Any = slice(None)) -> Any:
        if type(self._frame_space) is spaces.Box and self._depth == 1:  # The usual case, at every step.
            return stacks["observation"][rows, 0].copy()
        return described.nested(
            self._frame_space, ((part if self._depth > 1 else part[:, 0])[rows] for part in stacks.values())
        )


class _SpaceStreams:
    """Looks each generator up anew, since seeding a space replaces it."""

    def __init__(self, own: tuple[spaces.Space[Any], ...]) -> None:
        self._spaces = [leaf for space in own for leaf in (space, *getattr(space, "spaces", ()))]

    def state_dict(self) -> list[Any]:
        return [space.np_random for space in self._spaces]

    def load_state_dict(self, _: list[Any]) -> None:
        """They were restored in place."""


def _masked(columns: Mapping[str, tuple[Any, np.ndarray]]) -> dict[str, Any]:
    info = {}
    for key, (values, given) in columns.items():
        if given.any():
            info[key], info[f"_{key}"] = values, given.copy()
    return info
