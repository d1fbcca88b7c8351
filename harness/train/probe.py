"""The planner's probe: a short, real run in a throwaway folder, while its keepers measure its memory."""

import statistics
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from harness.config.schema import Config
from harness.envs.banks import Bank, Lost, call
from harness.envs.outcome import Outcome
from harness.envs.spec import Actions, Spec
from harness.runs.folder import RunFolder
from harness.train import setup
from harness.trees import State
from harness.worker.link import Link, run_job
from harness.worker.pulse import Phase

if TYPE_CHECKING:
    from harness.train.trainer import Trainer

# Three short episodes: one seed, another, and the first again. The one between moves any lasting state.
REPEAT_SEEDS, REPEAT_STEPS = (1, 2, 1), 40
# With those and the evaluation's, at most 300 steps.
COLLECT_STEPS, EVAL_STEPS = 176, 4
# The heap takes some rounds of updates to reach its size. Slow ones get fewer.
LEAST_ROUNDS, MOST_ROUNDS, ROUNDS_S = 3, 24, 3.0


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    banks = setup.open_banks(config, link)
    try:
        measured = _measure(config, folder, banks, link)
    except Lost as loss:
        banks[0].replace(loss)  # Tells the supervisor, which knows the cause.
        raise
    link.send("finished", **measured)
    setup.close_banks(banks)


def _measure(config: Config, folder: RunFolder, banks: list[Bank], link: Link) -> State:
    description = call(banks[0], "describe", 0)
    spec = Spec.model_validate(description["spec"])
    digests = [_play(banks[0], spec.actions, seed, description["carry"]) for seed in REPEAT_SEEDS]

    link.pulse.beat(Phase.STARTING)
    from harness.agents import devices  # Only now, so that a broken env is refused at once.
    from harness.train.trainer import Trainer

    trainer, envs = Trainer(config, spec, folder, banks, link), config.train.total_envs
    setup.setting(config)
    trainer.restore(expected=False)
    rng = np.random.default_rng(0)
    began = time.perf_counter()
    for _ in range(max(1, COLLECT_STEPS // envs - 1)):
        trainer.collector.prepare()
        trainer.collector.advance(lambda *_: spec.actions.draw(envs, rng))
    collect_s = (time.perf_counter() - began) / trainer.collector.step
    if config.eval_every_steps:
        with suppress(Exception):  # Evaluation may fail without failing training.
            trainer.evaluator.play(REPEAT_SEEDS[0], EVAL_STEPS)
    # In the order of a restarted trainer, since the order decides how the heap is laid out.
    trainer.save("probe")
    trainer.restore(expected=True)
    _rehearse(trainer, envs, link)
    trainer.collector.prepare()
    trainer.collector.advance(trainer.agent.explore)
    trainer.save("probe")
    update_s, act_s = _rehearse(trainer, envs, link)
    episodes = len(folder.episodes.read_bytes().splitlines()) - 1
    return {
        "spec": spec.model_dump(),
        "interface": description["interface"],
        "repeatable": digests[0] == digests[-1],
        "episode_steps": trainer.collector.step / max(1, episodes),
        "checkpoint_bytes": trainer.saved_bytes,
        "heap_bytes_each": trainer.agent.heap_bytes_per_transition,
        "stored_bytes_each": sum(path.stat().st_size for path in folder.replay.iterdir())
        / trainer.collector.step,
        "step_s": collect_s + act_s / envs,
        "update_s": update_s,
        **devices.gpu_use(config.budget.gpus),
    }


def _rehearse(trainer: "Trainer", envs: int, link: Link) -> tuple[float, float]:
    """The usual time for a round of updates, and for choosing actions."""
    updating: list[float] = []
    acting = []
    while len(updating) < LEAST_ROUNDS or (len(updating) < MOST_ROUNDS and sum(updating) < ROUNDS_S / 2):
        observations, began = trainer.store.read(np.arange(envs), 1, 1.0).observations, time.perf_counter()
        for _ in trainer.agent.rehearse(trainer.store):
            link.pulse.beat(Phase.WORKING)
        updating.append((updated := time.perf_counter()) - began)
        trainer.agent.exploit(observations)
        acting.append(time.perf_counter() - updated)
    return statistics.median(updating), statistics.median(acting)


def _play(bank: Bank, actions: Actions, seed: int, carry: object) -> int:
    rng = np.random.default_rng(seed)
    digest = Outcome(call(bank, "reset", 0, seed, carry)).digest()
    for _ in range(REPEAT_STEPS):
        outcome = Outcome(*call(bank, "step", 0, actions.draw(1, rng))[0])
        digest = outcome.digest(digest)
        if outcome.done:
            break
    return digest


if __name__ == "__main__":
    run_job(main)
