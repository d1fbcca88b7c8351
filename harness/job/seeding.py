"""Makes the run's seed decide the global random streams, also in code that seeds itself with a constant.

Without that, `torch.manual_seed(1)` in a script would give every seed of a sweep the same first weights.
"""

import functools
import gc
import random
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import wrapt

from harness.config.schema import Config
from harness.errors import Refused
from harness.job.parts import Part
from harness.job.state import kinds
from harness.util import seeds, streams
from harness.util.trees import State

# These packages seed the global streams from a seed that is already the run's, or already mixed.
TRUSTED_PACKAGES = ("harness", "numpy", "ray", "torch")
MADE_TOO_EARLY = (
    "{} was made before job.current(), so seed= does not decide its first weights. Move the line with "
    "job.current() above the one that makes it."
)

_run_seed: int | None = None
_imports_round_the_job = 0
_put_off: list[Callable[[], object]] = []


class StreamsPart(Part):
    """The global streams of `random`, NumPy and torch, as a part of each checkpoint."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._saved: State | None = None

    def start(self, state: State) -> None:
        if state:
            self._saved = state["streams"]  # None leaves them as seeded, as for a fork with a new seed.

    def seed(self) -> None:
        """Seeds the streams for the setup, which draws the same numbers at every start."""
        seed = self._config.seed
        streams.OWN.seed(seeds.derive(seed, seeds.Stream.GLOBAL))
        mix_with(seed if mixes_seeds(self._config) else None)
        if self._config.budget.gpus:
            wrapt.register_post_import_hook(functools.partial(seed_gpu, seed), "torch")

    def begin(self) -> None:
        if self._saved is not None:
            streams.load(self._saved)
            self._saved = None

    def save(self) -> State:
        return {"streams": streams.save()}


def mixes_seeds(config: Config) -> bool:
    return config.train.mix_seeds and config.has_foreign_code


def mix_with(run_seed: int | None) -> None:
    """Mixes each constant seed with this one from now on. None ends that."""
    global _run_seed, _imports_round_the_job
    _run_seed = run_seed
    _imports_round_the_job = _count_imports()
    _put_off.clear()
    if run_seed is not None:
        _install()


def mix_generators(values: Iterable[Any]) -> None:
    """Mixes the run's seed into the generators among these whose classes take no part in the mixing."""
    if _run_seed is None:
        return
    torch = sys.modules.get("torch")
    for value in values:
        if type(value) is random.Random:
            value.seed(_mixed_with_run(value.getrandbits(32)))
        elif type(value) is np.random.RandomState:
            value.seed(_mixed_with_run(int(value.randint(2**31))))
        elif torch and isinstance(value, torch.Generator) and value.initial_seed() != _run_seed:
            value.manual_seed(_mixed_with_run(value.initial_seed()))


def _mixed_with_run(constant: int) -> int:
    assert _run_seed is not None
    return seeds.derive(_run_seed, seeds.Stream.CONSTANTS, constant % 2**64)


def catch_up() -> None:
    """Mixes the seeds that modules gave while they were imported."""
    for seed_again in _put_off:
        seed_again()
    _put_off.clear()


def seed_gpu(run_seed: int, torch: Any) -> None:
    """Seeds the GPU's stream. Torch keeps the seed until CUDA is first used."""
    torch.cuda.manual_seed_all(seeds.derive(run_seed, seeds.Stream.GLOBAL))


class EarlyParameters:
    """The torch parameters that exist before a job has seeded the global streams."""

    def __init__(self) -> None:
        self._found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        torch = sys.modules.get("torch")
        if torch and _has_drawn(torch):
            for each in gc.get_objects():
                if type(each) is torch.nn.Parameter and each.requires_grad:
                    self._found[id(each)] = each

    def refuse_any_of(self, parameters: Mapping[str, Any]) -> None:
        for name, parameter in parameters.items():
            if id(parameter) in self._found:
                raise Refused(MADE_TOO_EARLY.format(name.partition(".")[0]))


def _has_drawn(torch: Any) -> bool:
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    return not torch.equal(fresh.get_state(), torch.get_rng_state())


@functools.cache
def _install() -> None:
    random.seed = _mixing_global(random.seed)
    np.random.seed = _mixing_global(np.random.seed)
    np.random.default_rng = _mixing_local(np.random.default_rng)
    wrapt.register_post_import_hook(_install_in_torch, "torch")


def _install_in_torch(torch: Any) -> None:
    # These two must not be one object. Making an optimizer imports torch._dynamo, which would then wrap the
    # first, so that every call would seem to come from torch, and be trusted.
    torch.manual_seed = _mixing_global(torch.manual_seed)
    torch.random.manual_seed = _mixing_global(torch.random.manual_seed)
    torch.cuda.manual_seed = _mixing_global(torch.cuda.manual_seed)
    torch.cuda.manual_seed_all = _mixing_global(torch.cuda.manual_seed_all)


def _mixing_global(seed_stream: Callable[..., Any]) -> Any:
    @functools.wraps(seed_stream)
    def seed(*arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1)
        mixed = _mixed(*arguments, **keywords)
        if mixed is None or caller.f_globals.get("__name__", "").partition(".")[0] in TRUSTED_PACKAGES:
            return seed_stream(*arguments, **keywords)
        if _is_importing():
            _put_off.append(functools.partial(seed_stream, mixed))
            return seed_stream(*arguments, **keywords)
        return seed_stream(mixed)

    return seed


def _mixing_local(make_generator: Callable[..., Any]) -> Any:
    @functools.wraps(make_generator)
    def default_rng(seed: Any = None) -> Any:
        caller = sys._getframe(1)
        mixed = _mixed(seed)
        if mixed is None or not kinds.is_users_namespace(caller.f_globals) or _is_importing():
            return make_generator(seed)
        return make_generator(mixed)

    return default_rng


def _mixed(seed: Any = None, *_: Any, a: Any = None, **__: Any) -> int | None:
    """Returns the mixed seed, or None for one that stays as it is. `random.seed` names its argument `a`."""
    given = a if seed is None else seed
    if _run_seed is None or not streams.is_own_turn() or not isinstance(given, int | np.integer):
        return None
    if given == _run_seed:
        return None
    return _mixed_with_run(int(given))


def _is_importing() -> bool:
    """Says whether a module is being imported.

    What it draws then, such as an env's map, must be the same in every process.
    """
    return _count_imports() > _imports_round_the_job


def _count_imports() -> int:
    """Returns how many imports are under way in this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(frame.f_code.co_name == "_find_and_load" for frame in frames)
