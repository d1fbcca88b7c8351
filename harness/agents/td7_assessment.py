"""TD7's policy checkpoints: whether a policy's worst episode is at least as good as the checkpoint's was."""

from enum import Enum, auto

# When an assessment gets more episodes, its worst is likely to be worse. So the mark drops by this share.
ALLOWANCE = 0.1


class Verdict(Enum):
    UNDER_WAY = auto()  # The policy must stay as it is.
    BETTER = auto()
    WORSE = auto()
    UNKNOWN = auto()


class Assessment:
    """Follows the first episodes that begin under one policy. Each verdict starts the next assessment.

    With several envs, the first episodes to end would be the short ones, and so no fair sample.
    """

    def __init__(self) -> None:
        self.best_return: float | None = None  # of the checkpoint's worst episode
        self.episodes = 1
        self.task = 0
        self.returns: list[float] = []
        self.envs: list[int] = []  # those whose present episodes count
        self.waited_steps = 0

    def set_terms(self, episodes: int, task: int) -> None:
        """Sets how many episodes an assessment has. A return in another `task` is no mark for this one."""
        if task != self.task:
            self.give_up()
        elif episodes > self.episodes and self.best_return is not None:
            self.best_return -= ALLOWANCE * abs(self.best_return)
        self.episodes = episodes
        self.task = task

    def follow(self, ended: list[tuple[int, float]], most_steps: int) -> Verdict:
        """Takes one step of all envs, with the env and the return of each episode that it has ended.

        It gives up after waiting for an episode's end for more than `most_steps`.
        """
        self.waited_steps += 1
        for env, total_reward in ended:
            if env in self.envs:
                self.envs.remove(env)
                self.returns.append(total_reward)
                self.waited_steps = 0
        verdict = self._decide(most_steps)
        for env, _ in ended:
            if len(self.returns) + len(self.envs) < self.episodes:
                self.envs.append(env)
                self.waited_steps = 0
        return verdict

    def give_up(self) -> Verdict:
        """Forgets the mark, since the checkpoint will be a policy whose return is not known."""
        self.best_return = None
        return self._end(Verdict.UNKNOWN)

    def _decide(self, most_steps: int) -> Verdict:
        if self.returns and self.best_return is not None and min(self.returns) < self.best_return:
            return self._end(Verdict.WORSE)
        if len(self.returns) >= self.episodes:
            self.best_return = min(self.returns)
            return self._end(Verdict.BETTER)
        if self.waited_steps > most_steps:
            return self.give_up()
        return Verdict.UNDER_WAY

    def _end(self, verdict: Verdict) -> Verdict:
        self.returns = []
        self.envs = []
        self.waited_steps = 0
        return verdict
