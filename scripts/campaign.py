"""Strikes runs with real faults at random moments, and checks that each ends as an unbroken run does.

The seed fixes the faults, their order and their delays. Where each lands also depends on the machine.
It needs Linux, and root for the small disks that it fills.
"""

import argparse
import itertools
import json
import math
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from bootstrap import ROOT, offer_base_image
from driver import Run, small_disk
from faults import FAULTS, is_training, let_train

COMMON = ["train.log_every_steps=250", "train.retries=50", "env.timeout_s=3", "budget.memory=1400MiB"]
COMMON += ["env.start_timeout_s=20"]  # A sidecar may be hung while it starts.
EVALUATED = ["eval.every_steps=700", "eval.episodes=2", "eval.max_steps=40"]
OFF_POLICY = ["agent.learning_starts=200", "agent.batch_size=32", "agent.hidden=[32,32]", *EVALUATED]
CARTPOLE = ["env=cartpole", "env.id=hog:CartPole-v1"]
PENDULUM = ["env=pendulum", "env.id=hog:Pendulum-v1"]
PPO = ["agent.rollout_steps=384", "train.steps=8000", *EVALUATED]
WORKLOADS = {
    "dqn": [*CARTPOLE, *OFF_POLICY, "train.envs=2", "train.steps=9000", "replay.capacity=1500"],
    "dqn-pictures": [
        *("env=carla_stub", "env.id=hog:CarlaStub-v0", "env.kwargs.size=40", "env.kwargs.noise=0.02"),
        *(*OFF_POLICY, "train.envs=2", "train.steps=1800", "replay.capacity=600", "agent.batch_size=16"),
    ],
    "ppo": ["agent=ppo", *CARTPOLE, *PPO, "train.envs=4", "env.sidecar=true"],
    "sac": ["agent=sac", *PENDULUM, *OFF_POLICY, "train.envs=3", "train.steps=2400", "replay.capacity=1500"],
    "td3": ["agent=td3", *PENDULUM, *OFF_POLICY, "train.envs=2", "train.steps=3000", "env.sidecar=true"],
    "dqn-overlap": [
        *CARTPOLE,
        *OFF_POLICY,
        "train.envs=2",
        "train.steps=6000",
        "train.overlap=true",
        "env.sidecar=true",
    ],
    "ppo-vector": [
        "agent=ppo",
        *PPO,
        *CARTPOLE,
        "env.vector=true",
        "train.envs=8",
        "train.overlap=true",
    ],
    "own-agent": [
        *("agent=custom", "agent.target=bonus:CuriousPpo", *CARTPOLE, *EVALUATED),
        *("agent.settings.rollout_steps=384", "train.envs=3", "train.steps=6000"),
    ],
    "own-script": [
        *("agent=script", "agent.path=dqn.py", *CARTPOLE, "agent.settings.learning_starts=200"),
        *("train.envs=2", "train.steps=9000", "replay.capacity=1500"),
    ],
}
# Real simulators, with episodes short enough that each run ends several. They run when named, in Docker.
REAL = ["agent.learning_starts=100", "agent.batch_size=16", "agent.hidden=[32,32]", "replay.capacity=600"]
REAL += ["eval.every_steps=700", "eval.episodes=1", "eval.best_episodes=1", "eval.max_steps=20"]
REAL += ["train.envs=2", "train.steps=1600"]
SIMULATORS = {
    "energyplus": [
        *("agent=sac", "env=energyplus", "env.id=hog_simulators:EnergyPlus", *REAL),
        *("env.kwargs.episode_days=2", "env.kwargs.step_minutes=20"),
        *("env.timeout_s=8", "budget.memory=2GiB"),  # Each reset warms the building up.
    ],
    # Its episodes are too long to be played again, so they come back only through their saved state.
    "fmu": [
        *("agent=td3", "env=fmu", "env.id=hog_simulators:Fmu", "env.sidecar=true", *REAL, "train.steps=6000"),
        *("env.kwargs.episode_seconds=2000", "env.max_rebuild_steps=200"),
    ],
    "sumo": [
        *("env=sumo", "env.id=hog_simulators:TrafficLight", "env.sidecar=true", *REAL),
        *("env.kwargs.episode_seconds=400", "train.steps=6000"),
    ],
    "vizdoom": [
        *("env=gym", "env.id=hog_simulators:vizdoom", "env.pip=[vizdoom==1.3.3]", "env.sidecar=true"),
        *("env.kwargs.frame_skip=4", "env.kwargs.screen_resolution=RES_160X120", "env.frame_stack=2"),
        *(*REAL, "agent.conv=[[8,8,8]]", "agent.conv_hidden=32"),
    ],
}
WITH_SIDECAR = ("dqn-pictures", "ppo", "td3", "dqn-overlap", "fmu", "sumo", "vizdoom")
SIMULATOR_KILLS = 3  # for one fault of each other kind
# A real simulator is slow to start. So this share of its faults waits for up to so many steps of training,
# and the others fall into its start or the rebuilding of its episodes.
WAITING_SHARE = 0.75
MAX_WAIT_STEPS = 120
MAX_DELAY_S = 0.8
MOST_UNSTRUCK_RUNS = 5
DISK_BYTES = 256 * 2**20
ENDINGS = ("crash", "oom", "hang", "corrupt", "checkpoint", "stopped", "unsaved")


@dataclass
class Tally:
    landed: Counter[str] = field(default_factory=Counter)
    runs: int = 0
    most_steps_lost: int = 0  # by one fault
    interval: int = 0  # between the checkpoints of the run that lost those
    wrong: list[str] = field(default_factory=list)


def campaign(
    folder: Path, overrides: list[str], deck: list[str], rng: random.Random, *, is_real: bool
) -> Tally:
    """Starts run after run, until every fault of the deck has landed on one."""
    folder.mkdir(parents=True)
    unbroken = Run(folder / "unbroken", *overrides).start()
    tally = Tally()
    if unbroken.wait() != 0:
        raise RuntimeError(f"The unbroken run failed:\n{unbroken.output}")
    disk = small_disk(folder / "disk", DISK_BYTES) if "full disk" in deck else nullcontext(folder)
    unstruck = 0
    with disk as root:
        while deck and not tally.wrong:
            tally.runs += 1
            interval = rng.randint(150, 500)
            left = len(deck)
            run = Run(root / f"run{tally.runs}", *overrides, f"checkpoint.every_steps={interval}")
            run.output_file = folder / f"run{tally.runs}.out"
            try:
                _strike_until_done(run.start(), deck, rng, tally, is_real=is_real)
            finally:
                run.end()
            lost = _most_steps_lost(run)
            if lost > tally.most_steps_lost:
                tally.most_steps_lost = lost
                tally.interval = interval
            problem = _problem(run, unbroken)
            if problem:
                tally.wrong.append(f"{shutil.copytree(run.path, folder / 'wrong')} {problem}")
            shutil.rmtree(run.path)
            unstruck = unstruck + 1 if len(deck) == left else 0
            if unstruck == MOST_UNSTRUCK_RUNS:
                tally.wrong.append(f"{folder.name}: {deck[-1]} landed on none of {unstruck} runs in a row")
    return tally


def _strike_until_done(run: Run, deck: list[str], rng: random.Random, tally: Tally, *, is_real: bool) -> None:
    """Strikes a run from its first checkpoint on, since it has nothing to go on from before that."""
    while len(deck) > 0 and run.until(lambda: bool(run.record.get("checkpoint_step")) and is_training(run)):
        if is_real and rng.random() < WAITING_SHARE:
            let_train(run, rng.randint(1, MAX_WAIT_STEPS))
        else:
            time.sleep(rng.uniform(0, MAX_DELAY_S))
        if FAULTS[deck[-1]](run, rng):
            tally.landed[deck.pop()] += 1
    run.wait()


def _problem(run: Run, unbroken: Run) -> str | None:
    if run.wait() != 0:
        return f"ended with exit code {run.wait()}: {run.record.get('message')}"
    if any(not event["step"] for event in run.events("resume")):
        return "started again from step 0"
    is_same = run.result == unbroken.result and run.record["exact"]
    return None if is_same else f"does not match {unbroken.path}"


def _most_steps_lost(run: Run) -> int:
    """Returns the longest way from where a trainer ended back to where the next one went on."""
    most = 0
    reached = 0
    for event in run.events("resume", *ENDINGS):
        if event["kind"] == "resume":
            most = max(most, reached - event["step"])
            reached = event["step"]
        else:
            reached = max(reached, event["step"])
    return most


def deal(count: int, names: list[str], rng: random.Random) -> list[str]:
    """Returns a deck of faults, with every kind equally often, in a random order."""
    deck = list(itertools.islice(itertools.cycle(rng.sample(names, len(names))), count))
    rng.shuffle(deck)
    return deck


def kinds_for(workload: str, chosen: list[str]) -> list[str]:
    """Returns those of the chosen faults that can strike a workload, each as often as it is to be dealt."""
    kinds = [kind for kind in chosen if workload in WITH_SIDECAR or "sidecar" not in kind]
    if workload not in SIMULATORS:
        return [kind for kind in kinds if "simulator" not in kind]
    if "kill simulator" in kinds:
        kinds += ["kill simulator"] * (SIMULATOR_KILLS - 1)
    return kinds


def summarize(tallies: dict[str, Tally]) -> int:
    for case, tally in tallies.items():
        print(
            f"{case}: {tally.landed.total()} faults in {tally.runs} runs, at "
            f"most {tally.most_steps_lost} steps lost"
        )
    landed = sum((tally.landed for tally in tallies.values()), Counter[str]())
    for name in FAULTS:
        print(f"  {name:<16} {landed[name]}")
    worst = max(tallies.values(), key=lambda tally: tally.most_steps_lost)
    print(
        f"The most steps that one fault cost: {worst.most_steps_lost}, with a checkpoint every "
        f"{worst.interval}."
    )
    wrong = [line for tally in tallies.values() for line in tally.wrong]
    if wrong:
        print("FAILED:", *wrong, sep="\n  ")
        return 1
    runs = sum(tally.runs for tally in tallies.values())
    print(f"PASSED: {landed.total()} faults, and all {runs} runs match. None started again from step 0.")
    return 0


def read_results(path: Path | None) -> dict[str, Tally]:
    tallies = {}
    if path and path.exists():
        for line in path.read_text().splitlines():
            case, fields = json.loads(line)
            fields["landed"] = Counter(fields["landed"])
            tallies[case] = Tally(**fields)
    return tallies


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="over all the runtimes and workloads named")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runtimes", nargs="+", default=["docker", "local"], choices=["docker", "local"])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=[*WORKLOADS, *SIMULATORS])
    parser.add_argument("--kinds", nargs="+", default=list(FAULTS), choices=list(FAULTS))
    parser.add_argument(
        "--results", type=Path, help="a file that collects parts; what has passed is not run again"
    )
    parser.add_argument("--steps", type=int, help="of each run, in place of its workload's")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--root", type=Path, default=ROOT / "runs", help="a folder on a disk")
    parser.add_argument("--forget", action="store_true", help="leave state out of the checkpoints of dqn")
    options = parser.parse_args()
    options.cases = [
        (runtime, workload)
        for runtime, workload in itertools.product(options.runtimes, options.workloads)
        if runtime == "docker" or workload not in SIMULATORS
    ]
    if not options.cases:
        parser.error("the real simulators are struck only in Docker")
    return options


def main() -> int:
    options = parse()
    offer_base_image()
    options.root.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="campaign-", dir=options.root.resolve()))
    for source in (ROOT / "scripts" / "campaign_envs", ROOT / "examples"):
        shutil.copytree(source, folder / "code", dirs_exist_ok=True)
    cases = options.cases
    tallies = read_results(options.results)

    def run_case(case: tuple[str, str]) -> None:
        runtime, workload = case
        name = f"{runtime} {workload}, seed {options.seed}"
        if name in tallies and not tallies[name].wrong:
            return
        overrides = [
            *COMMON,
            *(WORKLOADS | SIMULATORS)[workload],
            f"runtime={runtime}",
            f"seed={options.seed}",
        ]
        overrides.append(f"env.code={folder / 'code'}")
        if options.steps:
            overrides.append(f"train.steps={options.steps}")
        if options.forget and workload == "dqn":
            overrides.append("env.id=forgetful:CartPole-v1")
        rng = random.Random(name)
        deck = deal(math.ceil(options.faults / len(cases)), kinds_for(workload, options.kinds), rng)
        is_real = workload in SIMULATORS
        tallies[name] = campaign(folder / f"{runtime}-{workload}", overrides, deck, rng, is_real=is_real)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps([name, vars(tallies[name])]), file=file)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(run_case, cases))
    code = summarize(tallies)
    if not code:
        shutil.rmtree(folder)
    return code


if __name__ == "__main__":
    sys.exit(main())
