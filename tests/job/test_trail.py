"""`exact` is measured: in the probe's rehearsal of a restart, and on every stretch that runs twice."""

import os
import platform
import shutil
import subprocess
import sys
import textwrap

import pytest

from harness import api
from harness.config.compose import compose
from harness.host.supervise.progress import SILENT
from harness.host.supervise.record_updater import RecordUpdater
from harness.job.trail import Trail
from harness.storage.folder import RunFolder
from harness.storage.journal import Journal
from harness.storage.record import Provenance, Record
from harness.worker import numerics
from harness.worker.protocol import messages
from tests.inprocess import Trainer
from tests.support import ENVS, QUICK, flip

HIDING = """
    import time
    import numpy as np
    from harness import job

    run = job.current(wakes_at=0, fails=False)
    assert not (run.settings["fails"] and run.is_resumed), "it cannot go on"
    weights, hidden = np.zeros(3), 0
    run.track(weights=weights)
    for step in run.steps():
        hidden += 1
        weights += np.random.random(3) * (hidden if step >= run.settings["wakes_at"] else 1)
        time.sleep(0.002 * (step > 10_000))
"""


@pytest.fixture
def hiding(tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "train.py").write_text(textwrap.dedent(HIDING))
    script = ["agent=script", "agent.path=train.py", f"env.code={code}", "runtime=local"]
    return [*script, "budget.memory=512MiB", f"run.root={tmp_path}"]


def test_a_counter_that_a_script_hides_is_caught_and_named_in_the_probe(hiding):
    (reason,) = api.plan(hiding).inexact_reasons
    assert "in the probe" in reason
    assert "run.track()" in reason
    assert "differed too: hidden." in reason


MIXED = """
    import time
    import numpy as np, torch
    from harness import job

    run = job.current(hides=False)
    net, table, turns, clock = torch.nn.Linear(1, 1), np.zeros(3), 0, {"s": 0.0}
    began = time.time()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    run.track(net=net, optimizer=optimizer, table=table, clock=clock)
    for step in run.steps():
        clock["s"] = now = time.time()
        steps_per_s = int(step / (now - began))
        turns += run.settings["hides"]
        table += turns if run.settings["hides"] else 1
        net(torch.rand(1)).backward()
        if step == 70:
            optimizer.step()
"""


@pytest.mark.parametrize("hides", [False, True])
def test_gradients_are_kept_and_arrays_beside_a_network_are_checked_but_no_clock(hiding, tmp_path, hides):
    (tmp_path / "code/train.py").write_text(textwrap.dedent(MIXED))
    planned = api.plan([*hiding, f"agent.settings.hides={hides}", "train.steps=100", "budget.memory=1GiB"])
    if hides:
        (reason,) = planned.inexact_reasons
        assert "tracked values differed" in reason
    else:
        assert planned.inexact_reasons == []


@pytest.mark.parametrize("change", ["hidden += 1", "hidden += 0.1", "hidden = (hidden or 1) * 0.999"])
def test_a_variable_that_a_restart_loses_is_named_though_it_first_matters_late(hiding, tmp_path, change):
    (tmp_path / "code/train.py").write_text(textwrap.dedent(HIDING).replace("hidden += 1", change))
    (reason,) = api.plan([*hiding, "agent.settings.wakes_at=10000", "train.steps=5000"]).inexact_reasons
    assert "variable hidden starts again" in reason


def test_a_script_that_could_not_restart_is_refused_before_it_trains(hiding):
    with pytest.raises(api.Refused, match=r"could not go on after a restart.*it cannot go on"):
        api.plan([*hiding, "agent.settings.fails=true"])


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_state_that_first_matters_at_step_10000_is_caught_at_the_first_restart_after(
    new_run, hiding, tmp_path, ending
):
    unseen = textwrap.dedent(HIDING).replace("np.zeros(3), 0", "np.zeros(3), np.zeros(1)")
    (tmp_path / "code/train.py").write_text(unseen)
    run = new_run(
        *hiding[:-1], "agent.settings.wakes_at=10000", "train.steps=12500", "checkpoint.every_steps=2550"
    )
    assert run.start().until(lambda: run.record.get("steps", 0) > 10_250), run.output
    assert run.record["exact"]
    if ending == "kill":
        run.job("trainer").kill()
    else:
        assert api.stop(run.path)
        run.wait()
        run.resume()
    assert run.wait() == 0, run.output
    (caught,) = run.events("inexact")
    (resumed,) = run.events("resume")
    assert caught["step"] == resumed["step"] + 1
    assert run.record["exact"] is False


def test_an_env_that_is_another_in_each_process_is_caught_in_the_probe(tmp_path):
    overrides = [
        "env=gym",
        "env.id=awkward:ByProcess",
        f"env.code={ENVS}",
        "runtime=local",
        f"run.root={tmp_path}",
    ]
    (reason,) = api.plan([*QUICK, *overrides, "budget.memory=1GiB", "eval.every_steps=0"]).inexact_reasons
    assert "in the probe" in reason
    assert "get_state()" in reason


def test_our_own_loop_is_held_against_its_trail_too(tmp_path):
    overrides = [*QUICK, "env=cartpole", "train.steps=400", "checkpoint.every_steps=200"]
    Trainer(tmp_path, *overrides).train()
    shutil.rmtree(tmp_path / "ckpt/400")
    resumed = Trainer(tmp_path, *overrides)
    next(resumed.parts.agent.module.parameters()).data += 1e-6
    (caught,) = resumed.train().sent("inexact")
    assert caught["step"] == 201
    assert "the weights differed" in caught["reason"]


def test_a_damaged_trail_accuses_nobody(tmp_path):
    path = tmp_path / "trail"
    trail = Trail(path, 0, lambda: {"weights": 1})
    for step in (1, 2):
        trail.mark(step)
    for offset in range(path.stat().st_size):
        flip(path, offset)
        again = Trail(path, 0, lambda: {"weights": 1})
        assert [again.after_turn(step, -1) for step in (1, 2)] == [None, None]
        flip(path, offset)
    assert "weights differed" in Trail(path, 0, lambda: {"weights": 2}).after_turn(1, -1)


@pytest.mark.parametrize(
    ("overrides", "is_foreign"),
    [
        (["env=carla_stub", "callbacks=[harness.rl.StopAtReturn]"], False),
        (["env=atari", "agent=ppo"], False),
        (["env=gym", "env.id=FrozenLake-v1"], True),
        (["env=cartpole", "env.wrappers=[awkward:Tally]"], True),
        (["env=pendulum", "agent=sac", "agent.learner=mine:Learner"], True),
    ],
)
def test_only_code_that_is_not_ours_pays_for_a_rehearsal(overrides, is_foreign):
    assert compose(overrides).has_foreign_code == is_foreign


@pytest.mark.parametrize(
    ("before", "after", "is_exact"),
    [
        ({"cpu": "virtual", "numerics": "a"}, {"cpu": "virtual", "numerics": "b"}, False),
        ({"cpu": "one", "numerics": "a"}, {"cpu": "other", "numerics": "a"}, True),
        ({"cpu": "one"}, {"cpu": "one", "numerics": "a"}, True),
        ({"cpu": "one"}, {"cpu": "other", "numerics": "a"}, False),
    ],
)
def test_machines_are_told_apart_by_their_numbers(tmp_path, before, after, is_exact):
    folder = RunFolder(tmp_path)
    folder.make_subfolders()
    provenance = Provenance(command=[], created="", inputs_sha256={}, setting=before | {"image": "none"})
    record = Record(plan={}, provenance=provenance, config={}, checkpoint_step=10)
    RecordUpdater(Journal(folder, record), SILENT, None).report(messages.Setting(setting=after))
    assert record.exact == is_exact
    assert record.provenance.latest["numerics"] == after["numerics"]


def test_the_fingerprint_repeats_and_moves_with_the_instructions_that_a_cpu_offers():
    program = "import torch; from harness.worker import numerics; print(numerics.fingerprint(convolves=True))"
    plain = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
    environment = {name: value for name, value in os.environ.items() if name != "MKL_CBWR"} | plain
    older = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    ours = numerics.fingerprint(convolves=True)
    assert numerics.fingerprint(convolves=True) == ours
    assert len(older.stdout.strip()) == 16
    if platform.machine() == "x86_64":
        assert older.stdout.strip() != ours
