"""A program that plays one episode again and again, with each piece of shared state exaggerated in turn."""

import json
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import psutil

from harness.config import schema
from harness.envs.host import EnvHost
from harness.envs.lasting import shared
from harness.envs.outcomes import Outcome
from harness.envs.spec import Spec
from harness.worker.protocol.link import leave

SEED = 1
MOST_STEPS = 100


def play(host: EnvHost, spec: Spec, carry: Any) -> int:
    """Returns the episode's digest."""
    rng = np.random.default_rng(SEED)
    observation = host.reset(0, SEED, carry)
    assert not isinstance(observation, str)
    digest = Outcome(observation).digest()
    for action in spec.actions.draw(MOST_STEPS, rng):
        outcome = host.step(0, action)
        digest = outcome.digest(digest)
        if outcome.done:
            break
    return digest


def main(start: dict[str, Any]) -> None:
    config = schema.validate(start["config"]).but(env={"isolate": False, "skip_failing_episodes": False})
    host = EnvHost(config)
    spec = Spec.model_validate(host.describe(0)["spec"])
    host.reset(0, SEED, None)
    carry = host.describe(0)["carry"]
    before = play(host, spec, carry)
    for name in start["names"]:
        if shared.exaggerate(name):
            print(f"\n{shared.TRYING}{name}", flush=True)
            with suppress(Exception):  # An env that fails gives no other episode.
                after = play(host, spec, carry)
                if after != before:
                    print(f"\n{shared.MATTERS}{name}", flush=True)
                before = after
    host.close()


def end_children() -> None:
    """Ends what the env has started and not closed."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


if __name__ == "__main__":
    given = json.load(sys.stdin)
    sys.path[:] = given["path"]
    try:
        main(given)
    finally:
        end_children()
    leave(0)
