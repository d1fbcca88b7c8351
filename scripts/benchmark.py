"""Runs the benchmarks behind docs/benchmarks.md, and prints their figures.

Further arguments of the form key=value go to every run.
"""

import argparse
import compileall
import importlib
import sys
from pathlib import Path

from bootstrap import ROOT, VENV, become, install, offer_base_image

AGENTS = ("dqn", "ppo", "sac", "td3")
WORKLOADS = ("cartpole", "ppo", "ppo_many", "sac", "sac_small", "td3", "pixels")
FEATURES = ("masks", "hindsight", "recurrent", "sidecar")
UPDATES = ("sac", "crossq", "c51", "pqn", "iqn", "recurrent_a2c")
COMPARED = ("energyplus", "fmu", "sumo")  # These have no published mark, but an obvious controller.
TUNED = [path.stem.removeprefix("tuned_") for path in sorted(ROOT.glob("conf/experiment/tuned_*.yaml"))]
PRESETS = [name for name in TUNED if not name.endswith(COMPARED)]
# Each benchmark's module and function, and any arguments.
BENCHMARKS = {
    **{name: ["tasks", name] for name in ("main", "driving", "laptop", "wide", "others")},
    **{agent: ["tasks", "learning", agent] for agent in AGENTS},
    "overlap": ["tasks", "overlap"],
    **{f"overlap-{agent}": ["tasks", "overlap", agent] for agent in AGENTS},
    **{name: ["speed", name] for name in ("speed", "rllib", "pong", "safety", "portable", "script", "gpu")},
    **{f"{kind}-{name}": ["speed", kind, name] for kind in ("speed", "portable") for name in WORKLOADS},
    **{f"pong-{agent}": ["speed", "pong", agent] for agent in ("dqn", "ppo")},
    **{name: ["presets", name] for name in ("scores", "race", "puzzles")},
    **{f"{kind}-{name}": ["presets", kind, name] for kind in ("scores", "race") for name in PRESETS},
    "birdview": ["simulators.birdview", "birdview"],
    "steps": ["simulators.steps", "steps"],
    **{f"steps-{name}": ["simulators.steps", "steps", name] for name in (*COMPARED, "vizdoom")},
    **{f"compare-{name}": [f"simulators.{name}", "compare"] for name in COMPARED},
    "demonstrations": ["given", "demonstrations"],
    "offline": ["given", "offline", "td3", "sac"],
    "pictures": ["tasks", "pictures"],
    "dqn-options": ["tasks", "dqn_options"],
    "td7": ["tasks", "td7"],
    "compiling": ["compiling", "compiling"],
    **{f"compiling-{name}": ["compiling", "compiling", name] for name in UPDATES},
    "compiling-gpu": ["compiling", "on_gpu"],
    "own-sac": ["compiling", "own_sac"],
    **{name: ["features", name] for name in ("features", "commands")},
    **{f"features-{name}": ["features", "features", name] for name in FEATURES},
    "replay": ["replay", "replay"],
    **{name: ["starting", name] for name in ("starting", "recovery")},
    **{name: ["checking", name] for name in ("start", "trail")},
    **{name: ["scale", name] for name in ("scale", "heap", "cold")},
    "accuracy": ["accuracy", "accuracy"],
    "accuracy-sizes": ["accuracy", "sizes"],
    "accuracy-gpu": ["accuracy", "on_gpu"],
    **{name: ["sweeps", name] for name in ("launcher", "twelve")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", help=f"any of {', '.join(BENCHMARKS)}, and overrides")
    parser.add_argument("--root", type=Path, default=ROOT / "runs", help="a folder with 16 GiB free")
    parser.add_argument("--repeats", type=int, default=3, help="rounds of a timed benchmark")
    options = parser.parse_args()
    chosen = [word for word in options.what if "=" not in word]
    unknown = set(chosen) - set(BENCHMARKS)
    if unknown:
        parser.error(f"no benchmark is called {unknown.pop()}")
    python = install(dev=True, peers=True)
    offer_base_image()
    if Path(sys.prefix).resolve() != VENV.resolve():
        become(python, *sys.argv)

    from benchmarks.bench import Bench

    # The peers have their bytecode. Under PYTHONDONTWRITEBYTECODE, a checkout would have none.
    compileall.compile_dir(ROOT / "harness", quiet=1)
    options.root.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.root.resolve(), [word for word in options.what if "=" in word], options.repeats)
    for name in chosen:
        module, function, *arguments = BENCHMARKS[name]
        benchmark = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        benchmark(bench, *arguments)


if __name__ == "__main__":
    main()
