"""The global random streams of `random`, NumPy and torch, as sets that take turns in one process.

The training code has one set, `OWN`, and each env has another. So neither moves the other's draws.
"""

import ctypes
import random
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress, repeat, starmap
from operator import attrgetter, is_, itemgetter
from typing import Any, TypeVar

import numpy as np
import wrapt

from harness.errors import Refused
from harness.util.trees import State

T = TypeVar("T")

# CPython's generator is an index and 624 words, right after the object's head.
_STATE_LAYOUT = struct.Struct("=i624I")


def _memory_of(generator: random.Random, offset: int = object.__basicsize__) -> memoryview:
    """Returns the generator's state in place, for reading and writing, once it is seen to be there.

    Copying that memory takes a hundredth of the time of `getstate` and `setstate`, and sets take turns at
    every step of every env.
    """
    is_inside = offset + _STATE_LAYOUT.size <= type(generator).__basicsize__
    if sys.implementation.name == "cpython" and is_inside:
        memory = memoryview((ctypes.c_char * _STATE_LAYOUT.size).from_address(id(generator) + offset)).cast(
            "B"
        )
        index, *words = _STATE_LAYOUT.unpack(memory)
        if generator.getstate()[1] == (*words, index):
            return memory
    raise Refused(
        f"This Python ({sys.implementation.name} {sys.version.split()[0]}) does not keep the state of "
        "random.Random where the harness expects it, so envs cannot have random streams of their own. Use a "
        "version of CPython that the README names."
    )


_PYTHON: Any = random._inst
_NUMPY: Any = np.random
_PYTHON_WORDS = _memory_of(_PYTHON)
_torch_generator: Any = None
_turns: list["Streams"] = []


class Streams:
    """One set of the three global streams."""

    def __init__(self) -> None:
        self._numpy = np.random.MT19937(0)
        self._python = bytes(_PYTHON_WORDS)
        self._gauss: float | None = None
        self._torch: Any = None
        self._seed: int | None = None

    def enter(self) -> None:
        """Makes these the global streams. NumPy drops the normal draw that it may hold in reserve."""
        global _current
        if _current is not self:
            _current._keep()
            _current = self
            _PYTHON_WORDS[:] = self._python
            _PYTHON.gauss_next = self._gauss
            if _torch_generator is not None:
                self._enter_torch()
            _NUMPY.set_bit_generator(self._numpy)
        else:
            _NUMPY.set_bit_generator(_NUMPY.get_bit_generator())

    def seed(self, seed: int) -> None:
        """Enters these streams and seeds them. A torch that is imported later is seeded then."""
        self.enter()
        self._seed = seed
        self._torch = None
        random.seed(seed)
        np.random.seed(seed)
        if _torch_generator:
            self._enter_torch()

    def _keep(self) -> None:
        """Takes the state of the global streams, before another set enters."""
        self._numpy = _NUMPY.get_bit_generator()
        self._python = _PYTHON_WORDS.tobytes()
        self._gauss = _PYTHON.gauss_next
        if _torch_generator is not None:
            self._torch = _torch_generator.get_state()

    def _enter_torch(self) -> None:
        if self._torch is not None:
            _torch_generator.set_state(self._torch)
        elif self._seed is not None:
            _torch_generator.manual_seed(self._seed)


OWN = Streams()
_current = OWN


def is_own_turn() -> bool:
    """Says whether the global streams are the training code's, and not an env's."""
    return _current is OWN


def in_turns(sets: list[Streams], work: Iterator[T]) -> Iterator[T]:
    """Takes one item of `work` in each set, as `enter` would, with no Python code run between two.

    So it is a chain of iterators written in C: for each set, `zip` takes one item from each of `entering`,
    then from `work`, and then from each of `leaving`.

    It ends early if an item imports torch. Call it again for the rest.
    """

    def held(name: str) -> Iterator[Any]:
        return map(attrgetter(name), sets)

    def keep(name: str, getter: Any, *arguments: Any) -> Iterator[None]:
        return map(setattr, sets, repeat(name), starmap(getter, repeat(arguments)))

    entering = [
        map(globals().__setitem__, repeat("_current"), _turns),
        map(_PYTHON_WORDS.__setitem__, repeat(slice(None)), held("_python")),
        map(setattr, repeat(_PYTHON), repeat("gauss_next"), held("_gauss")),
        map(_NUMPY.set_bit_generator, held("_numpy")),
    ]
    leaving = [
        keep("_python", _PYTHON_WORDS.tobytes),
        keep("_gauss", getattr, _PYTHON, "gauss_next"),
        keep("_numpy", _NUMPY.get_bit_generator),
    ]
    if _torch_generator is not None:
        for each in compress(sets, map(is_, held("_torch"), repeat(None))):
            each.enter()
        entering.append(map(_torch_generator.set_state, held("_torch")))
        leaving.append(keep("_torch", _torch_generator.get_state))
    _current._keep()
    _turns[:] = sets
    return map(itemgetter(len(entering)), zip(*entering, work, *leaving, strict=False))


def save() -> State:
    """Returns the state of the present set, with the GPU's stream if torch has begun to use one."""
    version, words, gauss = random.getstate()
    state: State = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(False),
    }
    if _torch_generator:
        state["torch"] = _torch_generator.get_state().numpy()
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            state["cuda"] = cuda.get_rng_state().numpy()
    return state


def load(state: State) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    if "torch" in state:
        torch = __import__("torch")
        _torch_generator.set_state(torch.tensor(state["torch"], device="cpu"))
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.tensor(state["cuda"], device="cpu"))


@contextmanager
def borrowed() -> Iterator[None]:
    """Undoes whatever is drawn inside it, so that the streams go on as if nothing had been."""
    state = save()
    try:
        yield
    finally:
        load(state)


@wrapt.when_imported("torch")
def _adopt(torch: Any) -> None:
    global _torch_generator
    _torch_generator = torch.default_generator
    _current._enter_torch()
    _turns.clear()
