"""Times a user's updates under `job.compiled` beside torch's own ways, and a user's SAC beside ours."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import cores
from benchmarks.bench import Bench, ratio, row, spread
from benchmarks.updates import LEARNERS
from bootstrap import ROOT
from harness.config.compose import compose
from harness.job import compiled

Work = Callable[[], Any]

SIZES = {"small": (64, 100), "wide": (256, 256)}  # the layers' width, and the batch's rows
WARM_UP_CALLS = 5
ROUND_S = 0.2
# These spare torch.compile breaks in its graph, wherever this release of torch has them.
FEWER_BREAKS = {"capture_scalar_outputs": True, "allow_rnn": True}
# Each way of calling torch.compile: its settings, the options of its back end, and if optimizers are fused.
TORCH_COMPILES: dict[str, tuple[dict[str, bool], dict[str, bool], bool]] = {
    "as it comes": ({}, {}, False),
    "with C++ wrappers": (FEWER_BREAKS, {"cpp_wrapper": True}, False),
    "with the backward pass": (FEWER_BREAKS | {"trace_autograd_ops": True}, {"cpp_wrapper": True}, False),
    "with fused optimizers": (FEWER_BREAKS, {"cpp_wrapper": True}, True),
}


def compiling(bench: Bench, *names: str) -> None:
    """Times each update by CPU time on one core. Eager torch and torch.compile count at their best."""
    torch.set_num_threads(1)
    row("update", "size", "µs compiled", "µs eager", "µs by torch.compile", "its way", "ratio to the better")
    for name in names or LEARNERS:
        for size, (width, rows) in SIZES.items():
            ways = _ways(name, width, rows)
            found = bench.interleave({way: partial(_microseconds_each, work) for way, work in ways.items()})
            fastest_first = sorted(found, key=lambda way: statistics.median(found[way]))
            eager = next(way for way in fastest_first if way.startswith("eager"))
            theirs = next(way for way in fastest_first if way in TORCH_COMPILES)
            better = next(way for way in fastest_first if way != "ours")
            times = [spread(found[way]) for way in ("ours", eager, theirs)]
            row(name, size, *times, theirs, ratio(found[better], found["ours"]))


def own_sac(bench: Bench) -> None:
    """Times whole runs of examples/sac.py and of our own SAC, at the same sizes, on one core."""
    row("workload", "steps a CPU second, examples/sac.py", "agent=sac", "ratio")
    for workload in ("bench_sac_small", "bench_sac"):
        ours = [f"+experiment={workload}"]
        contenders = {"user's": _as_users(ours), "ours": ours}
        found = bench.interleave(
            {name: partial(cores.time_run, bench, 1, *overrides) for name, overrides in contenders.items()}
        )
        users, own = ([turn.per_cpu_s for turn in turns] for turns in found.values())
        row(workload, spread(users), spread(own), ratio(users, own))


def _as_users(overrides: list[str]) -> list[str]:
    """Returns the overrides that give examples/sac.py the work of this job of our SAC."""
    config = compose(overrides).plain()
    agent = config["agent"]
    settings = {name: agent[name] for name in ("batch_size", "lr", "gamma", "tau")}
    settings["width"] = agent["hidden"][0]
    settings["random_steps"] = agent["learning_starts"]
    found = ["agent=custom", "agent.target=sac:Sac", f"env.code={ROOT / 'examples'}", "env=pendulum"]
    found += [f"agent.settings.{name}={value}" for name, value in settings.items()]
    for key in ("train.steps", "checkpoint.every_steps", "replay.capacity", "eval.every_steps"):
        section, name = key.split(".")
        found.append(f"{key}={config[section][name]}")
    return found


def _ways(name: str, width: int, rows: int) -> dict[str, Work]:
    """Returns each way to take this update, warmed up. Only ours checks the values of distributions."""

    def warm(wrap: Callable[[Any], Any], *, is_fused: bool = False) -> Work:
        torch.manual_seed(0)
        learner = LEARNERS[name](width)
        for each in vars(learner).values():
            if is_fused and isinstance(each, torch.optim.Optimizer):
                each.param_groups[0]["fused"] = True
        work = partial(wrap(learner.update), *learner.batch(rows))
        for _ in range(WARM_UP_CALLS):
            work()
        return work

    ways = {"ours": warm(compiled)}
    ways["eager"] = warm(_unchecked)
    ways["eager with fused optimizers"] = warm(_unchecked, is_fused=True)
    torch.compiler.reset()
    for way, (settings, options, is_fused) in TORCH_COMPILES.items():
        try:
            ways[way] = warm(partial(_by_torch_compile, settings, options), is_fused=is_fused)
        except RuntimeError as error:
            print(f"torch.compile {way} fails on {name}: {str(error).splitlines()[0]}", flush=True)
    return ways


def _by_torch_compile(settings: dict[str, bool], options: dict[str, Any], update: Work) -> Work:
    config = torch._dynamo.config
    known = {name: value for name, value in settings.items() if hasattr(config, name)}
    config.cache_size_limit = 64  # The ways share their functions, and past this limit they run eagerly.
    fast = _unchecked(torch.compile(update, dynamic=False, options=options))
    calls = 0

    def call(*arguments: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls > WARM_UP_CALLS:  # The settings count only while it compiles, and changing them takes time.
            return fast(*arguments)
        with config.patch(known):
            return fast(*arguments)

    return call


def _unchecked(update: Work) -> Work:
    """Turns the checks of distributions off for each call, since they break torch.compile's graph."""

    def call(*arguments: Any) -> Any:
        torch.distributions.Distribution.set_default_validate_args(False)
        try:
            return update(*arguments)
        finally:
            torch.distributions.Distribution.set_default_validate_args(True)

    return call


def _microseconds_each(work: Work) -> float:
    began = time.process_time()
    calls = 0
    while time.process_time() - began < ROUND_S:
        work()
        calls += 1
    return 1e6 * (time.process_time() - began) / calls
