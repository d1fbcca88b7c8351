"""The pool for envs whose episodes each follow from a seed and actions, and are rebuilt from those."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from harness import seeds
from harness.config.schema import MAX_TIMED_ENVS, Config
from harness.envs import carry
from harness.envs.clients import HostClient
from harness.envs.episodes import EndedEpisode, Episodes
from harness.envs.outcomes import Outcome, Outcomes, first_digests
from harness.envs.pool import KEPT_DYING, NOT_THE_SAME, EnvPool, Step
from harness.errors import EnvFault
from harness.replay.observations import Observation
from harness.trees import State
from harness.worker.link import Link

MOST_SKIPS_IN_A_ROW = 20  # besides one for each env


class EpisodePool(EnvPool):
    def __init__(self, config: Config, clients: Sequence[HostClient], link: Link) -> None:
        super().__init__(config, clients, link)
        self._episodes = Episodes(config.train.total_envs, config.env.max_rebuild_steps)
        self._begun = self._past = self._skips_in_a_row = self._rebuilt_steps = 0
        self._rebuilt: dict[int, int] = {}
        self._is_new = False  # whether the last call made an env

    def truncate(self) -> None:
        for env in filter(self._episodes.length, range(self._config.train.total_envs)):
            self._cut(env, None)

    def fingerprint(self) -> int:
        return hash((self._past, *self._episodes.digests_under_way()))

    def statistics(self) -> State:
        return carry.statistics(self._episodes.carries[0])

    def lasting_state(self) -> Any:
        return self._episodes.carries[0]

    def save(self) -> State:
        return {"begun": self._begun, "past": self._past, "episodes": self._episodes.save()}

    def load(self, state: State) -> None:
        self._begun, self._past = state["begun"], state.get("past", 0)
        self._episodes.load(state["episodes"])

    def _request_step(self, host: int, actions: np.ndarray) -> None:
        self._clients[host].request("step_many", self._slots, actions)

    def _receive_step(self, host: int, all_actions: np.ndarray) -> Outcomes:
        found = self._clients[host].result()  # Over a wire, it is a plain tuple.
        outcomes = found if type(found) is Outcomes else Outcomes(*found)
        for slot, failure in sorted(outcomes.failures.items()) if outcomes.failures else ():
            env = host * self._per_host + slot
            outcomes.put(slot, self._try_again(host, env, all_actions[env], failure))
        return outcomes

    def _advance(self, actions: np.ndarray, replies: list[Outcomes]) -> Step:
        outcomes, ended = Outcomes.joined(replies), []
        before = self._stacks.push_all(outcomes.observations)
        self._episodes.advance(actions, outcomes)
        if 1 in outcomes.terminated.tobytes() or 1 in outcomes.truncated.tobytes():  # sooner than any()
            for env in (outcomes.terminated | outcomes.truncated).nonzero()[0].tolist():
                self._count_end(self._episodes.seeds[env], outcomes.failures.get(env))
                ended.append(self._end(env, outcomes.carries.get(env)))
        return Step(before, self._stacks.observations, outcomes, ended)

    def _try_again(self, host: int, env: int, action: np.ndarray, failure: str) -> Outcome:
        """In a new env, so that only what always fails is skipped. That step is a truncation."""
        self._stacks.detach()
        before, slot = self._stacks.observations, env % self._per_host
        self._stacks.detach()
        is_back = not self._rebuild(host, [env])
        if is_back and not (outcome := Outcome(*self._call(host, "step", slot, action))).failure:
            return outcome
        self._require_few_skips(failure)
        self._stacks.observations = before
        last = {name: stacks[env, -1] for name, stacks in before.items()}
        return Outcome(last, 0.0, False, True, self._episodes.carries[env], {}, failure)

    def _require_few_skips(self, failure: str) -> None:
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW + self._config.train.total_envs:
            raise EnvFault(
                f"The env failed in {self._skips_in_a_row} episodes in a row, so no more "
                f"are skipped: {failure}"
            )

    def _count_end(self, seed: int | None, failure: str | None) -> None:
        self._skips_in_a_row = self._skips_in_a_row + 1 if failure else 0
        if failure:
            self.listener.skipped(seed or 0, failure)

    def _bring_up(self, host: int) -> None:
        episodes, envs = self._episodes, range(host * self._per_host, (host + 1) * self._per_host)
        for slot, env in enumerate(envs):
            self._link.check_stop()
            description = self._make(host, slot)
            if episodes.carries[env] is None:
                episodes.carries[env] = description["carry"]
        self._is_new = True
        under_way = [env for env in envs if env not in episodes.waiting]
        problems = (
            dict.fromkeys(filter(episodes.length, under_way), KEPT_DYING) if self._is_told_to_cut() else {}
        )
        problems |= self._rebuild(host, [env for env in under_way if env not in problems])
        for env in sorted(problems):
            self._cut(env, problems[env])

    def _begin_episodes(self, host: int) -> None:
        envs = sorted(env for env in self._episodes.waiting if env // self._per_host == host)
        has_failed = False  # whether the next seed has, once
        while envs:
            indices = range(self._begun, self._begun + min(len(envs), MAX_TIMED_ENVS))
            own = [seeds.derive(self._config.seed, seeds.Stream.EPISODES, index) for index in indices]
            done, seen, failure = self._reset(host, envs, own)
            if count := len(done):
                self._episodes.begin(envs[:count], self._begun + 1, own, seen)
                self.listener.began(done, range(self._begun + 1, self._begun + 1 + count), seen, again=False)
                envs, self._begun, has_failed = envs[count:], self._begun + count, False
            if failure and has_failed:
                self._require_few_skips(failure)
                self._count_end(own[0], failure)
                self._begun += 1
            has_failed = bool(failure) and not has_failed

    def _reset(
        self, host: int, envs: list[int], own: list[Any]
    ) -> tuple[np.ndarray, Observation, str | None]:
        """Of as many of the envs as one call takes. Returns those, what they see, and why the next failed.

        A new host's first reset is alone, since it has the time for a start.
        """
        envs, self._is_new = envs[: 1 if self._is_new else MAX_TIMED_ENVS], False
        carries, chosen = [self._episodes.carries[env] for env in envs], np.array(envs)
        slots = chosen - host * self._per_host if host else chosen
        seen, failure = self._call(host, "reset_many", slots, np.array(own[: len(envs)]), carries)
        if failure:
            chosen = chosen[: min(map(len, seen.values()), default=0)]
        if seen:
            self._stacks.begin(chosen, seen)
        return chosen, seen, failure

    def _rebuild(self, host: int, envs: list[int]) -> dict[int, str]:
        """Plays episodes again from their seeds. Returns, for each that did not come back, why not.

        The longest begins first, so that all take their last step together, as they did the first time.
        """
        episodes, spec = self._episodes, self.spec.actions
        logs, problems, by_length = [], dict[int, str](), dict[int, list[int]]()
        ends = np.zeros(self._config.train.total_envs, int)  # of each env's actions, among all
        for env in envs:
            if (log := episodes.actions(env)) is None:
                problems[env] = f"its {episodes.length(env):,} steps are more than env.max_rebuild_steps"
                continue
            ends[env] = length = episodes.length(env)
            logs.append(log)
            by_length.setdefault(length, []).append(env)
            self._note_rebuilt(env, length)
        actions, ends = np.frombuffer(b"".join(logs), spec.dtype).reshape(-1, *spec.shape), ends.cumsum()
        playing, digests, longest = np.zeros(0, int), list[int](), max(by_length, default=0)
        self._link.heartbeat.set_rebuilt(self._rebuilt_steps, under_way=longest > 0)
        for left in range(longest, -1, -1):
            due = by_length.get(left, [])
            while due:
                done, seen, failure = self._reset(host, due, [episodes.seeds[env] for env in due])
                if len(done):
                    self.listener.began(done, [episodes.numbers[env] for env in done], seen, again=True)
                    playing, digests = np.append(playing, done), digests + first_digests(seen)
                if failure:
                    problems[due[len(done)]] = f"its reset failed with {failure}"
                due = due[len(done) + bool(failure) :]
            if left and len(playing):
                outcomes = self._play_again(host, playing, actions[ends[playing] - left])
                digests, going = outcomes.digests(digests), ~(outcomes.terminated | outcomes.truncated)
                if not going.all():
                    problems |= dict.fromkeys(playing[~going].tolist(), NOT_THE_SAME)
                    playing, digests = playing[going], list(compress(digests, going))
        self._link.heartbeat.set_rebuilt(self._rebuilt_steps)
        found = zip(playing.tolist(), digests, strict=True)
        return problems | {env: NOT_THE_SAME for env, digest in found if digest != episodes.digests[env]}

    def _play_again(self, host: int, envs: np.ndarray, actions: np.ndarray) -> Outcomes:
        self._link.check_stop()
        outcomes = Outcomes(*self._call(host, "step_many", envs - host * self._per_host, actions))
        self._stacks.push(envs, outcomes.observations)
        self.listener.played_again(envs, actions, outcomes)
        return outcomes

    def _note_rebuilt(self, env: int, steps: int) -> None:
        self._rebuilt_steps += steps - self._rebuilt.pop(env, 0)
        if steps:
            self._rebuilt[env] = steps

    def _cut(self, env: int, problem: str | None) -> None:
        self.listener.cut(self._end(env, self._episodes.carries[env]), problem)

    def _end(self, env: int, lasting: object) -> EndedEpisode:
        self._past, self.is_ready = hash((self._past, self._episodes.digests[env])), False
        if env in self._rebuilt:
            self._note_rebuilt(env, 0)
            self._link.heartbeat.set_rebuilt(self._rebuilt_steps)
        return self._episodes.end(env, lasting)
