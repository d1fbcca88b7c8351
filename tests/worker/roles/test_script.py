"""A user's own script under a supervisor, with and without harness.job."""

import csv
import json
import signal
import subprocess
import sys
import textwrap

import pytest

from driver import Sweep
from harness import api
from tests.support import harness

LEAKY = """
    import os, pathlib, time
    saved, held = pathlib.Path("step.txt"), []
    for step in range(int(saved.read_text()) if saved.exists() else 0, 96):
        held.append(b"." * 2**23)
        pathlib.Path("next").write_text(str(step + 1))
        os.replace("next", saved)
        time.sleep(0.03)
    print("got to the end")
"""
COUNTING = """
    import sys, time
    from harness import job
    run = job.current(rate=1.0, pause=0.0, leave="")
    state = {"total": 0}
    run.track(state=state)
    for step in run.steps():
        time.sleep(run.settings["pause"])
        state["total"] += run.settings["rate"]
        run.log(total=state["total"])
        if step == 7 and run.settings["leave"]:
            sys.exit(int(run.settings["leave"][-1]))
    print("total", state["total"])
"""


@pytest.fixture
def script(tmp_path):
    def write(source, name="train.py"):
        folder = tmp_path / "project"
        folder.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))
        return [
            "agent=script",
            f"agent.path={name}",
            f"env.code={folder}",
            "runtime=local",
            "budget.memory=512MiB",
        ]

    return write


@pytest.mark.docker
def test_an_unmodified_script_that_leaks_three_times_its_cap_finishes_from_its_own_saves(new_run, script):
    run = new_run(*script(LEAKY), "runtime=docker", "budget.memory=256MiB", "train.retries=1").start()
    assert run.wait() == 0, run.output
    assert len(run.events("oom")) >= 3
    assert run.record["exact"] is False
    assert "plan cannot know" in run.output
    assert "got to the end" in (run.path / "run.log").read_text()
    assert 200 < run.record["peak_bytes"] / 2**20 < 300
    assert "trainer: out of memory" in api.report(run.path).read_text()
    assert "already done" in harness("resume", run.path).stdout


@pytest.mark.parametrize(
    ("first", "tries"),
    [
        ("open('a.log', 'a').write('x'); open('same', 'w').write('x')", 4),
        ("open(f'out-{time.time()}', 'w')", 21),
    ],
    ids=["writes only logs", "writes a new file at each start"],
)
def test_a_script_that_always_fails_ends_with_its_diagnosis(new_run, script, tmp_path, first, tries):
    run = new_run(*script(f"import json, time\n{first}\nprint('loading')\njson.loads('oops')\n")).start()
    assert run.wait() == 1
    assert len(run.events("crash")) == tries
    message = run.record["message"]
    assert f'File "{tmp_path}/project/train.py", line 4' in message
    assert "JSONDecodeError" in message
    assert "  loading" in message
    assert str(run.path / "run.log") in message


def test_any_command_runs_from_the_current_folder_with_its_words_as_they_are(script, tmp_path):
    script("import json, sys\njson.dump([open('notes.txt').read(), *sys.argv[1:]], open('out.json', 'w'))")
    (tmp_path / "project/notes.txt").write_text("here")
    words = ["${HOME}", "\\${x}\\", "a b,c'\"", "--seed={seed}", "{'a': 1}", "$(false)", "", "--", "é\n"]
    overrides = ["runtime=local", "seed=3", "agent.settings.lr=0.5", f"run.root={tmp_path}", "run.name=r"]
    done = harness("run", *overrides, "--", "python", "train.py", *words, cwd=tmp_path / "project")
    assert done.returncode == 0, done.stdout + done.stderr
    words[3] = "--seed=3"
    assert json.loads((tmp_path / "r/work/out.json").read_text()) == ["here", *words, "--lr=0.5"]
    assert not (tmp_path / "project/out.json").exists()


@pytest.mark.parametrize("handler", ["", "signal.signal(signal.SIGTERM, lambda *_: sys.exit())"])
def test_a_stop_reaches_a_script_as_the_signal_that_it_saves_at(new_run, script, handler):
    waiting = "try:\n    open('up', 'w')\n    time.sleep(99)\nfinally:\n    open('saved', 'w')"
    run = new_run(*script(f"import signal, sys, time\n{handler}\n{waiting}")).start()
    assert run.until((run.path / "work/up").exists)
    assert api.status(run.path)["state"] == "running"
    assert api.stop(run.path) is True
    assert run.wait() == 130
    assert (run.path / "work/saved").exists()
    assert run.record["state"] == "stopped"


def test_a_script_that_is_piped_into_tee_can_print_while_it_saves(new_run, script):
    waiting = (
        "try:\n    open('up', 'w')\n    time.sleep(99)\nfinally:\n    time.sleep(0.3)\n    print('saving')"
    )
    overrides = [
        *script(f"import time\n{waiting}"),
        "agent.path=null",
        "agent.args=sh -c 'python train.py | tee out'",
    ]
    run = new_run(*overrides).start()
    assert run.until((run.path / "work/up").exists), run.output
    assert api.stop(run.path) is True
    assert (run.path / "work/out").read_text() == "saving\n"


def test_a_script_that_hangs_is_told_where(new_run, script):
    source = "import threading\ndef wait():\n    threading.Event().wait()\nwait()"
    run = new_run(*script(source), "train.timeout_s=1", "train.retries=1").start()
    assert run.wait() == 1
    assert "hung" in run.record["message"]
    assert 'train.py", line 3 in wait' in run.record["message"]


def test_the_stacks_of_several_hung_processes_do_not_run_into_each_other(new_run, script):
    source = (
        "import os, threading\ndef wait(depth):\n    wait(depth - 1) if depth else threading.Event().wait()"
    )
    run = new_run(
        *script(f"{source}\nos.fork()\nos.fork()\nwait(60)"), "train.timeout_s=1", "train.retries=1"
    )
    assert run.start().wait() == 1
    assert (run.path / "run.log").read_text().count('train.py", line 3 in wait\n') == 2 * 4 * 61


def test_a_sweep_gives_each_script_its_settings(new_run, script):
    overrides = [
        *script("import sys\nprint(*sys.argv[1:])"),
        "agent.args=[-s,'{seed}']",
        "agent.settings.lr=1,2",
    ]
    sweep = new_run(*overrides, "sweep.memory=3GiB", kind=Sweep).start("-m")
    assert sweep.wait() == 0, sweep.output
    assert "-s 0 --lr=2" in (sweep.job_run(1).path / "run.log").read_text()


def test_a_job_stops_between_two_turns_and_skips_what_follows_its_loop(new_run, script):
    run = new_run(*script(COUNTING), "agent.settings.pause=0.01", "train.steps=400").start()
    assert run.until(lambda: run.record.get("steps")), run.output
    run.supervisor.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert "total" not in run.output
    assert run.events("checkpoint")[-1]["reason"] == "stop"
    assert run.resume().wait() == 0
    assert "total 400.0" in run.output
    assert run.record["exact"] is True


@pytest.mark.parametrize(("code", "state", "step"), [(0, "done", 8), (3, "failed", 7)])
def test_a_job_that_leaves_its_loop_is_done_only_if_it_exits_with_zero(new_run, script, code, state, step):
    run = new_run(*script(COUNTING), f"agent.settings.leave=exit{code}", "train.retries=1").start()
    run.wait()
    assert run.record["state"] == state, run.output
    assert run.record["checkpoint_step"] == step, run.output


@pytest.mark.slow
def test_a_search_compares_jobs_by_what_they_log(new_run, script):
    overrides = ["search.space={agent.settings.rate: [1, 5]}", "search.metric=total", "search.trials=3"]
    overrides += ["search.grace_steps=8"]  # Pruning would give a trial the score of an earlier step.
    search = new_run(
        "search", *script(COUNTING), *overrides, "train.steps=8", "sweep.memory=3GiB", kind=Sweep
    )
    assert search.start().wait() == 0, search.output
    done = [row for row in search.table if row["state"] == "done"]
    assert done
    assert [float(row["score"]) for row in done] == [4.5 * int(row["overrides"][-1]) for row in done]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("job.current().track(state={'file': open(__file__)})", "state.file cannot be saved"),
        ("job.current().envs()", "the config names no env"),
        ("job.current()", "ended before it came to run.steps"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_training(script, tmp_path, source, message):
    with pytest.raises(api.Refused, match=message):
        api.train([*script(f"from harness import job\n{source}"), f"run.root={tmp_path}/runs"])
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("sidecar", [False, True])
def test_a_script_that_is_imported_for_its_env_is_told_to_guard_its_training(script, tmp_path, sidecar):
    source = "from gymnasium.envs.classic_control import CartPoleEnv as Pole\nfrom harness import job\n"
    overrides = [*script(source + "job.current().envs()"), "env.id=train:Pole", f"env.sidecar={sidecar}"]
    with pytest.raises(api.Refused, match="Put the training under `if __name__"):
        api.plan([*overrides, f"run.root={tmp_path}"])


def test_a_setting_that_reaches_the_script_as_an_argument_is_not_called_unread(script, tmp_path):
    overrides = script("from harness import job\nlist(job.current().steps())")
    settings = ["agent.settings.lr=0.1", "agent.settings.typo=1", "agent.args='--lr {lr}'"]
    warnings = api.plan([*overrides, *settings, f"run.root={tmp_path}"]).warnings
    assert warnings == ["The script did not read agent.settings.typo in the probe. Is it mistyped?"]


def test_a_seed_that_would_not_reach_a_plain_script_is_refused(script, tmp_path):
    with pytest.raises(api.Refused, match=r"seed would not reach the script.*--seed=\{seed\}"):
        api.plan([*script("print()"), "seed=3", f"run.root={tmp_path}"])


def test_a_job_under_torchrun_is_refused_in_our_words(script, tmp_path):
    source = "import torch\nfrom harness import job\ntorch.distributed.init_process_group('gloo')\n"
    overrides = script(source + "job.current()\ntorch.distributed.barrier()")
    launcher = "python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 train.py"
    overrides += ["agent.path=null", f"agent.args='{launcher}'", "budget.memory=3GiB"]
    with pytest.raises(api.Refused, match="A job has one training process, and this command started 2"):
        api.plan([*overrides, "env.variables.GLOO_SOCKET_IFNAME=lo", f"run.root={tmp_path}"])


def test_a_job_with_envs_of_its_own_says_that_it_is_not_exact(script, tmp_path):
    source = "import gymnasium\nenv = gymnasium.make('CartPole-v1')\n"
    source += "from harness import job\nlist(job.current().steps())"
    assert "envs of its own" in api.plan([*script(source), f"run.root={tmp_path}"]).inexact_reasons[0]


def test_a_job_runs_under_plain_python_and_goes_on_by_its_name(script, tmp_path):
    script(COUNTING)
    for steps, total in ((3, 6), (5, 10)):
        command = [sys.executable, "train.py", f"train.steps={steps}", "agent.settings.rate=2", "run.name=r"]
        done = subprocess.run(command, cwd=tmp_path / "project", capture_output=True, text=True)
        assert done.stdout == f"total {total}.0\n", done.stderr
    run = tmp_path / "project/runs/r"
    assert api.status(run)["state"] == "done"
    assert api.verify(run).good_checkpoints == [3, 5]
    assert [row["total"] for row in csv.DictReader((run / "metrics.csv").open())] == ["6"]


def test_a_plain_python_run_that_goes_on_with_an_edited_script_is_not_exact(script, tmp_path):
    reasons = []
    for steps, source in ((2, COUNTING), (4, COUNTING), (6, COUNTING.replace("rate=1.0", "rate=2.0"))):
        script(source)
        command = [sys.executable, "train.py", f"train.steps={steps}", "run.name=r"]
        subprocess.run(command, cwd=tmp_path / "project", check=True)
        reasons.append(json.loads((tmp_path / "project/runs/r/run.json").read_text())["inexact_reasons"])
    assert reasons == [[], [], ["train.py was edited before the run went on."]]


@pytest.mark.slow
def test_a_script_goes_on_with_a_code_update_which_is_probed_first(new_run, script, tmp_path):
    broken = COUNTING.replace('time.sleep(run.settings["pause"])', "assert run.probe or step < 30")
    run = new_run(*script(broken), "train.steps=40", "train.retries=1").start()
    assert run.wait() == 1
    (tmp_path / "other").mkdir()
    assert "none of the files" in harness("resume", run.path, f"env.code={tmp_path / 'other'}").stderr
    script(COUNTING.replace("run.track(", "1 / 0, run.track("))
    assert harness("resume", run.path, f"env.code={tmp_path / 'project'}").returncode == 2
    assert run.record["mended"] == []
    script(COUNTING)
    assert run.resume(f"env.code={tmp_path / 'project'}").wait() == 0, run.output
    assert "total 40" in run.output
    assert len(run.record["mended"]) == 1
    assert run.record["exact"] is True
