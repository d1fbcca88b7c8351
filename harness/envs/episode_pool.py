"""The pool for envs whose episodes each follow from a seed and actions, and are rebuilt from those."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from harness.config.schema import MAX_TIMED_ENVS, Config
from harness.envs import calls
from harness.envs.episodes import EndedEpisode, Episodes
from harness.envs.lasting import carry
from harness.envs.lasting.losses import Losses
from harness.envs.outcomes import Outcome, Outcomes, first_digests
from harness.envs.pool import KEPT_DYING, NOT_THE_SAME, EnvPool, Step
from harness.envs.saved_states import SavedState, Saving
from harness.envs.transport.clients import HostClient, Lost
from harness.errors import EnvFault, Refused
from harness.replay.observations import Observation
from harness.util import seeds, trees
from harness.util.trees import State
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import PoolTask

MOST_SKIPS_IN_A_ROW = 20  # besides one for each env


class EpisodePool(EnvPool):
    """Steps envs that reset one by one, and rebuilds each episode from its seed and actions.

    If the env can save its state, a long episode is rebuilt from that. See `saving_pool.py`.
    """

    def __init__(self, config: Config, clients: Sequence[HostClient], link: Link[PoolTask]) -> None:
        super().__init__(config, clients, link)
        self._episodes = Episodes(config.train.total_envs, config.env.max_rebuild_steps)
        self._begun = 0  # how many seeds have been used
        self._past = 0  # a digest of all the episodes that have ended
        self._skips_in_a_row = 0
        self._rebuilt: dict[int, int] = {}  # for each env, the steps of its episode that were played again
        self._rebuilt_steps = 0  # their sum
        self._is_new = False  # whether the last call made an env
        self._losses = Losses()
        self._saving = Saving(config)
        self._can_save = False  # whether the env saves the state of a long episode
        self._time_limit: int | None = None  # of an episode

    def truncate(self) -> None:
        envs = list(filter(self._episodes.length, range(self._config.train.total_envs)))
        found = {env: carry.found_in(self._call_env(env, "end_episode")) for env in envs}
        for env in filter(self._episodes.length, envs):
            lasting = carry.with_found(self._episodes.carries[env], found[env])
            self.listener.cut(self._end(env, lasting), None)

    def call_envs(
        self,
        envs: Sequence[int],
        kind: calls.Kind,
        name: str,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if self._config.env.vector:
            raise Refused(f"The envs' {name} is out of reach inside a vector env. Set env.vector=false.")
        call = calls.Call(kind, name, tuple(arguments), dict(keywords or {})).packed()
        answers = [self._do_call(env, call, is_read_only=kind in calls.READ_ONLY) for env in envs]
        return list(map(calls.value_of, trees.copy(answers)))

    def fingerprint(self) -> int:
        return hash((self._past, *self._episodes.digests_under_way()))

    def statistics(self) -> State:
        return carry.statistics(self._episodes.carries[0])

    def lasting_state(self) -> Any:
        return self._episodes.carries[0]

    def save(self) -> State:
        return {
            "begun": self._begun,
            "past": self._past,
            "episodes": self._episodes.save(),
            "harmless": self._losses.harmless,
            "saving": self._saving.save(),
        }

    def load(self, state: State) -> None:
        self._begun = state["begun"]
        self._past = state["past"]
        self._episodes.load(state["episodes"])
        self._losses.harmless = state["harmless"]
        self._saving.load(state["saving"])

    def _do_call(self, env: int, call: bytes, *, is_read_only: bool) -> calls.Answer:
        """Does a script's call on one env, and keeps it for a restart.

        A call in an episode is played again with it. One before a reset is part of the env's carry.
        """
        host, slot = divmod(env, self._per_host)
        while True:
            answer = self._call_env(env, "call", call)
            if is_read_only:
                return answer
            if env not in self._episodes.waiting:
                self._episodes.note_call(env, call)
                return answer
            try:
                self._episodes.carries[env] = self._call(host, "end_episode", slot)
                return answer
            except Lost as loss:
                self.recover(host, loss)

    def _call_env(self, env: int, method: str, *arguments: Any) -> Any:
        """Calls a host's method for one env, which is first brought to where its episode stands."""
        host, slot = divmod(env, self._per_host)
        while True:
            try:
                if not self._up[host]:
                    self._stacks.detach()
                    self._bring_up(host)
                    self._up[host] = True
                return self._call(host, method, slot, *arguments)
            except Lost as loss:
                self.recover(host, loss)

    def _request_step(self, host: int, actions: np.ndarray) -> None:
        self._clients[host].request("step_many", self._slots, actions)

    def _result(self, host: int) -> Outcomes:
        reply = self._clients[host].result()  # Over a wire, it is a plain tuple.
        return reply if type(reply) is Outcomes else Outcomes(*reply)

    def _receive_step(self, host: int, all_actions: np.ndarray) -> Outcomes:
        outcomes = self._result(host)
        if outcomes.failures:
            for slot, failure in sorted(outcomes.failures.items()):
                env = host * self._per_host + slot
                outcomes.put(slot, self._try_again(host, env, all_actions[env], failure))
        return outcomes

    def _advance(self, actions: np.ndarray, replies: list[Outcomes]) -> Step:
        outcomes = Outcomes.joined(replies)
        ended = []
        before = self._stacks.push_all(outcomes.observations)
        self._episodes.advance(actions, outcomes)
        if self._episodes.steps >= self._saving.due_step:
            self.is_ready = False
        # Looking for a byte is faster than any().
        if 1 in outcomes.terminated.tobytes() or 1 in outcomes.truncated.tobytes():
            for env in (outcomes.terminated | outcomes.truncated).nonzero()[0].tolist():
                self._count_end(self._episodes.seeds[env], outcomes.failures.get(env))
                ended.append(self._end(env, outcomes.carries.get(env)))
        return Step(before, self._stacks.observations, outcomes, ended)

    def _try_again(self, host: int, env: int, action: np.ndarray, failure: str) -> Outcome:
        """Repeats a failed step in a new env, so that only what always fails is skipped.

        A step that fails again becomes a truncation.
        """
        self._stacks.detach()
        before = self._stacks.observations
        slot = env % self._per_host
        self._stacks.detach()
        self._restore_found(host, [env])
        problems = self._rebuild(host, [env])
        if not problems:
            outcome = Outcome(*self._call(host, "step", slot, action))
            if not outcome.failure:
                return outcome
        self._require_few_skips(failure)
        self._stacks.observations = before
        last = {name: stacks[env, -1] for name, stacks in before.items()}
        return Outcome(last, truncated=True, carry=self._episodes.carries[env], info={}, failure=failure)

    def _require_few_skips(self, failure: str) -> None:
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW + self._config.train.total_envs:
            raise EnvFault(
                f"The env failed in {self._skips_in_a_row} episodes in a row, so no more "
                f"are skipped: {failure}"
            )

    def _count_end(self, seed: int | None, failure: str | None) -> None:
        if failure:
            self._skips_in_a_row += 1
            self.listener.skipped(seed or 0, failure)
        else:
            self._skips_in_a_row = 0

    def _bring_up(self, host: int) -> None:
        episodes = self._episodes
        envs = range(host * self._per_host, (host + 1) * self._per_host)
        records = [carry.found_in(episodes.carries[env]) for env in envs]
        losses = self._losses.of_shared_state(records, partial(self._call, host, "find_harmless"))
        for slot, env in enumerate(envs):
            self._link.check_stop()
            description = self._make(host, slot)
            if episodes.carries[env] is None:
                episodes.carries[env] = description["carry"]
            self._can_save = description["saves_episodes"]
            self._time_limit = description["time_limit"]
        self._is_new = True
        under_way = [env for env in envs if env not in episodes.waiting]
        problems = {}
        if self._is_told_to_cut():
            problems = dict.fromkeys(filter(episodes.length, under_way), KEPT_DYING)
            if self._can_save:
                self._saving.give_up(KEPT_DYING)
            losses += self._losses.of_giving_up(records)
            for env in envs:  # The env may be dying of that very state.
                episodes.carries[env] = carry.with_found(episodes.carries[env], None)
        if losses:
            self.listener.lost_state(losses)
        self._restore_found(host, envs)
        problems |= self._rebuild(host, [env for env in under_way if env not in problems])
        for env in sorted(problems):
            self._cut(env, problems[env])

    def _restore_found(self, host: int, envs: Sequence[int]) -> None:
        for env in envs:
            found = carry.found_in(self._episodes.carries[env])
            if not found:
                continue
            self._link.check_stop()
            self._link.heartbeat.set_rebuilt(self._rebuilt_steps, under_way=True)
            losses = self._call(host, "restore_found", env % self._per_host, found)
            if losses:
                self.listener.lost_state(losses)
        self._link.heartbeat.set_rebuilt(self._rebuilt_steps)

    def _begin_episodes(self, host: int) -> None:
        envs = sorted(env for env in self._episodes.waiting if env // self._per_host == host)
        has_failed = False  # whether the next seed has, once
        while envs:
            indices = range(self._begun, self._begun + min(len(envs), MAX_TIMED_ENVS))
            episode_seeds = [seeds.derive(self._config.seed, seeds.Stream.EPISODES, each) for each in indices]
            done, seen, failure = self._reset(host, envs, episode_seeds)
            count = len(done)
            if count:
                first_number = self._begun + 1
                self._episodes.begin(envs[:count], first_number, episode_seeds, seen)
                self.listener.began(done, range(first_number, first_number + count), seen, again=False)
                envs = envs[count:]
                self._begun += count
                has_failed = False
            if failure and has_failed:  # This seed has failed twice, so it is skipped.
                self._require_few_skips(failure)
                self._count_end(episode_seeds[0], failure)
                self._begun += 1
                has_failed = False
            else:
                has_failed = bool(failure)

    def _reset(
        self, host: int, envs: list[int], episode_seeds: list[Any]
    ) -> tuple[np.ndarray, Observation, str | None]:
        """Resets as many of the envs as one call takes.

        Returns those, what they see, and why the next failed. A new host's first reset is alone, since it has
        the time for a start.
        """
        envs = envs[: 1 if self._is_new else MAX_TIMED_ENVS]
        self._is_new = False
        carries = [self._episodes.carries[env] for env in envs]
        chosen = np.array(envs)
        slots = chosen - host * self._per_host if host else chosen
        seen, failure = self._call(host, "reset_many", slots, np.array(episode_seeds[: len(envs)]), carries)
        if failure:
            done = min(map(len, seen.values()), default=0)
            chosen = chosen[:done]
        if seen:
            self._stacks.begin(chosen, seen)
        return chosen, seen, failure

    def _rebuild(self, host: int, envs: list[int]) -> dict[int, str]:
        """Brings episodes back to where they stand. Returns, for each that did not come back, why not."""
        bases = {env: self._episodes.bases[env] for env in envs if env in self._episodes.bases}
        problems = self._replay(host, [env for env in envs if env not in bases], {})
        if bases:
            problems |= self._replay(host, list(bases), bases)
        return problems

    def _replay(self, host: int, envs: list[int], states: dict[int, SavedState]) -> dict[int, str]:
        """Plays episodes again: all from their seeds, or all from these `states`. Returns the problems.

        The longest begins first, so that all take their last step together, as they did the first time.
        """
        episodes = self._episodes
        problems: dict[int, str] = {}
        logs = []
        lengths = np.zeros(self._config.train.total_envs, int)
        resets_due: dict[int, list[int]] = {}  # by the steps that are left to play
        calls_due: dict[int, list[tuple[int, bytes]]] = {}  # likewise, each with its env
        for env in envs:
            log = episodes.actions(env)
            if log is None:
                problems[env] = self._too_long(env)
                continue
            length = episodes.length(env) - (states[env].length if states else 0)
            logs.append(log)
            lengths[env] = episodes.steps_to_rebuild(env)
            resets_due.setdefault(length, []).append(env)
            self._note_rebuilt(env, length)
            calls_before = states[env].calls if states else 0
            for steps_before, call in episodes.calls.get(env, [])[calls_before:]:
                calls_due.setdefault(episodes.length(env) - steps_before, []).append((env, call))
        spec = self.spec.actions
        actions = np.frombuffer(b"".join(logs), spec.dtype).reshape(-1, *spec.shape)
        ends = lengths.cumsum()  # of each env's actions, among all

        playing = np.zeros(0, int)
        digests: list[int] = []  # of the envs that are playing
        longest = max(resets_due, default=0)
        self._link.heartbeat.set_rebuilt(self._rebuilt_steps, under_way=longest > 0)
        for left in range(longest, -1, -1):
            if left in resets_due:
                if states:
                    begun = self._load_states(host, {env: states[env] for env in resets_due[left]}, problems)
                    begun_digests = [states[env].digest for env in begun]
                else:
                    begun, begun_digests = self._begin_again(host, resets_due[left], problems)
                playing = np.append(playing, np.array(begun, int))
                digests += begun_digests
            for env, call in calls_due.get(left, ()):
                if env not in problems:
                    self._call(host, "call", env % self._per_host, call)
            if left and len(playing):
                played = actions[ends[playing] - left]
                outcomes = self._play_again(host, playing, played)
                if not states:  # Else the listener has either heard of these steps, or missed the first ones.
                    self.listener.played_again(playing, played, outcomes)
                digests = outcomes.digests(digests)
                going = ~(outcomes.terminated | outcomes.truncated)
                if not going.all():
                    problems |= dict.fromkeys(playing[~going].tolist(), NOT_THE_SAME)
                    playing = playing[going]
                    digests = list(compress(digests, going))
        self._link.heartbeat.set_rebuilt(self._rebuilt_steps)

        for env, digest in zip(playing.tolist(), digests, strict=True):
            if digest != episodes.digests[env]:
                problems[env] = NOT_THE_SAME
        return problems

    def _begin_again(
        self, host: int, envs: list[int], problems: dict[int, str]
    ) -> tuple[list[int], list[int]]:
        """Resets envs with the seeds of their episodes. Returns those that began, and their first digests.

        It adds each reset that fails to `problems`.
        """
        begun: list[int] = []
        digests: list[int] = []
        while envs:
            done, seen, failure = self._reset(host, envs, [self._episodes.seeds[env] for env in envs])
            if len(done):
                self.listener.began(done, [self._episodes.numbers[env] for env in done], seen, again=True)
                begun += done.tolist()
                digests += first_digests(seen)
            envs = envs[len(done) :]
            if failure:
                problems[envs[0]] = f"its reset failed with {failure}"
                envs = envs[1:]
        return begun, digests

    def _play_again(self, host: int, envs: np.ndarray, actions: np.ndarray) -> Outcomes:
        self._link.check_stop()
        outcomes = Outcomes(*self._call(host, "step_many", envs - host * self._per_host, actions))
        self._stacks.push(envs, outcomes.observations)
        return outcomes

    def _too_long(self, env: int) -> str:
        problem = f"its {self._episodes.steps_to_rebuild(env):,} steps are more than env.max_rebuild_steps"
        if self._saving.problem:
            problem += f", and {self._saving.problem}"
        return problem

    def _load_states(self, host: int, states: dict[int, SavedState], problems: dict[int, str]) -> list[int]:
        """Takes envs to these states. Returns those that got there, and adds the others to `problems`."""
        for env, state in states.items():
            slot = env % self._per_host
            self._link.check_stop()
            _, _, failure = self._reset(host, [env], [self._episodes.seeds[env]])
            if not failure:
                for _, call in self._episodes.calls.get(env, [])[: state.calls]:
                    self._call(host, "call", slot, call)
                failure = self._call(host, "load_episode", slot, state.content)
            if failure:
                problems[env] = f"loading its saved state failed with {failure}"
            self._stacks.put(env, state.frames)
        return [env for env in states if env not in problems]

    def _note_rebuilt(self, env: int, steps: int) -> None:
        self._rebuilt_steps += steps - self._rebuilt.pop(env, 0)
        if steps:
            self._rebuilt[env] = steps

    def _cut(self, env: int, problem: str | None) -> None:
        self.listener.cut(self._end(env, self._episodes.carries[env]), problem)

    def _end(self, env: int, lasting: object) -> EndedEpisode:
        self._past = hash((self._past, self._episodes.digests[env]))
        self.is_ready = False
        if env in self._rebuilt:
            self._note_rebuilt(env, 0)
            self._link.heartbeat.set_rebuilt(self._rebuilt_steps)
        return self._episodes.end(env, lasting)
