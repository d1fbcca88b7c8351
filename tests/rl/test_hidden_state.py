"""State in a random place of an agent, a module, an optimizer or a callback is saved, or is named."""

import json
import random

import hidden
import pytest

from harness.errors import Refused
from tests.restarts import WAYS, restarted, unbroken
from tests.support import QUICK

COMMON = ["env=gym", "env.id=score_envs:Sign", "checkpoint.every_steps=35", "eval.every_steps=0"]
OWNERS = ("agent", "module", "optimizer", "callback")


@pytest.mark.parametrize("case", range(60))
def test_no_restart_ends_with_other_weights_and_says_nothing(tmp_path, case):
    rng = random.Random(case)
    counter = rng.choice(sorted(hidden.COUNTERS))
    holders = rng.sample(sorted(hidden.HOLDERS), rng.randrange(4))
    place = f"counter: '{counter}', holders: {json.dumps(holders)}"
    owner = OWNERS[case % len(OWNERS)]
    if owner == "callback":
        agent = [*QUICK, f"callbacks=[{{_target_: plain_agents.HidingCallback, {place}}}]"]
    else:
        agent = [
            "agent=custom",
            "agent.target=plain_agents:Hider",
            f"agent.settings={{owner: {owner}, {place}}}",
        ]
    overrides = [*COMMON, *agent]
    try:
        broken = restarted(tmp_path / "broken", overrides, rng.randrange(40, 200), WAYS[case % len(WAYS)])
        complaints = broken.run.inexact_reasons
    except Refused as refusal:
        complaints = [str(refusal)]
    is_plain = hidden.COUNTERS[counter][3] and not {"closure", "beside a socket"} & set(holders)
    if complaints:
        assert "secret" in complaints[0]
        assert not is_plain
    else:
        assert broken.result == unbroken(tmp_path / "unbroken", overrides).result
