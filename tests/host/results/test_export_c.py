"""A policy as one C file acts as `eval` does, and can be built into a user's own program."""

import json
import math
import re

import numpy as np
import pytest
import torch

from bootstrap import ROOT
from harness import api
from harness.errors import Refused
from harness.host.results import exporting
from harness.host.results.trained import Choice
from harness.rl import export_check
from harness.rl.c_export import compiled, source
from harness.storage import policies
from harness.storage.folder import RunFolder
from harness.worker.roles import export
from tests.c_programs import COMPILERS, output_of_program, require_no_warning, run_compiler
from tests.inprocess import Trainer

SPACED = ["env=gym", "env.id=shapes:Spaced"]
MASKED = ["env=gym", "env.id=games:Strict", "env.action_mask=true"]
PICTURES = ["env=carla_stub", "env.kwargs.size=20", "env.sidecar=false"]
CASES = {
    "dqn on pictures": ["agent=dqn", *PICTURES, "agent.conv=[[4,[5,4],2,same],[4,3,1]]"],
    "dqn on parts": ["agent=dqn", *SPACED, "env.kwargs={sees: nested, does: multi_discrete}"],
    "ppo with a nested action": ["agent=ppo", *MASKED, "env.kwargs={source: observation, does: mixed}"],
    "lstm": ["agent=ppo", "env=pendulum", "agent.recurrent=lstm", "env.frame_stack=2"],
    "own distribution": ["agent=sac", "env=pendulum", "agent.module=own_parts:OffsetSac"],
    "sac": ["agent=sac", *SPACED, "env.kwargs={sees: channels_first, does: matrix}"],
    "td3": ["agent=td3", "env=pendulum", "agent.normalize_observations=true", "env.clip_observations=0.5"],
    "td7": ["agent=td7", "env=pendulum", "agent.width=8", "agent.embedding_size=8"],
    "quantiles": ["agent=dqn", *MASKED, "agent.hidden=[8]", "agent.quantiles=4"],
    "own agent": ["agent=custom", "agent.target=score_agents:FlipsLate", "env=gym", "env.id=score_envs:Sign"],
}
AWKWARD = ["*/ int broken; /*", "ends in a backslash\\", "trigraph??/", "two\nlines", "größe", "%s {0}"]


def exported(folder, *overrides):
    """Trains a little, and returns the policy, a function that plays its C, and the agent's own episodes."""
    trainer = Trainer(folder / "run", *overrides, "train.steps=20").train()
    policy = policies.latest(trainer.folder)
    pool = Trainer(folder / "run", *overrides).pool
    module, episodes = export.play_in_env(trainer.config, pool, policy, trainer.link)
    return module, export.write(module, "c", folder / "policy.c", trainer.config, policy), episodes


class Adding(torch.nn.Module):
    """Gives its inputs' sum times a factor, and its last input reversed."""

    def __init__(self, factor):
        super().__init__()
        self.factor = torch.tensor([factor, factor + 1])

    def forward(self, *given):
        total = sum(given) * self.factor
        return [total, given[-1].flip(1), total.isnan().any()]


def write_adding(path, factor, inputs=("observation", "state"), notes=None):
    examples = {name: torch.zeros(1, 2) for name in inputs}
    return source.write(Adding(factor), examples, ["action", "next_state"], path, [], notes or {})


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_policy_acts_in_c_as_in_evaluation(tmp_path, name):
    module, play, episodes = exported(tmp_path, *CASES[name])
    export_check.require_same(module, play, episodes, lambda: None)
    require_no_warning(tmp_path / "policy.c")


def test_a_nan_gives_no_action_unless_the_policy_leaves_that_entry_out(tmp_path):
    _, play, _ = exported(tmp_path, "agent=dqn", "env=cartpole", "env.leave_out=0")
    (action,) = play([np.float32([[math.nan, 0, 0, 0]])])
    assert action == play([np.float32([[0, 0, 0, 0]])])[0]
    with pytest.raises(Refused, match="has a NaN"):
        play([np.float32([[0, math.nan, 0, 0]])])


def test_a_mask_that_leaves_one_part_nothing_to_choose_gives_no_action(tmp_path):
    several = "env.kwargs={source: observation, does: several}"
    module, play, episodes = exported(tmp_path, "agent=dqn", *MASKED, several)
    export_check.require_same(module, play, episodes, lambda: None)
    board, mask = (each[:1].numpy() for each in module.examples())
    mask[0, 0] = True
    with pytest.raises(Refused, match="leaves nothing to choose"):
        play([board, mask])


def test_the_docs_example_prints_the_action_of_the_runs_policy(tmp_path):
    overrides = ["agent=ppo", "env=cartpole", "runtime=local", "budget=small", "eval.every_steps=0"]
    run = api.train([*overrides, "train.steps=4096", f"run.root={tmp_path}"]).path
    done = api.export(run, format="c")
    assert done.path == run / "export/latest.c"
    assert done.played_steps >= export_check.MOST_STEPS

    (example,) = re.findall(r"^```c\n(.*?)^```", (ROOT / "docs/exports.md").read_text(), re.M | re.S)
    (declaration,) = re.findall(r"^int policy_act.*", example, re.M)
    assert declaration in done.path.read_text()
    (tmp_path / "main.c").write_text(example)
    assert api.load_policy(run).act([0, 0, 0.1, 1]) == 1
    assert output_of_program(tmp_path, "main.c", done.path).strip() == "1"


def test_two_policies_share_a_program_and_each_may_update_its_state_in_place(tmp_path):
    write_adding(tmp_path / "left.c", 2.0)
    write_adding(tmp_path / "right.c", 5.0)
    (tmp_path / "main.c").write_text("""
#include <stdio.h>
#define POLICY_ACT left_act
#include "left.c"
#define POLICY_ACT right_act
#include "right.c"

int main(void)
{
    float observation[2] = {1, 1}, state[2] = {0, 10}, left[2], right[2];
    int failed;
    if (left_act(observation, state, left, state) || right_act(observation, state, right, state)) return 1;
    observation[0] = NAN;
    failed = left_act(observation, state, left, state);
    printf("%d %d %d %d ", (int)left[0], (int)left[1], (int)right[0], (int)right[1]);
    printf("%d %d", (int)state[1], failed);
    return 0;
}
""")
    assert output_of_program(tmp_path, "main.c") == "2 33 55 6 10 1"


def test_users_text_stays_text(tmp_path):
    keys = [*AWKWARD, "a b", "a-b", "x" * 90, "x" * 91, "", "__LINE__"]
    names = [f"observation.{key}" for key in keys]
    path = tmp_path / "policy.c"
    signature = write_adding(path, 1.0, names, {"env": "".join(AWKWARD), "statistics": '{"a": [0.5]}'})
    require_no_warning(path)
    action, _ = compiled.read(path, signature)([np.float32([[2**place, 0]]) for place in range(len(names))])
    assert action[0, 0] == 2 ** len(names) - 1

    comment = path.read_text("ascii").partition("*/")[0]
    assert list(map(json.loads, re.findall(r'takes (".*"), of shape', comment))) == names
    assert json.loads(re.search(r"env: (.*)", comment)[1]) == "".join(AWKWARD)
    assert json.loads(re.search(r"statistics: (.*)", comment)[1]) == {"a": [0.5]}


def test_fast_math_is_refused_by_the_file(tmp_path):
    write_adding(tmp_path / "policy.c", 1.0)
    done = run_compiler(COMPILERS[-1], tmp_path, "-ffast-math", "-c", "policy.c")
    assert done.returncode != 0
    assert "relies on infinities and NaNs" in done.stderr


def test_an_earlier_export_may_be_replaced_and_a_users_own_c_may_not(tmp_path):
    path = tmp_path / "main.c"
    write_adding(path, 1.0)
    assert exporting.destination(RunFolder(tmp_path), path, "c", Choice()) == path
    path.write_text("int main(void) { return 0; }")
    with pytest.raises(Refused, match="is no earlier export"):
        exporting.destination(RunFolder(tmp_path), path, "c", Choice())
