"""The planner's probe: a short, real run in a throwaway folder, while its keepers measure its memory."""

from typing import TYPE_CHECKING

import numpy as np

from harness.config.schema import Config
from harness.envs.banks import Bank, Lost, call
from harness.envs.outcome import Outcome
from harness.envs.spec import Actions, Spec
from harness.train import setup
from harness.worker.link import Link, run_job
from harness.worker.pulse import Phase

if TYPE_CHECKING:
    from harness.train.persistence import Persistence

MAX_STEPS = 300
# Three short episodes: one seed, another, and the first again. The one between moves any lasting state.
REPEAT_SEEDS, REPEAT_STEPS = (1, 2, 1), 30
UPDATES = 4


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    banks = setup.open_banks(config, link)
    try:
        description = call(banks[0], "describe", 0)
        spec = Spec.model_validate(description["spec"])
        digests = [_play(banks[0], spec.actions, seed, description["carry"]) for seed in REPEAT_SEEDS]
    except Lost as loss:
        banks[0].replace(loss)  # Tells the supervisor, which knows the cause.
        raise

    link.pulse.beat(Phase.STARTING)
    from harness.train import assembly

    parts = assembly.assemble(config, spec, folder, banks, link)
    setup.setting(config)
    parts.restore(expected=False)
    _collect(config, spec, parts)
    for _ in range(UPDATES):
        link.pulse.beat(Phase.WORKING)
        parts.agent.rehearse(parts.store)
    parts.agent.exploit(parts.store.read(np.arange(config.train.total_envs), 1, 1.0).observations)
    parts.save("probe")
    parts.restore(expected=True)
    parts.agent.rehearse(parts.store)
    episodes = len(folder.episodes.read_bytes().splitlines()) - 1
    link.send(
        "finished",
        spec=spec.model_dump(),
        repeatable=digests[0] == digests[-1],
        episode_steps=parts.collector.step / max(1, episodes),
        checkpoint_bytes=parts.saved_bytes,
    )
    setup.close_banks(banks)


def _collect(config: Config, spec: Spec, parts: "Persistence") -> None:
    envs, rng = config.train.total_envs, np.random.default_rng(0)
    for _ in range(max(1, (MAX_STEPS - len(REPEAT_SEEDS) * REPEAT_STEPS) // 2 // envs)):
        parts.collector.prepare()
        parts.collector.advance(lambda *_: _random_actions(spec.actions, envs, rng))


def _play(bank: Bank, actions: Actions, seed: int, carry: object) -> int:
    rng = np.random.default_rng(seed)
    digest = Outcome(call(bank, "reset", 0, seed, carry)).digest()
    for _ in range(REPEAT_STEPS):
        outcome = Outcome(*call(bank, "step", 0, _random_actions(actions, 1, rng))[0])
        digest = outcome.digest(digest)
        if outcome.done:
            break
    return digest


def _random_actions(actions: Actions, envs: int, rng: np.random.Generator) -> np.ndarray:
    shape = (envs, *actions.shape)
    drawn = rng.integers(actions.choices, size=shape) if actions.choices else rng.uniform(-1, 1, shape)
    return drawn.astype(actions.dtype)


if __name__ == "__main__":
    run_job(main)
