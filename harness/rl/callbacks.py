"""Code that follows a run from inside its loop, and the two stops that are shipped.

A hook is a method of `Callback` whose name begins with `on_`, and one call of `Loop._tell` where it happens.
"""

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
    """Follows a run by the hooks that a subclass overrides. `self.run` can `log()` and `finish()`.

    Every attribute is saved in each checkpoint. After a restart, the steps since the last checkpoint are run
    again, and so are their callbacks.
    """

    run: Job
    agent: Agent

    def on_start(self) -> None:
        """Is called at every start, once the state is restored."""

    def on_step(self, transition: Transition) -> None:
        """Is called with the `transition` of each step of all the envs, before any update."""

    def on_episode(self, episode: EndedEpisode) -> None:
        """Is called with each training `episode` that ends, after `on_step`."""

    def on_update(self, metrics: Metrics) -> None:
        """Is called after each update, with the `metrics` that the agent gave for it."""

    def on_evaluation(self, evaluation: Evaluation) -> None:
        """Is called with each `evaluation` in which no episode failed."""

    def on_end(self) -> None:
        """Is called when the run is done, after its last checkpoint, and not after a stop or a failure."""


class StopAtReturn(Callback):
    """Ends the run once a mean return reaches `target`.

    `on` says which: that of an "evaluation", or that of the last `episodes` (20) of "training".
    """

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
        self.target = target
        self.on = on
        self.recent = deque[float](maxlen=episodes or 20)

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
    """Ends the run once `patience` evaluations in a row have not beaten the best by more than `min_gain`.

    Those up to the step `after_steps` do not count against it.
    """

    @validate_call
    def __init__(self, patience: PositiveInt = 5, min_gain: float = 0.0, after_steps: int = 0) -> None:
        self.patience = patience
        self.min_gain = min_gain
        self.after_steps = after_steps
        self.best = -math.inf
        self.misses = 0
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
            self.best = evaluation.mean_return
            self.misses = 0
        elif self.run.step > self.after_steps:
            self.misses += 1
        if self.misses >= self.patience:
            shown = _shown(self.best, evaluation.cut_at)
            self.run.finish(f"{self.misses} evaluations in a row did not improve on {shown}.")


def overrides(callback: Callback, hook: str) -> bool:
    """Says whether a callback has code of its own for the hook of this name."""
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)


def make(entry: dict[str, Any], run: Job, agent: Agent) -> Callback:
    """Returns the callback that an entry of the config's `callbacks` describes."""
    arguments = dict(entry)
    name = arguments.pop("_target_")
    kind = find("callbacks", name)
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise Refused(f"callbacks: {name} must be a subclass of harness.rl.Callback.")
    _require_known_hooks(name, kind)
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise Refused(f"callbacks: {name}{inspect.signature(kind)}: {error}.") from None
    try:
        callback = kind(**arguments)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"callbacks: {name}, {first['loc'][0]}={first['input']}: {first['msg']}.") from None
    for attribute in ("agent", "run"):
        if attribute in vars(callback):
            raise Refused(
                f"callbacks: {name} sets self.{attribute}, which the harness sets. Use another name."
            )
    callback.run = run
    callback.agent = agent
    callback.leave_out("run", "agent")
    return callback


def _require_known_hooks(name: str, kind: type[Callback]) -> None:
    hooks = [each for each in vars(Callback) if each.startswith("on_")]
    for method in dir(kind):
        if method.startswith("on_") and method not in hooks and callable(getattr(kind, method)):
            raise Refused(
                f"callbacks: {name}.{method} would never be called. The hooks are {', '.join(hooks)}."
            )


def _shown(mean_return: float, cut_at: int | None) -> str:
    if cut_at:
        return f"{mean_return:g} ({cut_words(cut_at)})"
    return f"{mean_return:g}"


def _require_evaluation(callback: Callback) -> None:
    if not callback.run.config.eval_every_steps:
        raise Refused(
            f"{type(callback).__name__} goes by evaluations, and there are none. Set eval.every_steps."
        )
