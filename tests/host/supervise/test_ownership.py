"""The supervisor's own death, sleep and absence."""

import json
import signal
import sys
import time

import psutil
import pytest

from driver import is_gone, until
from harness.host.supervise.signals import on_stop_signals
from tests.support import QUICK, harness

ENDLESS = [*QUICK, "env=cartpole", "runtime=local", "train.steps=1e7"]


@pytest.fixture
def hangups_reach_children():
    """Under `nohup` they would inherit an ignored SIGHUP. A handler is not inherited."""
    before = signal.getsignal(signal.SIGHUP)
    if before == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


def status(run):
    return json.loads(harness("status", run.path, "--json").stdout)


def test_a_killed_supervisor_leaves_a_checkpoint_no_process_and_a_true_status(new_run):
    run = new_run(*ENDLESS, "env.sidecar=true").start()
    assert run.until(lambda: run.record.get("steps")), run.output
    assert status(run)["state"] == "running"
    second = harness("resume", run.path)
    assert second.returncode == 2
    assert "in use by another process" in second.stderr

    workers = run.workers()
    seen_step = run.record["steps"]
    run.end()
    assert status(run)["state"] == "stopped"
    until(lambda: all(map(is_gone, workers)), 60)
    assert len(workers) == (5 if sys.platform == "linux" else 4)  # Linux has a spare too.
    assert status(run)["steps"] >= seen_step


def test_a_sleep_is_no_hang_but_a_frozen_trainer_is_and_sighup_stops(new_run, hangups_reach_children):
    run = new_run(*ENDLESS, "env.sidecar=true", "env.timeout_s=2", "train.timeout_s=3").start()
    assert run.until(lambda: run.record.get("steps")), run.output
    everything = [psutil.Process(run.supervisor.pid), *run.workers()]
    for process in everything:
        process.suspend()
    time.sleep(6)
    for process in everything:
        process.resume()
    woken_at = run.record["steps"]
    run.until(lambda: run.record["steps"] > woken_at + 500)
    assert run.events("hang") == []

    run.job("trainer").suspend()
    assert run.until(lambda: run.events("hang"))[0]["role"] == "trainer"
    run.supervisor.send_signal(signal.SIGHUP)
    assert run.wait() == 130
    assert run.record["state"] == "stopped"


def test_a_sighup_that_nohup_ignores_stops_nothing():
    stops = []
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with on_stop_signals(lambda _: stops.append("stop")):
            signal.raise_signal(signal.SIGHUP)
            assert stops == []
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert stops == ["stop"]


def test_a_detached_run_outlives_its_command_until_it_is_stopped(new_run):
    run = new_run(*ENDLESS, "env.sidecar=true")
    assert run.start("--detach").wait() == 0
    try:
        until(lambda: run.record["steps"])
        assert status(run)["state"] == "running"
    finally:
        stopped = harness("stop", run.path)
    assert stopped.returncode == 0
    assert status(run)["state"] == "stopped"
    assert run.record["restarts"] == 0
    assert run.record["steps"] == run.events("checkpoint")[-1]["step"]
