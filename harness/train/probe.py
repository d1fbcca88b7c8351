"""The planner's probe: a short, real run in a throwaway folder, while its keepers measure its memory."""

from contextlib import suppress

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

# Three short episodes: one seed, another, and the first again. The one between moves any lasting state.
REPEAT_SEEDS, REPEAT_STEPS = (1, 2, 1), 40
# With those and the evaluation's, at most 300 steps.
COLLECT_STEPS, EVAL_STEPS = 176, 4
UPDATES = 4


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
    from harness.train.trainer import Trainer  # Only now, so that a broken env is refused at once.

    trainer, envs = Trainer(config, spec, folder, banks, link), config.train.total_envs
    setup.setting(config)
    trainer.restore(expected=False)
    rng = np.random.default_rng(0)
    for _ in range(max(1, COLLECT_STEPS // envs)):
        trainer.collector.prepare()
        trainer.collector.advance(lambda *_: spec.actions.draw(envs, rng))
    if config.eval_every_steps:
        with suppress(Exception):  # Evaluation may fail without failing training.
            trainer.evaluator.play(REPEAT_SEEDS[0], EVAL_STEPS)
    for _ in range(UPDATES):
        link.pulse.beat(Phase.WORKING)
        trainer.agent.rehearse(trainer.store)
        trainer.agent.exploit(trainer.store.read(np.arange(envs), 1, 1.0).observations)
    trainer.save("probe")
    trainer.restore(expected=True)
    trainer.agent.rehearse(trainer.store)
    episodes = len(folder.episodes.read_bytes().splitlines()) - 1
    return {
        "spec": spec.model_dump(),
        "repeatable": digests[0] == digests[-1],
        "episode_steps": trainer.collector.step / max(1, episodes),
        "checkpoint_bytes": trainer.saved_bytes,
        "heap_bytes_each": trainer.agent.heap_bytes_per_transition,
    }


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
