"""Runs an agent's functions of tensors through the compiler, or eagerly once that has refused one."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from harness.compiler.history import History
from harness.compiler.sources import NotCompiled
from harness.errors import Refused
from harness.kernels import library
from harness.util.trees import State

if TYPE_CHECKING:
    from harness.compiler.calls import Calls

T = TypeVar("T")

LEARNING = "learning"
ACTING = "acting"
EAGER = "RLlib's module and loss in torch"


class Traces:
    """A refusal holds for the rest of the run. It comes at the same call whatever restarts there are.

    `why_eager` turns the compiler off. `required_by` names the setting, if one forbids running eagerly.
    """

    def __init__(
        self, why_eager: str | None, required_by: str | None = None, *, is_on_gpu: bool = False
    ) -> None:
        self.refusals: dict[str, str] = {}  # for learning and for acting
        self._why_eager = why_eager
        self._required_by = required_by
        self._is_on_gpu = is_on_gpu
        self._calls: dict[str, Calls] = {}  # by the function's name
        self._histories: dict[str, History] = {}

    def is_compiled(self, purpose: str) -> bool:
        return not self._why_eager and (bool(self._required_by) or purpose not in self.refusals)

    def call(self, purpose: str, name: str, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a plain function, whose state must be among its arguments. No other may have its `name`."""
        if not self.is_compiled(purpose):
            return function(*arguments)
        if name not in self._calls:
            from harness.compiler.calls import Calls  # Most runs trace nothing, and need not import it.

            self._calls[name] = Calls(self._histories.setdefault(name, History()))
        try:
            returned = self._calls[name].call(function, arguments, {})
        except NotCompiled as refusal:
            self._refuse(purpose, str(refusal).rstrip("."))
        else:
            objection = self._histories[name].objection
            if objection:
                self._refuse(purpose, f"{name} is not worth compiling: {objection}")
            return returned
        return function(*arguments)

    def describe(self) -> str:
        """Returns what is compiled so far, and why the rest is not."""
        if self._why_eager:
            return f"{EAGER}, since {self._why_eager}"
        if not self.is_compiled(LEARNING):
            return f"{EAGER}, since {self.refusals[LEARNING]}"
        how = "run as CUDA graphs" if self._is_on_gpu else f"compiled for {library.instructions()}"
        traced = f"traced from RLlib's module and loss, and {how}"
        if not self.is_compiled(ACTING):
            return f"{traced}. Acting is in torch, since {self.refusals[ACTING]}"
        return traced

    def save(self) -> State:
        histories = {name: history.save() for name, history in self._histories.items()}
        return {"refusals": dict(self.refusals), "histories": histories}

    def load(self, state: State) -> None:
        self.refusals = dict(state["refusals"])
        for name, pairs in state["histories"].items():
            self._histories.setdefault(name, History()).load(pairs)

    def _refuse(self, purpose: str, reason: str) -> None:
        if self._required_by:
            raise Refused(f"{self._required_by} is true, but {reason}. With auto, it would run in torch.")
        self.refusals[purpose] = reason
        print(f"The agent's {purpose} runs in torch from now on, since {reason}.", file=sys.stderr)
