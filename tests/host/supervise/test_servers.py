"""Whole runs on a real TCP simulator, tests/tcp_sim."""

import json
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from bootstrap import ROOT
from driver import Run, is_gone, until
from harness.util import ports
from tests.inprocess import Trainer

SIM = ROOT / "tests/tcp_sim"
TANK = ["env=gym", "env.id=client:Tank", f"env.code={SIM}", "agent=dqn", "agent.hidden=[8]"]
TANK += ["agent.learning_starts=100", "train.log_every_steps=200", "eval.every_steps=400", "eval.episodes=2"]
TANK += ["eval.best_episodes=2", "replay.capacity=1000", "budget.memory=2500MiB"]
SERVED = [*TANK, "env.server.memory=200MiB", "env.kwargs.host={host}", "env.kwargs.port={port}"]
STEPS = "train.steps=2400"
FAILURES = ("crash", "hang", "oom")


def command(*options):
    return f"env.server.command=python sim.py {{port}} {' '.join(options)}"


def simulators(run):
    """Returns the run's simulators, the oldest first."""
    found = []
    for process in run.workers():
        with suppress(psutil.Error):
            if process.cmdline()[1:2] in (["sim.py"], [f"{SIM}/sim.py"]):
                found.append(process)
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def strike(run, process, number):
    """Sends the signal, and waits until the run has noted a failure and got further."""
    known = len(run.events(*FAILURES))
    process.send_signal(number)
    assert run.until(lambda: len(run.events(*FAILURES)) > known), run.output
    step = run.events(*FAILURES)[-1]["step"]
    assert run.until(lambda: run.record["steps"] > step), run.output


def harness(*arguments):
    return subprocess.run([sys.executable, "-m", "harness", *arguments], capture_output=True, text=True)


@pytest.fixture
def own_servers(monkeypatch):
    """Starts servers as a user would, and gives their addresses."""
    monkeypatch.syspath_prepend(SIM)
    monkeypatch.setenv("HARNESS_SERVER", "")
    started = []

    def start(*options):
        reservation = ports.reserve(1)
        process = subprocess.Popen([sys.executable, SIM / "sim.py", str(reservation.first), *options])
        started.append((process, reservation))
        until(lambda: ports.accepts(ports.LOOPBACK, reservation.first))
        return f"{ports.LOOPBACK}:{reservation.first}"

    yield start
    for process, reservation in started:
        process.kill()
        process.wait()
        reservation.release()


def test_the_users_servers_each_get_one_runner_and_evaluation_changes_no_weight(tmp_path, own_servers):
    addresses = [own_servers() for _ in range(3)]
    overrides = [*TANK, "train.runners=2", "train.steps=400"]
    evaluated = Trainer(tmp_path / "a", *overrides, f"env.server.address=[{','.join(addresses)}]").train()
    plain = Trainer(tmp_path / "b", *overrides, f"env.server.address=[{addresses[2]},{addresses[0]}]").train()
    apart = f"env.server.address={own_servers('--worlds')}"
    shared = Trainer(tmp_path / "c", *overrides, apart, "env.server.shared=true").train()
    assert len(evaluated.sent("evaluation")) == 1
    assert plain.sent("evaluation") == []
    assert evaluated.result[:2] == plain.result[:2]
    assert evaluated.result == shared.result


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run with two runners and no evaluation, whose budget has no room for that."""
    overrides = [*SERVED, command(), "train.runners=2", STEPS, "runtime=local", "budget.memory=1800MiB"]
    run = Run(tmp_path_factory.mktemp("unbroken") / "run", *overrides, "env.server.memory=220MiB")
    assert run.start().wait() == 0, run.output
    return run


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("runtime", ["local", pytest.param("docker", marks=pytest.mark.docker)])
def test_each_fault_replaces_one_server_and_leaves_the_weights(new_run, unbroken, runtime):
    overrides = [command("--step-s=0.012"), "train.runners=2", STEPS, "env.timeout_s=4", f"runtime={runtime}"]
    run = new_run(*SERVED, *overrides).start()
    assert run.until(lambda: run.events("evaluation")), run.output
    first, second, evaluations = simulators(run)
    strike(run, first, signal.SIGKILL)
    strike(run, simulators(run)[-1], signal.SIGUSR1)
    strike(run, simulators(run)[-1], signal.SIGSTOP)
    assert not is_gone(second)
    assert not is_gone(evaluations)
    strike(run, evaluations, signal.SIGKILL)
    everything = run.workers()
    assert run.wait() == 0, run.output

    failures = [(event["role"], event["kind"]) for event in run.events(*FAILURES)]
    assert failures == [("server", "crash"), ("server", "oom"), ("sim", "hang"), ("server", "crash")]
    assert run.events("oom")[0]["cap_bytes"] == 200 * 2**20
    assert "server for evaluation crashed (signal SIGKILL)" in run.output
    assert [event["failed_episodes"] for event in run.events("evaluation")] == [0] * 6
    assert run.record["restarts"] == 0
    assert run.record["exact"] is True
    assert run.result[:2] == unbroken.result[:2]
    until(lambda: all(map(is_gone, everything)), timeout_s=10)  # A killed process takes a moment to go.


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_run_with_no_room_says_so_and_is_evaluated_and_exported_afterwards(unbroken):
    assert unbroken.events("evaluation") == []
    assert "no evaluation during training" in unbroken.output
    assert "{port}" in (unbroken.path / "config.yaml").read_text()
    evaluated = harness("eval", unbroken.path, "--json")
    assert json.loads(evaluated.stdout)["episodes"] == 10, evaluated.stderr
    exported = harness("export", unbroken.path)
    assert exported.returncode == 0, exported.stderr


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.docker
def test_an_image_of_its_own_ends_with_a_killed_supervisor_and_the_run_goes_on(new_run, unbroken, engine):
    words = f"env.server.command=[/opt/venv/bin/python,{SIM}/sim.py,{{port}},--step-s=0.005]"
    image = [words, f"env.server.image={engine.image_id}", f"env.data={SIM}", "env.server.evaluation=false"]
    run = new_run(*SERVED, *image, "train.runners=2", STEPS, "runtime=docker").start()
    assert run.until(lambda: run.record.get("steps")), run.output
    strike(run, simulators(run)[0], signal.SIGUSR1)
    everything = run.workers()
    run.end()
    until(lambda: all(map(is_gone, everything)) and not run.containers(), timeout_s=60)
    assert run.resume().wait() == 0, run.output
    assert [event["role"] for event in run.events("oom")] == ["server"]
    assert run.result[:2] == unbroken.result[:2]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_local_server_with_a_check_of_the_users_ends_with_its_keeper_and_its_supervisor(new_run):
    check = ["env.server.ready=client:greets", "env.variables.GREETING=hi", command("--loading-s=1.5")]
    endless = ["train.steps=1000000", "eval.every_steps=0", "env.skip_failing_episodes=true"]
    run = new_run(*SERVED, *check, *endless, "runtime=local").start()
    assert run.until(lambda: run.record.get("steps")), run.output
    strike(run, simulators(run)[0], signal.SIGKILL)
    (second,) = simulators(run)
    strike(run, run.keepers("server")[0], signal.SIGKILL)
    assert is_gone(second)
    everything = run.workers()
    run.end()
    until(lambda: all(map(is_gone, everything)), timeout_s=60)
    assert [event["role"] for event in run.events(*FAILURES)] == ["server", "server"]
    assert run.events("skipped") == []


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_server_for_one_connection_that_ignores_its_seed_gets_through_the_probe(new_run):
    once = [command("--once", "--noisy"), "env.server.ready=listen"]
    run = new_run(*SERVED, *once, "train.steps=400", "runtime=local")
    assert run.start().wait() == 0, run.output
    assert run.events(*FAILURES) == []
    assert len(run.events("evaluation")) == 1


@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([command("--fail=exit")], ["server crashed (exit code 1)", "No licence for the tank."]),
        ([command("--fail=never"), "env.start_timeout_s=5"], ["not up within 5 s", "The tank is filling."]),
        (["env.server.command=[./absent,{port}]"], ["cannot run ./absent: No such file"]),
        ([command(), "env.server.shared=true"], ["holds only one world"]),
    ],
    ids=["dies", "never up", "no program", "not shared"],
)
def test_a_server_that_does_not_serve_is_refused_with_its_last_words(overrides, words, tmp_path):
    done = harness("plan", *SERVED, *overrides, "runtime=local", f"run.root={tmp_path}")
    assert done.returncode == 2, done.stderr
    for each in words:
        assert each in " ".join(done.stderr.split())


@pytest.mark.slow
@pytest.mark.timeout(100)
def test_a_default_port_that_another_program_has_is_refused(own_servers, tmp_path):
    port = own_servers().partition(":")[2]
    fixed = [f"env.server.command=[python,sim.py,{port}]", f"env.server.default_port={port}"]
    done = harness("plan", *SERVED, *fixed, "runtime=local", f"run.root={tmp_path}")
    assert f"another run or program has its port, {port}" in " ".join(done.stderr.split())


def test_debug_says_that_it_starts_no_server(tmp_path):
    done = harness(*SERVED, command(), f"run.root={tmp_path}", "--debug")
    assert "Start it yourself, and set env.server.address" in " ".join(done.stderr.split())
    assert not list(tmp_path.iterdir())
