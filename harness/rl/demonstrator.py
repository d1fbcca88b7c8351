"""Lets the user's own controller play a run's first steps, in the env's own units."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.data import changes
from harness.data.changes import Changes
from harness.data.units import Units
from harness.envs.code import find
from harness.envs.spec import MASK, Interface
from harness.errors import EnvFault, Refused
from harness.job import Job
from harness.job.collector import DEMONSTRATOR_RETURN
from harness.job.probe import Probe
from harness.job.replay import Replay
from harness.replay.observations import Observation
from harness.util import streams

CLIPPED = "demonstrator/clipped"
REHEARSED_TURNS = 4  # The rest of a rehearsed restart is the agent's.
SHARED_STATE = (
    "train.demonstrator gave two actions for one observation, and all envs share that function. If it "
    "remembers earlier steps, make it a class with __call__, so that each env gets its own."
)


class Controllers:
    """Each env's controller. A checkpoint holds all that they reach."""

    def __init__(self, each: list[Any]) -> None:
        self.each = each


class Demonstrator:
    """Plays with a function, or with a copy of a class or a callable object for each env.

    At each episode's start, such a copy is told to `reset()`, or is made anew if it has no such method.
    """

    METRICS = (DEMONSTRATOR_RETURN, CLIPPED)

    def __init__(self, run: Job, replay: Replay) -> None:
        config = run.config
        assert config.train.demonstrator
        pool = run.collector().pool
        self.steps = config.train.demonstrator_steps  # It plays each turn that begins before this step.
        self._run = run
        self._pool = pool
        self._replay = replay
        self._named = f"train.demonstrator={config.train.demonstrator}"
        interface = Interface.model_validate(pool.description["interface"])
        changes.require_fit_for_demonstrator(Changes.of(config.env, interface), config.env)
        self._units = Units(pool.spec, interface, scales_actions=True)
        self._original = find("train.demonstrator", config.train.demonstrator)
        self._is_function = inspect.isroutine(self._original)
        if inspect.ismethod(self._original):  # Its object has the state, and a deep copy copies that too.
            self._is_function = False
        if inspect.isclass(self._original):
            self._require_call(self._original, "with no arguments")
        self.controllers = Controllers([self._make() for _ in range(config.train.total_envs)])
        first = self.controllers.each[0]
        self._takes_mask = MASK in pool.spec.observation and _accepts(first, None, action_mask=None)
        if not self._takes_mask:
            self._require_call(first, "with one argument, the observation", None)

    def play(self, try_agent: Callable[[], object]) -> np.ndarray:
        """Returns each env's next action in the agent's form. Only the probe calls `try_agent`."""
        probe = self._run.probe
        if probe:  # It tries the agent too, whose actions no env takes.
            try_agent()
        self._begin_episodes(self._replay.beginning())
        actions, clipped_share = self._act(self._pool.observations)
        self._run.log({CLIPPED: clipped_share})
        if probe:
            self._serve_probe(probe, clipped_share)
        return actions

    def _serve_probe(self, probe: Probe, clipped_share: float) -> None:
        """Adds its notes to the plan, and stops playing for good early in the rehearsal."""
        step = self._run.step
        if probe.is_rehearsing:
            self.steps = min(self.steps, step + REHEARSED_TURNS * len(self.controllers.each))
        if clipped_share:
            probe.note(f"train.demonstrator's actions are clipped to {self._pool.spec.actions.space}.")
        if not step and self._shares_state(self._pool.observations):
            probe.note(SHARED_STATE)

    def _begin_episodes(self, envs: np.ndarray) -> None:
        if self._is_function:
            return
        for env in envs.tolist():
            controller = self.controllers.each[env]
            owner = getattr(controller, "__self__", controller)
            if hasattr(owner, "reset"):
                owner.reset()
            else:
                self.controllers.each[env] = self._make()

    def _act(self, stacks: Observation) -> tuple[np.ndarray, float]:
        """Returns each env's action in the agent's form, and the share of them that had to be clipped."""
        actions = []
        clipped = 0
        for env, controller in enumerate(self.controllers.each):
            seen = {name: part[env : env + 1, -1] for name, part in stacks.items()}
            given = self._ask(controller, seen)
            try:
                arrays = self._units.arrays_of(given)
                action = self._units.read_actions(arrays)
                if MASK in seen and not self._units.spec.actions.are_allowed(action, seen[MASK]).all():
                    raise EnvFault("the mask forbids it. To see the mask, take an argument `action_mask`")
            except EnvFault as fault:
                raise Refused(f"{self._named} returned {given!r:.200}: {fault}.") from None
            actions.append(action)
            clipped += int(self._units.are_outside(arrays).sum())
        return np.concatenate(actions), clipped / len(actions)

    def _shares_state(self, stacks: Observation) -> bool:
        """Says whether several envs play with one function that seems to remember its earlier calls."""
        if not self._is_function or len(self.controllers.each) == 1:
            return False
        answers = []
        for _ in range(2):
            with streams.borrowed():
                streams.OWN.seed(0)
                actions, _ = self._act(stacks)
                answers.append(actions)
        return not np.array_equal(answers[0], answers[1])

    def _ask(self, controller: Any, seen: Observation) -> Any:
        own = {name: part[0].copy() for name, part in self._units.write_observations(seen).items()}
        observation = self._units.nested_observation(own)
        if MASK in own and isinstance(observation, dict):
            observation[MASK] = own[MASK]
        if self._takes_mask:
            return controller(observation, action_mask=own[MASK])
        return controller(observation)

    def _make(self) -> Any:
        if inspect.isclass(self._original):
            return self._original()
        return copy.deepcopy(self._original)

    def _require_call(self, target: Any, how: str, *arguments: Any) -> None:
        if not _accepts(target, *arguments):
            raise Refused(
                f"{self._named} cannot be called {how}. It must be a function of the observation, or a "
                "class that takes no arguments and has __call__(self, observation)."
            )


def _accepts(target: Any, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(target).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # What is written in C may have no signature.
        return not keywords
    return True
