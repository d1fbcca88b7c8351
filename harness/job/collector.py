"""Takes each step of the envs to the store, the metrics and the recordings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.config.schema import NO_ENV, Config
from harness.envs.episode_pool import EpisodePool
from harness.envs.episodes import EndedEpisode
from harness.envs.outcomes import Numbers, Outcomes
from harness.envs.pool import NOT_THE_SAME, EnvPool
from harness.envs.spec import MASK
from harness.envs.transport.clients import HostClient, LocalClient, RunnerClient, SidecarClient
from harness.envs.vector.pool import VectorPool
from harness.errors import Refused
from harness.job.recorder import Recorder
from harness.job.replay import Replay, as_array
from harness.replay.layout import Field
from harness.replay.observations import Observation
from harness.replay.store import Store
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link

if TYPE_CHECKING:
    from harness.job.core import Job

MADE_DIFFERENTLY = (
    "After a restart, in the probe, a newly made env gave another episode for the same seed "
    "and actions. Draw all randomness from the seed of reset(), and give state that outlives an episode "
    "get_state() and set_state()."
)
LOST_STATE = (
    "At step {step:,} a restart lost state that outlives an episode: {losses}. Keep it in small, plain "
    "attributes of the env, or give it by get_state() and set_state(). If no episode depends on it, name it "
    "in env.ignore_state."
)
INT64 = np.dtype(np.int64)


@dataclass(slots=True)
class Transition:
    """One step of every env. Each array has a row for each env."""

    observations: Observation
    actions: np.ndarray
    rewards: np.ndarray  # the env's, clipped if env.clip_reward says so
    terminated: np.ndarray
    truncated: np.ndarray
    next_observations: Observation  # an episode's last, where one has ended
    infos: list[dict[str, Any]]  # the numbers that env.info_keys names
    ended: list[EndedEpisode]
    columns: dict[str, Any]  # what is stored with it
    idle: np.ndarray | None = None  # with a vector env that spends a step on each reset: the rows to ignore


class Collector:
    def __init__(self, run: "Job", pool: EnvPool, store: Store | None) -> None:
        self.pool, self._run, self._store = pool, run, store
        self.replay: Replay | None = None
        self.numbers: Numbers = {}  # the last step's `infos`, as arrays
        self._envs = run.config.train.total_envs
        self._all, self._clips = np.arange(self._envs), run.config.env.clip_reward
        self._losses_in_probe, self._has_lost_state = "", False
        pool.listener = self

    def store_into(self, store: Store) -> None:
        self._store = store
        if self.pool.is_ready and not self._run.step:  # The store comes after the first reset.
            store.begin_many(self._all, _newest(self.pool.observations))

    def checked(self, given: Any) -> np.ndarray:
        """Actions in the form that is stored."""
        actions = self._in_form(given)
        if self._has_masks:
            self.pool.prepare()
            self.pool.spec.actions.require_allowed(actions, self.pool.observations)
        return actions

    def _in_form(self, given: Any) -> np.ndarray:
        spec = self.pool.spec.actions
        if spec.kind == "discrete" and type(given) is np.ndarray and given.dtype is INT64:  # The usual case.
            chosen = given.tolist() if given.shape == (self._envs,) else [-1]
            if min(chosen) >= 0 and max(chosen) < spec.choices[0]:
                return given.copy()
        actions = as_array(given)
        if actions.shape != (wanted := (self._envs, *spec.shape)):
            if actions.shape[:1] != wanted[:1] or actions.size != np.prod(wanted):
                raise Refused(
                    f"The actions have the shape {actions.shape}, and must have {wanted}: one row for each "
                    f"of the {self._envs} envs, which take {spec.space}."
                )
            actions = actions.reshape(wanted)
        stored = actions.astype(spec.dtype)
        is_good = not spec.numbers or np.isfinite(stored).all()
        if spec.choices:
            chosen = actions.reshape(self._envs, -1)[:, : len(spec.choices)]
            is_good = is_good and ((chosen >= 0) & (chosen < spec.choices)).all()
            is_good = is_good and (actions.dtype.kind != "f" or (chosen == chosen.round()).all())
        if not is_good:
            raise Refused(f"The actions are {actions.tolist()!s:.200}, and the env takes {spec.space}.")
        return stored

    def send(self, actions: np.ndarray) -> None:
        """Lets the hosts begin on the actions that the next `step` is given. See `EnvPool.send`."""
        self.pool.send(actions)

    def step(
        self,
        actions: np.ndarray,
        columns: dict[str, Any],
        learn_from: Callable[[Transition], Any] | None = None,
    ) -> Transition:
        """Takes `checked` actions in a prepared pool. `learn_from` gives the rewards that are stored."""
        run, (before, after, outcomes, ended, idle, begun) = self._run, self.pool.step(actions)
        run.advance(self._envs)
        if recorder := None if run.metrics.is_muted else self._recorder:
            recorder.add(self._all, actions, outcomes)
        _, rewards, terminated, truncated, self.numbers, _, _, _, _ = outcomes
        rewards = rewards.clip(-1.0, 1.0) if self._clips else rewards
        transition = Transition(
            before,
            actions,
            rewards,
            terminated,
            truncated,
            after,
            outcomes.infos(),
            ended,
            dict(columns),
            idle,
        )
        if self._store:
            self._add(self._store, transition, learn_from(transition) if learn_from else None)
        if self.numbers:
            self._log_numbers()
        if ended:
            run.metrics.add_episodes(
                run.step, [each.total_reward for each in ended], [each.length for each in ended]
            )
        if recorder:
            for episode in ended:
                recorder.end(run.step, episode)
        if begun:
            self.began(*begun, again=False)
        return transition

    def began(self, envs: np.ndarray, numbers: Sequence[int], seen: Observation, *, again: bool) -> None:
        if self._recorder:
            for row, (env, number) in enumerate(zip(envs.tolist(), numbers, strict=True)):
                self._recorder.begin(env, number, {name: part[row] for name, part in seen.items()})
        if self._store and not again:
            self._store.begin_many(envs, seen)

    def played_again(self, envs: np.ndarray, actions: np.ndarray, outcomes: Outcomes) -> None:
        if self._recorder:
            self._recorder.add(envs, actions, outcomes)

    def cut(self, episode: EndedEpisode, problem: str | None) -> None:
        run = self._run
        if problem and run.probe and run.is_resumed:
            if problem == NOT_THE_SAME:
                run.inexact(MADE_DIFFERENTLY + self._losses_in_probe)
            run.trail.erase()
        elif problem and not run.is_at_mended_start:
            run.inexact(f"At step {run.step:,} an episode could not be rebuilt and was cut short: {problem}.")
            run.save_soon("an episode was cut short")
        if self._recorder:
            self._recorder.abandon(episode.env)
        if episode.length:
            run.log_episode(episode.total_reward, episode.length)

    def skipped(self, seed: int, failure: str) -> None:
        if not self._run.metrics.is_muted:
            self._run.link.send(messages.Skipped(step=self._run.step, seed=seed, reason=failure))

    def inexact(self, reason: str) -> None:
        if not self._run.probe:  # The plan has a note for it.
            self._run.inexact(reason)

    def lost_state(self, losses: list[str]) -> None:
        listed = "; ".join(losses[:3])
        if self._run.probe:  # A run that is never restarted loses nothing.
            self._losses_in_probe = f" The restart lost this: {listed}."
        elif not self._has_lost_state:
            self._has_lost_state = True
            self._run.inexact(LOST_STATE.format(step=self._run.step, losses=listed))

    @cached_property
    def _has_masks(self) -> bool:
        return MASK in self.pool.spec.observation

    @cached_property
    def _recorder(self) -> Recorder | None:
        run = self._run
        if not run.config.record.is_on:
            return None
        recorder = Recorder(run.config, self.pool.spec, run.folder, run.link.heartbeat)
        recorder.start(run.step)
        return recorder

    def _log_numbers(self) -> None:
        """A new name takes its column by the first env that gave it."""
        keys = [key for key in dict.fromkeys(self._run.config.env.info_keys) if key in self.numbers]
        for key in sorted(keys, key=lambda key: int(self.numbers[key][1].argmax())):
            values, given = self.numbers[key]
            if found := values[given].tolist():
                self._run.metrics.add_each(f"info/{key}", found)

    def _add(self, store: Store, step: Transition, own_rewards: Any) -> None:
        rewards = (
            step.rewards if own_rewards is None else self._rows("The rewards to learn from", own_rewards, ())
        )
        if own_rewards is not None and not np.isfinite(rewards).all():
            raise Refused(f"The rewards to learn from are {rewards.tolist()!s:.200}, and must be finite.")
        columns = (
            self._columns(step.columns, fields) if (fields := store.layout.columns) or step.columns else ()
        )
        if store.wants_beginnings:
            store.begin_many(self._all, _newest(step.observations))
        if step.idle is not None and store.layout.capacity < 2 * self._envs:
            raise Refused(
                f"The env spends a step on each reset, so a replay or rollout must hold {2 * self._envs:,} "
                f"steps, two for each env, and this one holds {store.layout.capacity:,}. Raise "
                "replay.capacity, or PPO's rollout_steps."
            )
        store.add(step.actions, rewards, step.terminated, _newest(step.next_observations), columns, step.idle)

    def _columns(self, given: dict[str, Any], fields: dict[str, Field]) -> list[np.ndarray]:
        if given.keys() != fields.keys():
            raise Refused(f"This step has the columns {sorted(given)}, and {sorted(fields)} are declared.")
        return [self._rows(f"The column {name}", given[name], field.shape) for name, field in fields.items()]

    def _rows(self, what: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
        if (rows := as_array(given)).shape != (wanted := (self._envs, *shape)):
            raise Refused(
                f"{what} must have the shape {wanted}, with a row for each env, and not {rows.shape}."
            )
        return rows


def _newest(stacks: Observation) -> Observation:
    return {name: part[:, -1] for name, part in stacks.items()}


def open_pool(config: Config, link: Link) -> EnvPool:
    kind = EpisodePool if config.env.seeds_each_episode else VectorPool
    return kind(config, open_hosts(config, link), link)


def open_hosts(config: Config, link: Link) -> list[HostClient]:
    """With sidecars, each runner is one: a process between it and the trainer would only pass messages on."""
    if config.env.id == NO_ENV:
        raise Refused(
            "The script calls run.envs(), and the config names no env. Add one, such as env=cartpole."
        )
    if not (link.is_supervised and (config.env.sidecar or config.train.runners)):
        return [LocalClient(config, link) for _ in range(config.train.hosts)]
    if config.env.sidecar:
        return [SidecarClient(config, link, index) for index in range(config.train.hosts)]
    return [RunnerClient(config, link) for _ in range(config.train.runners)]
