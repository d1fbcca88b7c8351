"""Runs an agent's functions of tensors through the compiler, or eagerly once that has refused one."""

from collections.abc import Callable
from typing import Any, TypeVar

from harness.compiler import compiled
from harness.compiler.sources import NotCompiled
from harness.errors import Refused
from harness.kernels import library

T = TypeVar("T")

LEARNING = "learning"
ACTING = "acting"
EAGER = "RLlib's module and loss in torch"


class Traces:
    """A refusal holds for the rest of the run, and each checkpoint has it.

    `why_eager` turns the compiler off. `required_by` names the setting, if one forbids running eagerly.
    """

    def __init__(self, why_eager: str | None, required_by: str | None = None) -> None:
        self.refusals: dict[str, str] = {}  # for learning and for acting
        self._why_eager = why_eager
        self._required_by = required_by
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def is_compiled(self, purpose: str) -> bool:
        return not self._why_eager and (bool(self._required_by) or purpose not in self.refusals)

    def call(self, purpose: str, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a plain function. All that it reads must be among the arguments."""
        if not self.is_compiled(purpose):
            return function(*arguments)
        if function not in self._compiled:
            self._compiled[function] = compiled(function)
        try:
            return self._compiled[function](*arguments)
        except NotCompiled as refusal:
            if self._required_by:
                raise Refused(f"{refusal} Or set {self._required_by}=auto.") from None
            self.refusals[purpose] = str(refusal).rstrip(".")
        return function(*arguments)

    def describe(self) -> str:
        """Returns what is compiled so far, and why the rest is not."""
        if self._why_eager:
            return f"{EAGER}, since {self._why_eager}"
        traced = f"traced from RLlib's module and loss, and compiled for {library.instructions()}"
        if not self.is_compiled(LEARNING):
            return f"{EAGER}, since {self.refusals[LEARNING]}"
        if not self.is_compiled(ACTING):
            return f"{traced}. Acting is in torch, since {self.refusals[ACTING]}"
        return traced
