"""Takes each step of the envs to the store, the metrics and the recordings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.config.schema import NO_ENV, Config
from harness.envs.episodes import EndedEpisode
from harness.envs.lone_pool import LonePool
from harness.envs.outcomes import Numbers, Outcomes
from harness.envs.pool import NOT_THE_SAME, EnvPool
from harness.envs.saving_pool import SavingPool
from harness.envs.spec import MASK
from harness.envs.transport import served_clients
from harness.envs.transport.clients import HostClient, LocalClient, RunnerClient, SidecarClient
from harness.envs.vector.pool import VectorPool
from harness.errors import Refused
from harness.job.lone_collector import LoneCollector
from harness.job.metrics import Metrics
from harness.job.probe import Probe
from harness.job.recorder import Recorder
from harness.job.replay import Replay, as_array
from harness.job.status import Status
from harness.replay.layout import Field
from harness.replay.observations import Observation
from harness.replay.store import Store
from harness.storage.folder import RunFolder
from harness.util.units import round_up
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import PoolTask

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
DEMONSTRATOR_RETURN = "demonstrator/return"
FLOAT32 = np.dtype(np.float32)
INT64 = np.dtype(np.int64)
MOST_LISTED = 128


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
    ended: list[EndedEpisode]  # but for those in which a demonstrator has played
    columns: dict[str, Any]  # what is stored with it
    idle: np.ndarray | None = None  # with a vector env that spends a step on each reset: the rows to ignore


class Collector:
    """Steps the pool, and is its listener."""

    def __init__(
        self,
        pool: EnvPool,
        store: Store | None,
        config: Config,
        link: Link,
        status: Status,
        metrics: Metrics,
        probe: Probe | None,
    ) -> None:
        self.pool = pool
        self.replay: Replay | None = None
        self.numbers: Numbers = {}  # the last step's `infos`, as arrays
        self._store = store
        self._config = config
        self._link = link
        self._status = status
        self._metrics = metrics
        self._probe = probe
        self._envs = config.train.total_envs
        self._all = np.arange(self._envs)
        self._clips = config.env.clip_reward
        self.demonstrated_steps = 0
        if config.train.demonstrator and not probe:  # The probe counts every episode.
            self.demonstrated_steps = round_up(config.train.demonstrator_steps, self._envs)
        self._losses_in_probe = ""
        self._has_lost_state = False
        pool.listener = self

    def store_into(self, store: Store) -> None:
        self._store = store
        if self.pool.is_ready and not self._status.step:  # The store comes after the first reset.
            store.begin_many(self._all, _newest(self.pool.observations))

    def checked(self, given: Any) -> np.ndarray:
        """Returns the actions in the form that is stored. Refuses those that the envs cannot take."""
        actions = self._in_form(given)
        if self._has_masks:
            self.pool.prepare()
            self.pool.spec.actions.require_allowed(actions, self.pool.observations)
        return actions

    def _in_form(self, given: Any) -> np.ndarray:
        spec = self.pool.spec.actions
        wanted = (self._envs, *spec.shape)
        actions = given if type(given) is np.ndarray else as_array(given)
        if actions.shape == wanted and actions.size <= MOST_LISTED and self._are_plainly_good(actions):
            return actions.copy()
        if actions.shape != wanted:
            if actions.shape[:1] != wanted[:1] or actions.size != np.prod(wanted):
                raise Refused(
                    f"The actions have the shape {actions.shape}, and must have {wanted}: one row for each "
                    f"of the {self._envs} envs, which take {spec.space}."
                )
            actions = actions.reshape(wanted)
        stored = actions.astype(spec.dtype)
        is_good = not spec.numbers or np.isfinite(stored).all()
        if is_good and spec.choices:
            chosen = actions.reshape(self._envs, -1)[:, : len(spec.choices)]
            are_whole = actions.dtype.kind != "f" or (chosen == chosen.round()).all()
            is_good = are_whole and ((chosen >= 0) & (chosen < spec.choices)).all()
        if not is_good:
            raise Refused(f"The actions are {actions.tolist()!s:.200}, and the env takes {spec.space}.")
        return stored

    def _are_plainly_good(self, actions: np.ndarray) -> bool:
        """Checks a few actions of the usual kinds as a list, which is quicker than NumPy's checks."""
        spec = self.pool.spec.actions
        values = actions.ravel().tolist()
        if spec.kind == "discrete":
            return actions.dtype is INT64 and min(values) >= 0 and max(values) < spec.choices[0]
        are_floats = actions.dtype is FLOAT32 and spec.dtype == "float32"
        return are_floats and not spec.choices and math.isfinite(sum(values))

    def send(self, actions: np.ndarray) -> None:
        """Lets the envs begin on the actions that the next `step` is given. See `EnvPool.send`."""
        self.pool.send(actions)

    def step(
        self,
        actions: np.ndarray,
        columns: dict[str, Any],
        learn_from: Callable[[Transition], Any] | None = None,
    ) -> Transition:
        """Takes `checked` actions in a prepared pool. `learn_from` gives the rewards that are stored."""
        before, after, outcomes, ended, idle, begun = self.pool.step(actions)
        self._status.advance(self._envs)
        recorder = None if self._metrics.is_muted else self._recorder
        if recorder:
            recorder.add(self._all, actions, outcomes)
        self.numbers = outcomes.numbers
        rewards = outcomes.rewards
        if self._clips:
            rewards = rewards.clip(-1.0, 1.0)
        own_episodes = self._agents_own(ended) if ended else ended
        transition = Transition(
            before,
            actions,
            rewards,
            outcomes.terminated,
            outcomes.truncated,
            after,
            outcomes.infos(),
            own_episodes,
            dict(columns),
            idle,
        )
        if self._store:
            own_rewards = learn_from(transition) if learn_from else None
            self._add(self._store, transition, own_rewards)
        if self.numbers and self._status.step > self.demonstrated_steps:
            self._log_numbers([episode.env for episode in ended if episode not in own_episodes])
        if own_episodes:
            returns = [episode.total_reward for episode in own_episodes]
            lengths = [episode.length for episode in own_episodes]
            self._metrics.add_episodes(self._status.step, returns, lengths)
        if recorder:
            for episode in ended:
                recorder.end(self._status.step, episode)
        if begun:
            self.began(*begun, again=False)
        return transition

    def for_lone_steps(self) -> LoneCollector | None:
        """Returns a quicker way to take most steps, if this run has one. Ask once the store is open."""
        config = self._config
        if not isinstance(self.pool, LonePool) or not self._store:
            return None
        layout = self._store.layout
        if layout.columns or layout.frame_dtype.itemsize or config.train.demonstrator or config.record.is_on:
            return None
        return LoneCollector(self.pool, self._store, self._status, self._metrics, self._clips)

    # The pool calls the next six, as its listener.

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
        if problem:
            self._report_cut(problem)
        if self._recorder:
            self._recorder.abandon(episode.env)
        if episode.length and self._agents_own([episode]):
            self._metrics.add_episodes(
                self._status.step, [float(episode.total_reward)], [int(episode.length)]
            )

    def skipped(self, seed: int, failure: str) -> None:
        if not self._metrics.is_muted:
            self._link.send(messages.Skipped(step=self._status.step, seed=seed, reason=failure))

    def inexact(self, reason: str) -> None:
        if not self._probe:  # The plan has a note for it.
            self._status.inexact(reason)

    def lost_state(self, losses: list[str]) -> None:
        listed = "; ".join(losses[:3])
        if self._probe:  # A run that is never restarted loses nothing.
            self._losses_in_probe = f" The restart lost this: {listed}."
        elif not self._has_lost_state:
            self._has_lost_state = True
            self._status.inexact(LOST_STATE.format(step=self._status.step, losses=listed))

    def _report_cut(self, problem: str) -> None:
        status = self._status
        if self._probe and status.is_resumed:
            if problem == NOT_THE_SAME:
                status.inexact(MADE_DIFFERENTLY + self._losses_in_probe)
            self._probe.abandon_rehearsal()
            return
        # After a code update, the episodes under way may play otherwise. That ends them, in `reproduce` too.
        if self._link.task.is_mended and status.step == status.start_step:
            return
        status.inexact(
            f"At step {status.step:,} an episode could not be rebuilt and was cut short: {problem}."
        )
        status.save_soon("an episode was cut short")

    @cached_property
    def _has_masks(self) -> bool:
        return MASK in self.pool.spec.observation

    @cached_property
    def _recorder(self) -> Recorder | None:
        if not self._config.record.is_on:
            return None
        folder = RunFolder(Path(self._link.task.folder))
        recorder = Recorder(self._config, self.pool.spec, folder, self._link.heartbeat)
        recorder.start(self._status.step)
        return recorder

    def _agents_own(self, ended: list[EndedEpisode]) -> list[EndedEpisode]:
        """Returns the episodes in which no demonstrator has played, and logs those that it played alone."""
        if not self.demonstrated_steps:
            return ended
        step = self._status.step
        if step <= self.demonstrated_steps:
            self._metrics.add_each(DEMONSTRATOR_RETURN, [episode.total_reward for episode in ended])
        return [each for each in ended if step - each.length * self._envs >= self.demonstrated_steps]

    def _log_numbers(self, skipped_envs: list[int]) -> None:
        """Logs the step's info keys. New names take their columns in the order of the envs that gave them."""
        keys = [key for key in dict.fromkeys(self._config.env.info_keys) if key in self.numbers]
        for key in sorted(keys, key=self._first_env_with):
            values, given = self.numbers[key]
            if skipped_envs:
                given = given & ~np.isin(self._all, skipped_envs)
            numbers = values[given].tolist()
            if numbers:
                self._metrics.add_each(f"info/{key}", numbers)

    def _first_env_with(self, key: str) -> int:
        _, given = self.numbers[key]
        return int(given.argmax())

    def _add(self, store: Store, step: Transition, own_rewards: Any) -> None:
        rewards = step.rewards
        if own_rewards is not None:
            rewards = self._rows("The rewards to learn from", own_rewards, ())
            if not np.isfinite(rewards).all():
                raise Refused(f"The rewards to learn from are {rewards.tolist()!s:.200}, and must be finite.")
        columns: Sequence[np.ndarray] = ()
        if store.layout.columns or step.columns:
            columns = self._columns(step.columns, store.layout.columns)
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
        rows = as_array(given)
        wanted = (self._envs, *shape)
        if rows.shape != wanted:
            raise Refused(
                f"{what} must have the shape {wanted}, with a row for each env, and not {rows.shape}."
            )
        return rows


def _newest(stacks: Observation) -> Observation:
    """Returns the newest frame of each env's stack."""
    return {name: part[:, -1] for name, part in stacks.items()}


def open_pool(config: Config, link: Link[PoolTask]) -> EnvPool:
    hosts = open_hosts(config, link)
    first = hosts[0]
    is_alone = config.train.total_envs == 1 and not (config.env.vector or config.agent.own_loop)
    pool: EnvPool
    if not config.env.seeds_each_episode:
        pool = VectorPool(config, hosts, link)
    elif is_alone and type(first) is LocalClient:
        pool = LonePool(config, [first], link)
    else:
        pool = SavingPool(config, hosts, link)
    if config.evaluates_apart:
        open_host = partial(served_clients.open_host, config, link, config.train.hosts)
        pool.evaluation_client = served_clients.OnDemand(open_host)
    return pool


def open_hosts(config: Config, link: Link[PoolTask]) -> list[HostClient]:
    """Returns a client for each EnvHost.

    With sidecars, each runner is one: a process between it and the trainer would only pass messages on.
    """
    if config.env.id == NO_ENV:
        raise Refused(
            "The script calls run.envs(), and the config names no env. Add one, such as env=cartpole."
        )
    if config.env.server:
        return [served_clients.open_host(config, link, index) for index in range(config.train.hosts)]
    if not (link.is_supervised and (config.env.sidecar or config.train.runners)):
        return [LocalClient(config, link) for _ in range(config.train.hosts)]
    if config.env.sidecar:
        return [SidecarClient(config, link, index) for index in range(config.train.hosts)]
    return [RunnerClient(config, link) for _ in range(config.train.runners)]
