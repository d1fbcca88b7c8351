"""Refuses what a function does besides torch, and a program would not do again: draws, clocks and output."""

import os
import random
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
from torch.utils import _pytree

from harness.compiler import places, sources
from harness.compiler.recorder import BRANCH, Recorder
from harness.compiler.sources import Code, NotCompiled
from harness.util.imports import without_collection

OUTSIDE = "It would happen only once. Do it outside the compiled function."
DRAW_IN_TORCH = "Draw with torch, or draw outside the compiled function and pass the numbers in."
READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
# Each function in C by its module or class, and its name. None stands for all of them.
REFUSED = {
    "time": (None, OUTSIDE),
    "datetime": ({"now", "utcnow", "today"}, OUTSIDE),
    "builtins": ({"print", "input"}, OUTSIDE),
    "io": ({"open"}, OUTSIDE),
    "_io": ({"open"}, OUTSIDE),
    "TextIOWrapper": ({"write", "read", "readline"}, OUTSIDE),
    "posix": (None, OUTSIDE),
    "nt": (None, OUTSIDE),
    "Random": (None, DRAW_IN_TORCH),
    "Generator": ({"manual_seed", "seed", "set_state", "get_state"}, OUTSIDE),
    "Tensor": ({"numpy", "tolist"}, BRANCH),
}


@contextmanager
def refusing_effects(recorder: Recorder, search: places.Search, run: Code) -> Iterator[None]:
    """Watches the calls of functions in C, and compares the states of NumPy's generators afterwards.

    `run` gets the user's code that runs meanwhile.
    """

    # What an import or a signal's handler does is no part of the function, and neither is a collection.
    handlers = _signal_handlers()
    interruptions = 0

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        nonlocal interruptions
        code = frame.f_code
        if event in ("call", "return") and (code.co_name == "_find_and_load" or id(code) in handlers):
            interruptions += 1 if event == "call" else -1
        if interruptions:
            return
        if event == "call" and not sources.is_library(frame.f_globals.get("__name__")):
            run[code] = frame.f_globals
        if event == "call" and code is READS_ENVIRONMENT and _is_users_call(frame, "os"):
            recorder.refuse("os.environ", OUTSIDE)
        if event != "c_call":
            return
        owner = function.__module__ or function.__qualname__.partition(".")[0]
        names, remedy = REFUSED.get(owner, ((), ""))
        if (names is None or function.__name__ in names) and _is_users_call(frame, owner):
            recorder.refuse(f"{owner}.{function.__name__}()".removeprefix("builtins."), remedy)

    generators = {path: each for path, each in search.objects if isinstance(each, places.GENERATORS)}
    generators["numpy.random"] = np.random.mtrand._rand
    states = {path: _state(each) for path, each in generators.items()}
    profiler = sys.getprofile()
    with without_collection():
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            if profiler and hasattr(profiler, "enable"):  # as cProfile's has, which is no function
                profiler.enable()
            else:
                sys.setprofile(profiler)
    for path, generator in generators.items():
        if _state(generator) != states[path] and not recorder.refusal:
            raise NotCompiled(f"A draw from {path} cannot be compiled. {DRAW_IN_TORCH}")


def _signal_handlers() -> set[int]:
    """Returns the id of each handler's code."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(each, "func", each) for each in handlers]  # It may be a partial.
    return {id(getattr(each, "__code__", None)) for each in functions}


def _is_users_call(frame: FrameType | None, owner: str) -> bool:
    """Says whether the user's code makes this call, and not torch or a warning."""
    if owner == "Tensor":
        return bool(frame and not sources.is_library(frame.f_globals.get("__name__")))
    is_direct = True
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module in ("warnings", "harness.compiler.optimizers"):
            return False
        if module.startswith("torch") and is_direct and owner != "Generator":
            return False
        if module == "harness.compiler.tracing":
            return not is_direct
        is_direct = is_direct and sources.is_library(module)
        frame = frame.f_back
    return False


def _state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = (
        generator.bit_generator.state
        if isinstance(generator, np.random.Generator)
        else generator.get_state(False)
    )
    return [np.asarray(each).tolist() for each in _pytree.tree_leaves(state)]
