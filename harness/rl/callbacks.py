"""Code that follows a run from inside its loop, and the two stops that are shipped."""

import inspect
import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt, ValidationError, validate_call

from harness.envs.code import find
from harness.envs.episodes import EndedEpisode
from harness.errors import Refused
from harness.job import Job, Stateful
from harness.job.collector import Transition
from harness.rl.agent import Agent, Metrics
from harness.storage.scoring import cut_words


@dataclass(frozen=True)
class Evaluation:
    """An evaluation in which no episode failed. One with a failure has no score, and reaches no callback."""

    mean_return: float
    returns: list[float]
    lengths: list[int]
    cut_at: int | None = None  # the step at which its episodes were cut, if any was
    conditions: str = ""  # It changes when a resume changes the episodes, so that scores cannot be compared.


class Callback(Stateful):
    """Every attribute is saved in each checkpoint. `self.run` can `log()`, and can `finish()` the run.

    After a restart, the steps since the last checkpoint are run again, and so are their callbacks.
    """

    run: Job
    agent: Agent

    def on_start(self) -> None:
        """At every start, once the state is restored."""

    def on_step(self, transition: Transition) -> None:
        """After each step of all the envs, before any update."""

    def on_episode(self, episode: EndedEpisode) -> None: ...

    def on_update(self, metrics: Metrics) -> None: ...

    def on_evaluation(self, evaluation: Evaluation) -> None: ...

    def on_end(self) -> None:
        """When the run is done, after its last checkpoint. Not after a stop or a failure."""


class StopAtReturn(Callback):
    """Ends the run once an evaluation's mean return, or that of the last training `episodes`, is `target`."""

    @validate_call
    def __init__(
        self,
        target: float,
        on: Literal["evaluation", "training"] = "evaluation",
        episodes: PositiveInt | None = None,
    ) -> None:
        if episodes and on == "evaluation":
            raise Refused(
                "StopAtReturn takes `episodes` with on=training. For evaluations, set eval.episodes."
            )
        self.target, self.on, self.recent = target, on, deque[float](maxlen=episodes or 20)

    def on_start(self) -> None:
        if self.on == "evaluation":
            _require_evaluation(self)

    def on_episode(self, episode: EndedEpisode) -> None:
        self.recent.append(episode.total_reward)
        if self.on == "training" and len(self.recent) == self.recent.maxlen:
            self._judge(statistics.fmean(self.recent))

    def on_evaluation(self, evaluation: Evaluation) -> None:
        if self.on == "evaluation":
            self._judge(evaluation.mean_return, evaluation.cut_at)

    def _judge(self, mean_return: float, cut_at: int | None = None) -> None:
        if mean_return >= self.target:
            shown = _shown(mean_return, cut_at)
            self.run.finish(f"The {self.on} return, {shown}, has reached the target of {self.target:g}.")


class StopWithoutImprovement(Callback):
    """Ends the run once `patience` evaluations in a row have not beaten the best by more than `min_gain`."""

    @validate_call
    def __init__(self, patience: PositiveInt = 5, min_gain: float = 0.0, after_steps: int = 0) -> None:
        self.patience, self.min_gain, self.after_steps = patience, min_gain, after_steps
        self.best, self.misses = -math.inf, 0
        self.conditions = ""  # under which `best` was scored

    def on_start(self) -> None:
        _require_evaluation(self)

    def on_evaluation(self, evaluation: Evaluation) -> None:
        conditions = evaluation.conditions
        if evaluation.cut_at and not self.run.config.eval.max_steps:
            conditions += " endless"  # Whole episodes may be longer than these, and so no match for them.
        if conditions != self.conditions:
            self.conditions = conditions
            self.best = -math.inf
        if evaluation.mean_return > self.best + self.min_gain:
            self.best, self.misses = evaluation.mean_return, 0
        elif self.run.step > self.after_steps:
            self.misses += 1
        if self.misses >= self.patience:
            shown = _shown(self.best, evaluation.cut_at)
            self.run.finish(f"{self.misses} evaluations in a row did not improve on {shown}.")


def make(entry: dict[str, Any], run: Job, agent: Agent) -> Callback:
    arguments = dict(entry)
    kind = find("callbacks", name := arguments.pop("_target_"))
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise Refused(f"callbacks: {name} must be a subclass of harness.rl.Callback.")
    hooks = [each for each in vars(Callback) if each.startswith("on_")]
    if odd := [
        each
        for each in dir(kind)
        if each.startswith("on_") and each not in hooks and callable(getattr(kind, each))
    ]:
        raise Refused(f"callbacks: {name}.{odd[0]} would never be called. The hooks are {', '.join(hooks)}.")
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise Refused(f"callbacks: {name}{inspect.signature(kind)}: {error}.") from None
    try:
        callback = kind(**arguments)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"callbacks: {name}, {first['loc'][0]}={first['input']}: {first['msg']}.") from None
    if taken := sorted({"run", "agent"} & set(vars(callback))):
        raise Refused(f"callbacks: {name} sets self.{taken[0]}, which the harness sets. Use another name.")
    callback.run, callback.agent = run, agent
    callback.leave_out("run", "agent")
    return callback


def _shown(mean_return: float, cut_at: int | None) -> str:
    return f"{mean_return:g} ({cut_words(cut_at)})" if cut_at else f"{mean_return:g}"


def _require_evaluation(callback: Callback) -> None:
    if not callback.run.config.eval_every_steps:
        raise Refused(
            f"{type(callback).__name__} goes by evaluations, and there are none. Set eval.every_steps."
        )
