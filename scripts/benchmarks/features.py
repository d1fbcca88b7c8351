"""Each feature and each way in, on a small and a large input, beside Stable-Baselines3."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

from benchmarks import cores
from benchmarks.bench import Bench, finish, python, ratio, row, spread
from benchmarks.peers.turns import Turn
from bootstrap import ROOT

PPO = ["+experiment=bench_ppo"]
PUZZLE = ["env=gym", f"env.code={ROOT / 'examples'}"]
MASKS = [*PPO, *PUZZLE, "env.id=puzzles:Doors", "env.action_mask=true"]
HINDSIGHT = ["+experiment=bench_cartpole", *PUZZLE, "env.id=puzzles:BitFlip", "agent.hindsight=future"]
MEMORY = [*PPO, "agent.recurrent=lstm"]
SIDECAR = [*PPO, "env.sidecar=true"]
LARGE = ["train.envs=16", "agent.hidden=[256,256]", "agent.batch_size=256"]
# The steps between two checkpoints, and the overrides. Two such stretches are timed.
FEATURES = {
    "masks": {"small": (8192, MASKS), "large": (6144, [*MASKS, *LARGE])},
    "hindsight": {
        "small": (6000, [*HINDSIGHT, "agent.hidden=[64,64]"]),
        "large": (2048, [*HINDSIGHT, *LARGE, "+env.kwargs.bits=40", "agent.learning_starts=1000"]),
    },
    "recurrent": {
        "small": (6144, MEMORY),
        "large": (2048, [*MEMORY, *LARGE, "agent.recurrent_size=256", "agent.epochs=4"]),
    },
    "sidecar": {"small": (6144, SIDECAR), "large": (6144, [*SIDECAR, *LARGE])},
}

TRAINED_STEPS = 40960
MORE_STEPS = 2048
THEIR_START = """
import gymnasium, sys, torch
from stable_baselines3 import PPO
torch.set_num_threads(1)
"""
THEIR_TRAINING = (
    THEIR_START + 'PPO("MlpPolicy", "CartPole-v1", seed=0).learn(int(sys.argv[2])).save(sys.argv[1])'
)
THEIR_FORK = THEIR_START + (
    'model = PPO.load(sys.argv[1], gymnasium.make("CartPole-v1"), learning_rate=1e-4)\n'
    f'model.learn({MORE_STEPS}, reset_num_timesteps=False).save(sys.argv[1] + "-fork")'
)
THEIR_EVAL = THEIR_START + (
    "from stable_baselines3.common.evaluation import evaluate_policy\n"
    'evaluate_policy(PPO.load(sys.argv[1]), gymnasium.make("CartPole-v1"), int(sys.argv[2]))'
)
OUR_API = "import sys; from harness import api; assert api.train(sys.argv[1:]).state == 'done'"


def features(bench: Bench, *names: str) -> None:
    row("feature", "input", "steps a CPU second", "SB3's", "ratio")
    for name in names or FEATURES:
        for size, (steps, given) in FEATURES[name].items():
            overrides = [*given, f"train.steps={3 * steps}", f"checkpoint.every_steps={steps}"]
            with cores.peer("sb3_features", 1, *overrides, *bench.overrides) as take_turn:
                contenders: dict[str, Callable[[], Turn]] = {
                    "ours": partial(cores.time_run, bench, 1, *overrides),
                    "sb3": take_turn,
                }
                found = bench.interleave(contenders)
            ours, theirs = ([turn.per_cpu_s for turn in turns] for turns in found.values())
            row(name, size, spread(ours), spread(theirs), ratio(ours, theirs))


def commands(bench: Bench) -> None:
    """Times whole commands by the clock, with their start. Ours have their probe cached."""
    row("command", "seconds", "SB3's", "times as fast")
    settings = [*PPO, "checkpoint.every_steps=20480"]
    with bench.folder() as folder, bench.run(*settings, f"train.steps={TRAINED_STEPS}") as run:
        finish(run)
        model = folder / "model"
        python("-c", THEIR_TRAINING, model, TRAINED_STEPS)
        numbers = count()

        def somewhere_new() -> list[str]:
            return [f"run.root={folder}", f"run.name=run{next(numbers)}"]

        def train(steps: int) -> None:
            python("-c", OUR_API, *settings, f"train.steps={steps}", *somewhere_new(), *bench.overrides)

        def fork() -> None:
            more = ["agent.lr=0.0001", f"train.steps={TRAINED_STEPS + MORE_STEPS}"]
            python("-m", "harness", "fork", run.path, *more, *somewhere_new())

        def evaluate(episodes: int) -> None:
            python("-m", "harness", "eval", run.path, "--episodes", episodes)

        pairs: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {}
        for steps in (MORE_STEPS, TRAINED_STEPS):
            theirs = partial(python, "-c", THEIR_TRAINING, folder / "other", steps)
            pairs[f"`api.train`, {steps:,} steps"] = partial(train, steps), theirs
        pairs[f"`fork`, {MORE_STEPS:,} more steps"] = fork, partial(python, "-c", THEIR_FORK, model)
        for episodes in (5, 200):
            theirs = partial(python, "-c", THEIR_EVAL, model, episodes)
            pairs[f"`eval`, {episodes} episodes"] = partial(evaluate, episodes), theirs
        for name, (ours, peers) in pairs.items():
            found = bench.interleave({"ours": partial(_seconds, ours), "sb3": partial(_seconds, peers)})
            row(name, spread(found["ours"], 1), spread(found["sb3"], 1), ratio(found["sb3"], found["ours"]))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
