"""Compiled functions under the harness: restarts, evaluation, the probe and exports."""

import numpy as np
import onnxruntime
import pytest

from bootstrap import ROOT
from driver import Run
from harness import api
from tests import restarts
from tests.support import ENVS

COUNTING = ["agent=custom", "agent.target=compiled_agents:Counting", "env=gym", "env.id=shapes:Sign"]


def test_a_compiled_agent_learns_and_a_kill_and_evaluations_change_no_bit(tmp_path):
    whole = restarts.unbroken(tmp_path / "whole", COUNTING)
    watched = [*COUNTING, "checkpoint.every_steps=50", "eval.every_steps=100"]
    killed = restarts.restarted(tmp_path / "killed", watched, 170, "kill")
    assert killed.run.is_resumed
    assert killed.run.inexact_reasons == []
    assert killed.result[:2] == whole.result[:2]
    assert whole.parts.agent.updates == restarts.STEPS
    assert whole.parts.evaluator.run(0).mean_return > 16


@pytest.mark.slow
def test_a_killed_trainer_and_a_resumed_run_trace_nothing_again(tmp_path):
    job = [*COUNTING, "agent.target=counted_traces:Counting", f"env.code={ENVS}", "runtime=local"]
    job += ["checkpoint.every_steps=500", "eval.every_steps=0", "replay.capacity=1000"]
    whole = Run(tmp_path / "whole", *job, "train.steps=3000").start()
    assert whole.wait() == 0, whole.output
    broken = Run(tmp_path / "broken", *job, "train.steps=2500").start()
    try:
        broken.until(lambda: any(each["step"] >= 500 for each in broken.events("checkpoint")), every_s=0.01)
        broken.job("trainer").kill()
        assert broken.wait() == 0, broken.output
        assert broken.resume("train.steps=3000").wait() == 0, broken.output
    finally:
        broken.end()
    traces = [(run.path / "run.log").read_text().count("tracing ") for run in (whole, broken)]
    assert len(broken.events("resume")) == 2
    assert traces[0] > 0
    assert traces[1] == traces[0]
    assert broken.result == whole.result


@pytest.mark.slow
def test_a_compiled_agent_passes_the_probe_and_its_export_acts_as_its_policy(tmp_path):
    run = api.train(
        [*COUNTING, f"env.code={ENVS}", "runtime=local", "train.steps=400", f"run.root={tmp_path}"]
    )
    assert run.record.exact is True, run.message
    policy = api.load_policy(run.path)
    session = onnxruntime.InferenceSession(api.export(run.path).path)
    seen = np.random.default_rng(0).normal(size=(50, session.get_inputs()[0].shape[1])).astype(np.float32)
    (exported,) = session.run(["action"], {"observation": seen})
    assert list(map(policy.act, seen)) == exported.tolist()


@pytest.mark.slow
def test_the_examples_sac_learns_to_swing_the_pendulum_up(tmp_path):
    own = ["agent=custom", "agent.target=sac:Sac", f"env.code={ROOT / 'examples'}", "agent.settings.width=64"]
    run = api.train([*own, "env=pendulum", "runtime=local", "train.steps=12000", f"run.root={tmp_path}"])
    assert run.record.exact is True, run.message
    assert np.mean(api.evaluate(run.path, episodes=10).returns) > -300
