"""How soon quick commands answer, and how soon a killed run takes its next step, beside RLlib's start."""

import time
from functools import partial

import psutil

import faults
from benchmarks.bench import Bench, finish, python, ratio, row, spread
from driver import Run

MILLION = 10**6
FILL = ["+experiment=bench_cartpole", "agent.prioritized=true", f"replay.capacity={MILLION}", "train.envs=16"]
FILL += [
    f"agent.learning_starts={MILLION}",
    f"checkpoint.every_steps={MILLION + 64}",
    f"train.steps={10 * MILLION}",
]
RLLIB_START = """
import tempfile, pathlib, time
from benchmarks.peers import rllib
from harness.util import closed_ray
from harness.config.compose import compose
config = compose(["+experiment=bench_cartpole"])
with tempfile.TemporaryDirectory(prefix="peer-") as scratch:
    start = time.perf_counter()
    closed_ray.start(pathlib.Path(scratch), 1)
    rllib.settings(config).build_algo().env_runner.sample(num_timesteps=1)
    print(time.perf_counter() - start)
"""


def starting(bench: Bench) -> None:
    row("measure", "seconds", "peer", "its seconds", "ratio")
    with bench.run("env=cartpole", "train.steps=100") as run:
        finish(run)
        commands: dict[str, list[object]] = {
            "--help": [],
            "status": [run.path],
            "plan": ["env=cartpole", f"run.root={run.path.parent}", *bench.overrides],
        }
        timed = {name: partial(_seconds, "-m", "harness", name, *rest) for name, rest in commands.items()}
        found = bench.interleave(timed | {"rllib": partial(_seconds, "-c", "import ray.rllib")})
    for name in commands:
        row(
            f"`{name}`",
            spread(found[name], 2),
            "`import ray.rllib`",
            spread(found["rllib"], 2),
            ratio(found[name], found["rllib"]),
        )


def recovery(bench: Bench) -> None:
    with bench.run(*FILL) as run:
        run.until(lambda: run.events("checkpoint"), timeout_s=3600, every_s=0.5)
        kills = {
            "the trainer": partial(_recovery_s, run),
            "its whole worker": partial(_recovery_s, run, whole=True),
        }
        found = bench.interleave({**kills, "rllib": partial(_rllib_start_s, run)})
        run.supervisor.terminate()  # Were it killed, its trainer would save as the folder is removed.
        run.wait()
    for name in kills:
        figures = spread(found[name], 2), "RLlib, to its first step", spread(found["rllib"], 1)
        row(f"from a kill of {name} to the next env step", *figures, ratio(found[name], found["rllib"]))


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    python(*arguments)
    return time.perf_counter() - start


def _recovery_s(run: Run, *, whole: bool = False) -> float:
    """Times a restart until the step count passes the checkpoint, so with its episodes played again.

    `whole` kills the keeper, which in Docker is the container, and so leaves no spare.
    """
    trainer = run.until(lambda: faults.is_training(run) and run.job("trainer"))
    assert isinstance(trainer, psutil.Process)
    resumes = len(run.events("resume"))
    victim = psutil.Process(trainer.ppid()) if whole else trainer
    killed = time.perf_counter()
    victim.kill()
    resumed = run.until(lambda: run.events("resume")[resumes:], every_s=0.01)
    successor = run.job("trainer")
    assert resumed
    assert successor
    assert run.until(lambda: faults.step_of(successor) > resumed[0]["step"], every_s=0.002)
    taken_s = time.perf_counter() - killed
    # Further than its predecessor came, or the supervisor would give up for lack of progress.
    run.until(lambda: faults.step_of(successor) > run.events("crash")[-1]["step"])
    return taken_s


def _rllib_start_s(run: Run) -> float:
    """Times RLlib's start, with our trainer held still meanwhile."""
    trainer = run.until(lambda: run.job("trainer"))
    assert trainer
    trainer.suspend()
    try:
        return float(python("-c", RLLIB_START).split()[-1])
    finally:
        trainer.resume()
