"""Times a user's updates under `job.compiled` beside torch's own ways, and a user's SAC beside ours."""

import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector

from benchmarks import cores
from benchmarks.bench import Bench, ratio, row, spread
from benchmarks.updates import LEARNERS
from bootstrap import ROOT
from harness.config.compose import compose
from harness.job import compiled

SIZES = {"small": (64, 100), "wide": (256, 256)}  # the layers' width, and the batch's rows
WARM_UP_CALLS = 5
ROUND_S = 0.2
SAME_DISTANCE = 0.2  # The ways draw other numbers, so their weights move only about as far.
TRIAL_ROUNDS = 3  # that choose among the ways
# These spare torch.compile breaks in its graph, wherever this release of torch has them.
FEWER_BREAKS = {"capture_scalar_outputs": True, "allow_rnn": True}
# Each way of calling torch.compile: its settings, the options of its back end, and if optimizers are fused.
TORCH_COMPILES: dict[str, tuple[dict[str, bool], dict[str, bool], bool]] = {
    "as it comes": ({}, {}, False),
    "with C++ wrappers": (FEWER_BREAKS, {"cpp_wrapper": True}, False),
    "with the backward pass": (FEWER_BREAKS | {"trace_autograd_ops": True}, {}, False),
    "with compiled autograd": (FEWER_BREAKS | {"compiled_autograd": True}, {}, False),
    "with fused optimizers": (FEWER_BREAKS, {}, True),
    "with CUDA graphs": ({}, {"triton.cudagraphs": True}, True),
}
WAYS = {"cpu": list(TORCH_COMPILES)[:-1], "cuda": list(TORCH_COMPILES)[-2:]}
CLOCKS = {"cpu": time.process_time, "cuda": time.perf_counter}  # Each update ends by waiting for its loss.


@dataclass(frozen=True)
class Warm:
    """An update that has been called a few times, and how far its weights have moved in those."""

    work: Callable[[], Any]
    distance: float
    clock: Callable[[], float]


def compiling(bench: Bench, *names: str) -> None:
    """Times each update by CPU time on one core."""
    _compare(bench, "cpu", names)


def on_gpu(bench: Bench, *names: str) -> None:
    """Times each update by the clock, with its networks and its batch on the GPU."""
    _compare(bench, "cuda", names)


def _compare(bench: Bench, device: str, names: tuple[str, ...]) -> None:
    """Eager torch and torch.compile count at their best."""
    torch.set_num_threads(1)
    row("update", "size", "µs compiled", "µs eager", "µs by torch.compile", "its way", "ratio to the better")
    for name in names or LEARNERS:
        for size, (width, rows) in SIZES.items():
            warm = partial(_warmed_up, name, device, width, rows)
            eager = min((warm(_unchecked, is_fused=each) for each in (False, True)), key=_least_microseconds)
            way = _best_torch_compile(warm, eager, WAYS[device])
            ways = {"ours": warm(compiled), "eager": eager, "theirs": _by_torch_compile(warm, way)}
            found = bench.interleave({key: partial(_microseconds_each, work) for key, work in ways.items()})
            better = min(found["eager"], found["theirs"], key=statistics.median)
            row(name, size, *map(spread, found.values()), way, ratio(better, found["ours"]))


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


def _warmed_up(
    name: str, device: str, width: int, rows: int, wrap: Callable[..., Any], *, is_fused: bool = False
) -> Warm:
    torch.manual_seed(0)
    with torch.device(device):
        learner = LEARNERS[name](width)
        batch = learner.batch(rows)
    for each in vars(learner).values():
        if is_fused and isinstance(each, torch.optim.Optimizer):
            each.param_groups[0]["fused"] = True
    start = parameters_to_vector(learner.parameters()).detach()
    work = partial(wrap(learner.update), *batch)
    for _ in range(WARM_UP_CALLS):
        work()
    moved = parameters_to_vector(learner.parameters()).detach() - start
    return Warm(work, moved.norm().item(), CLOCKS[device])


def _best_torch_compile(warm: Callable[..., Warm], eager: Warm, ways: list[str]) -> str:
    """Returns the fastest way that learns. One that traces the backward pass may silently lose the step."""
    times = {}
    for way in ways:
        try:
            theirs = _by_torch_compile(warm, way)
        except (AssertionError, RuntimeError) as error:
            print(f"torch.compile {way} fails: {repr(error)[:200]}", file=sys.stderr)
            continue
        if math.isclose(theirs.distance, eager.distance, rel_tol=SAME_DISTANCE):
            times[way] = _least_microseconds(theirs)
            print(f"torch.compile {way} takes {times[way]:,.0f} µs", file=sys.stderr)
        else:
            share = theirs.distance / eager.distance
            print(f"torch.compile {way} moves the weights {share:.2f} as far as torch", file=sys.stderr)
    return min(times, key=times.__getitem__)


def _by_torch_compile(warm: Callable[..., Warm], way: str) -> Warm:
    """Compiles an update anew. That ends each earlier one, whose graphs it would otherwise take over."""
    settings, options, is_fused = TORCH_COMPILES[way]
    torch.compiler.reset()
    config = torch._dynamo.config
    with config.patch({name: value for name, value in settings.items() if hasattr(config, name)}):
        fast = partial(torch.compile, dynamic=False, options=options)
        return warm(lambda update: _unchecked(fast(update)), is_fused=is_fused)


def _unchecked(update: Callable[..., Any]) -> Callable[..., Any]:
    """Turns the checks of distributions off for each call, since they break torch.compile's graph."""

    def call(*arguments: Any) -> Any:
        torch.distributions.Distribution.set_default_validate_args(False)
        try:
            return update(*arguments)
        finally:
            torch.distributions.Distribution.set_default_validate_args(True)

    return call


def _least_microseconds(update: Warm) -> float:
    return min(_microseconds_each(update) for _ in range(TRIAL_ROUNDS))


def _microseconds_each(update: Warm) -> float:
    began = update.clock()
    calls = 0
    while update.clock() - began < ROUND_S:
        update.work()
        calls += 1
    return 1e6 * (update.clock() - began) / calls
