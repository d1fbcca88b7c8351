"""Moves portable runs to an emulated Intel CPU half way, and checks that each ends as one that stayed.

It needs Linux on x86-64, and `qemu-x86_64` from QEMU 10 or later. Further arguments of the form key=value go
to every run: with train.portable=false the check should fail.
"""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bootstrap import ROOT
from driver import WORKER_MODULE, Run
from harness.host.runtimes.base import KEEPER_ARGUMENTS

HALF_STEPS = 192
TIMEOUT_S = 1800
COMMON = ["runtime=local", "train.portable=true", "train.envs=2", "train.log_every_steps=96"]
COMMON += ["budget.memory=1536MiB", "eval.every_steps=0"]
COMMON += [f"train.timeout_s={TIMEOUT_S}", f"env.timeout_s={TIMEOUT_S}"]
OFF_POLICY = ["agent.learning_starts=96", "agent.batch_size=32", "agent.update_every_steps=8"]
OFF_POLICY += ["replay.capacity=1000"]
DQN = ["agent=dqn", *OFF_POLICY, "agent.epsilon=0.3", "agent.target_every_steps=100"]
PPO = ["agent=ppo", "agent.rollout_steps=96", "agent.batch_size=32", "agent.epochs=2"]
PICTURES = ["env=carla_stub", "env.kwargs.size=36", "agent.conv_hidden=64", "agent.batch_size=16"]
SELDOM = "agent.update_every_steps=24"  # An emulated update on pictures takes seconds.
STEERED = [*OFF_POLICY, *PICTURES, SELDOM, "env.kwargs.continuous=true"]
OWN_SAC = ["agent=custom", "agent.target=sac:Sac", f"env.code={ROOT / 'examples'}"]
OWN_SAC += ["agent.settings.width=64", "agent.settings.batch_size=32", "agent.settings.random_steps=96"]
WORKLOADS = {
    "dqn": [*DQN, "env=cartpole"],
    "ppo": [*PPO, "env=cartpole"],
    "ppo-continuous": [*PPO, "env=pendulum"],
    "sac": ["agent=sac", *OFF_POLICY, "env=pendulum"],
    "td3": ["agent=td3", *OFF_POLICY, "env=pendulum"],
    "dqn-pictures": [*DQN, *PICTURES, SELDOM],
    "ppo-pictures": [*PPO, *PICTURES, "agent.epochs=1"],
    "sac-pictures": ["agent=sac", *STEERED],
    "td3-pictures": ["agent=td3", *STEERED],
    "own-sac": [*OWN_SAC, "env=pendulum", "replay.capacity=1000"],
}


def emulating(folder: Path, emulator: list[str]) -> dict[str, str]:
    """Returns variables under which the harness emulates each Python that it starts, noted in `started`.

    Keepers are left out: they compute nothing, and their watching would take most of the time.
    """
    folder.mkdir()
    lines = [
        "#!/bin/sh",
        f'case "$*" in *{KEEPER_ARGUMENTS[-1]}*) exec {shlex.quote(sys.executable)} "$@";; esac',
        f'echo "$*" >> {shlex.quote(str(folder / "started"))}',
        f'exec {shlex.join([*emulator, sys.executable])} "$@"',
    ]
    python = folder / "python"
    python.write_text("\n".join([*lines, ""]))
    python.chmod(0o755)
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.executable = {str(python)!r}\n")
    return {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])}


def finish(run: Run) -> Run:
    try:
        if run.wait(TIMEOUT_S):
            raise RuntimeError(f"{run.path} failed:\n{run.output[-2000:]}")
    finally:
        run.end()
    return run


def check(root: Path, emulator: list[str], overrides: list[str], workload: str) -> bool:
    folder = root / workload
    job = [*COMMON, *WORKLOADS[workload], *overrides]
    start = time.monotonic()
    whole = f"train.steps={2 * HALF_STEPS}"
    stayed = finish(Run(folder / "stayed", *job, whole).start())
    half_way = finish(Run(folder / "moved", *job, f"train.steps={HALF_STEPS}").start()).result
    moved = finish(Run(folder / "moved", environment=emulating(folder / "cpu", emulator)).resume(whole))
    parts = zip(("weights", "episodes", "metrics"), stayed.result, moved.result, strict=True)
    problems = [f"its {name} differ" for name, one, other in parts if one != other]
    if not moved.record["exact"]:
        problems.append("it says that it is not exact")
    if moved.result[0] == half_way[0]:
        problems.append("it learned nothing after the move")
    if f"{WORKER_MODULE} trainer" not in (folder / "cpu" / "started").read_text():
        problems.append("its trainer was not emulated")
    verdict = ", ".join(problems) or f"the same, with weights {moved.result[0][:16]}"
    print(f"{workload}: {verdict} ({time.monotonic() - start:.0f} s)", flush=True)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="*", help=f"any of {', '.join(WORKLOADS)}, and overrides")
    parser.add_argument("--qemu", default="qemu-x86_64")
    parser.add_argument("--cpu", default="Skylake-Client", help="one that `qemu-x86_64 -cpu help` lists")
    parser.add_argument("--jobs", type=int, default=2, help="workloads at once")
    parser.add_argument("--root", type=Path, help="where to make the runs' folder")
    options = parser.parse_args()
    overrides = [word for word in options.what if "=" in word]
    chosen = [word for word in options.what if "=" not in word] or list(WORKLOADS)
    unknown = set(chosen) - set(WORKLOADS)
    if unknown:
        parser.error(f"no workload is called {unknown.pop()}")
    qemu = shutil.which(options.qemu)
    if not qemu:
        parser.error(
            f"{options.qemu} is not installed. Debian 13 and bookworm-backports have it in qemu-user."
        )
    root = Path(tempfile.mkdtemp(prefix="portable-", dir=options.root)).resolve()
    with ThreadPoolExecutor(options.jobs) as beside:
        passed = list(beside.map(partial(check, root, [qemu, "-cpu", options.cpu], overrides), chosen))
    if not all(passed):
        sys.exit(f"{passed.count(False)} of {len(passed)} runs did not hold. They are in {root}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
