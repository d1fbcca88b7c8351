"""Takes each step of the envs to the store, the metrics and the recordings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from harness import closed_ray
from harness.config.schema import NO_ENV, Config
from harness.envs.clients import HostClient, LocalClient, SidecarClient
from harness.envs.episodes import Episode, Outcome
from harness.envs.pool import NOT_THE_SAME, EnvPool
from harness.errors import Refused
from harness.job.recorder import Recorder
from harness.job.replay import Replay, as_array
from harness.replay.observations import Observation
from harness.replay.store import Store
from harness.worker import messages
from harness.worker.link import Link

if TYPE_CHECKING:
    from harness.job.core import Job

MADE_DIFFERENTLY = (
    "After a restart, in the probe, a newly made env gave another episode for the same seed "
    "and actions. Draw "
    "all chance from the seed of reset(), and give state that outlives an episode get_state() and "
    "set_state()."
)


@dataclass(frozen=True)
class EndedEpisode:
    env: int
    total_reward: float
    length: int


@dataclass(slots=True)
class Transition:
    """One step of every env. Each array has a row for each env."""

    observations: Observation
    actions: np.ndarray
    rewards: np.ndarray  # the env's, clipped if env.clip_reward says so
    terminated: np.ndarray
    truncated: np.ndarray
    next_observations: Observation  # an episode's last, where one has ended
    infos: list[dict[str, float]]  # the numbers that env.info_keys names
    ended: list[EndedEpisode]
    columns: dict[str, Any]  # what is stored with it


class Collector:
    def __init__(self, run: "Job", pool: EnvPool, store: Store | None) -> None:
        self.pool, self._run, self._store = pool, run, store
        self.replay: Replay | None = None
        self._first_observations: dict[int, Observation] = {}  # for a store that comes after the first reset
        self._envs = run.config.train.total_envs
        pool.listener = self

    def store_into(self, store: Store) -> None:
        self._store = store
        for env, observation in self._first_observations.items():
            store.begin(env, observation)

    def checked(self, given: Any) -> np.ndarray:
        """Actions in the form that is stored."""
        spec, actions = self.pool.spec.actions, as_array(given)
        if actions.shape != (wanted := (self._envs, *spec.shape)):
            if actions.shape[:1] != wanted[:1] or actions.size != np.prod(wanted):
                raise Refused(
                    f"The actions have the shape {actions.shape}, and must have {wanted}: one row for each "
                    f"of the {self._envs} envs, which take {spec.space}."
                )
            actions = actions.reshape(wanted)
        stored = actions.astype(spec.dtype)
        if spec.kind == "discrete":
            chosen = stored.tolist()
            is_good = min(chosen) >= 0 and max(chosen) < spec.choices[0]
        else:
            is_good = bool(
                ((stored >= 0) & (stored < spec.choices) if spec.choices else np.isfinite(stored)).all()
            )
        if spec.choices and actions.dtype.kind == "f":
            is_good = is_good and np.array_equal(stored, actions)
        if not is_good:
            raise Refused(f"The actions are {actions.tolist()!s:.200}, and the env takes {spec.space}.")
        return stored

    def step(
        self,
        actions: np.ndarray,
        columns: dict[str, Any],
        learn_from: Callable[[Transition], Any] | None = None,
    ) -> Transition:
        """Takes `checked` actions in a prepared pool. `learn_from` gives the rewards that are stored."""
        run, (before, after, outcomes, ended) = self._run, self.pool.step(actions)
        run.advance(self._envs)
        _, rewards, terminated, truncated, _, infos, _ = zip(*outcomes, strict=True)
        transition = Transition(
            observations=before,
            actions=actions,
            rewards=np.clip(rewards, -1.0, 1.0) if run.config.env.clip_reward else np.array(rewards),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
            next_observations=after,
            infos=list(infos),
            ended=[EndedEpisode(env, each.total_reward, each.length) for env, each in ended],
            columns=dict(columns),
        )
        if self._store:
            self._add(self._store, transition, learn_from(transition) if learn_from else None)
        for info in filter(None, infos):
            run.metrics.add({f"info/{key}": value for key, value in info.items()})
        for _, episode in ended:
            run.log_episode(episode.total_reward, episode.length)
        if self._recorder and not run.metrics.is_muted:
            for env, (action, outcome) in enumerate(zip(actions, outcomes, strict=True)):
                self._recorder.add(env, action, outcome)
            for env, episode in ended:
                self._recorder.end(env, run.step, episode)
        return transition

    def began(self, env: int, episode: Episode, observation: Observation, *, again: bool) -> None:
        if self._recorder:
            self._recorder.begin(env, episode, observation)
        if self._store and not again:
            self._store.begin(env, observation)
        elif not self._run.step:
            self._first_observations[env] = observation

    def played_again(self, env: int, action: np.ndarray, outcome: Outcome) -> None:
        if self._recorder:
            self._recorder.add(env, action, outcome)

    def cut(self, env: int, episode: Episode, problem: str | None) -> None:
        run = self._run
        if problem and run.probe and run.is_resumed:
            if problem == NOT_THE_SAME:
                run.inexact(MADE_DIFFERENTLY)
            run.trail.erase()
        elif problem and not run.is_at_mended_start:
            run.inexact(f"At step {run.step:,} an episode could not be rebuilt and was cut short: {problem}.")
            run.save_soon("an episode was cut short")
        if self._recorder:
            self._recorder.abandon(env)
        if episode.length:
            run.log_episode(episode.total_reward, episode.length)

    def skipped(self, seed: int, failure: str) -> None:
        if not self._run.metrics.is_muted:
            self._run.link.send(messages.Skipped(step=self._run.step, seed=seed, reason=failure))

    @cached_property
    def _recorder(self) -> Recorder | None:
        run = self._run
        if not run.config.record.is_on:
            return None
        recorder = Recorder(run.config, self.pool.spec, run.folder, run.link.heartbeat)
        recorder.start(run.step)
        return recorder

    def _add(self, store: Store, step: Transition, own_rewards: Any) -> None:
        rewards = (
            step.rewards if own_rewards is None else self._rows("The rewards to learn from", own_rewards, ())
        )
        if own_rewards is not None and not np.isfinite(rewards).all():
            raise Refused(f"The rewards to learn from are {rewards.tolist()!s:.200}, and must be finite.")
        if step.columns.keys() != (fields := store.layout.columns).keys():
            raise Refused(
                f"This step has the columns {sorted(step.columns)}, and {sorted(fields)} are declared."
            )
        columns = [
            self._rows(f"The column {name}", step.columns[name], fields[name].shape) for name in fields
        ]
        for env in range(self._envs) if store.wants_beginnings else ():
            store.begin(env, {name: stacks[env, -1] for name, stacks in step.observations.items()})
        newest = {name: stacks[:, -1] for name, stacks in step.next_observations.items()}
        store.add(step.actions, rewards, step.terminated, newest, columns)

    def _rows(self, what: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
        if (rows := as_array(given)).shape != (wanted := (self._envs, *shape)):
            raise Refused(
                f"{what} must have the shape {wanted}, with a row for each env, and not {rows.shape}."
            )
        return rows


def open_hosts(config: Config, link: Link) -> list[HostClient]:
    """With sidecars, each runner is one: an actor between it and the trainer would only pass messages on."""
    if config.env.id == NO_ENV:
        raise Refused(
            "The script calls run.envs(), and the config names no env. Add one, such as env=cartpole."
        )
    if not (link.is_supervised and (config.env.sidecar or config.train.runners)):
        return [LocalClient(config, link) for _ in range(config.train.hosts)]
    if config.env.sidecar:
        return [SidecarClient(config, link, index) for index in range(config.train.hosts)]
    closed_ray.start(link.scratch, 1)
    from harness.job.runners import RunnerClient

    return [RunnerClient(config, link) for _ in range(config.train.runners)]
