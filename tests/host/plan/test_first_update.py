import pytest

from harness.api.training import Result
from harness.cli import reports
from harness.config.compose import compose
from harness.host.plan import planner
from harness.host.plan.first_update import too_short
from harness.storage.record import Provenance, Record
from tests.inprocess import Trainer


@pytest.mark.parametrize(
    "overrides",
    [
        ["agent=ppo", "agent.rollout_steps=10", "train.envs=4"],
        ["agent=dqn", "agent.learning_starts=9"],
        ["agent=dqn", "agent.learning_starts=9", "agent.update_every_steps=7", "train.envs=3"],
        ["agent=ppo", "agent.rollout_steps=10", "train.envs=4", "train.overlap=true"],
    ],
)
def test_a_run_is_too_short_just_if_it_has_no_update(tmp_path, overrides):
    trainer = Trainer(tmp_path, *overrides, "env=cartpole", "agent.hidden=[4]")
    loop = trainer.parts
    (optimizer,) = trainer.parts.agent.optimizers.values()
    next(trainer.run.steps())
    while not optimizer.updates:
        loop.take_turn()
        steps = range(trainer.run.step - loop.agent.envs + 1, trainer.run.step + 1)
        for step in steps:
            is_too_short = bool(too_short(trainer.config.plain(), {}, step))
            assert is_too_short == (optimizer.updates == 0)


def test_the_plan_and_the_closing_words_both_say_so(tmp_path):
    config = compose(["agent=ppo", "env=cartpole", "train.steps=20", f"run.root={tmp_path}"])
    planned = planner.plan_unsupervised(config, archives_code=False)
    provenance = Provenance(command=[], created="", inputs_sha256={})
    record = Record(plan=planned.plan.model_dump(), provenance=provenance, config=config.plain(), steps=20)
    (warning,) = planned.warnings
    assert "first update comes at step 1,024. Set train.steps=1024 or more, or lower agent.rollout" in warning
    assert reports.ending(Result(tmp_path, "done", None, 0, record)).startswith(f"{warning}\nDone")


def test_the_plan_points_out_a_rollout_that_is_one_step_deep(tmp_path):
    config = compose(["agent=ppo", "env=cartpole", "train.envs=1024", f"run.root={tmp_path}"])
    (warning,) = planner.plan_unsupervised(config, archives_code=False).warnings
    assert "only 1 of each env's steps" in warning
    assert "agent.rollout_steps=32768" in warning
