"""What `guest.py` runs inside the guest: `guest_checks.py CHECK [RUNTIME]`. Each prints what it found."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import own_slurm
from bootstrap import ROOT
from driver import Run, until
from guest_machine import UID, USER

HOME = Path("/home", USER)
EXCHANGE = Path("/exchange")
IMAGE_FILE = HOME / "harness.sif"
WAIT_S = 3600
# An emulated CPU is several times slower, even by its own clock.
PATIENT = ["train.timeout_s=1200", "env.timeout_s=600", "env.start_timeout_s=1200", "eval.every_steps=0"]
POLE = ["env=gym", f"env.code={ROOT}/tests/user_envs", "env.id=troubled:Troubled-v0", "agent.hidden=[16]"]
POLE += ["agent.learning_starts=100", "replay.capacity=1000", *PATIENT]
# The host trains each of these with no fault. Portable arithmetic gives the guest the same weights.
JOBS = {
    "pole": [*POLE, "train.steps=2000", "checkpoint.every_steps=200"],
    "long": [*POLE, "train.steps=20000", "checkpoint.every_steps=200"],
    "cuts": [*POLE, "train.steps=40000", "checkpoint.every_steps=25"],
    "main": ["agent=dqn", "env=carla_stub", "train.steps=1400", "replay.capacity=2000", *PATIENT],
}
LEAKING_SIDECAR = ["env.sidecar=true", "env.kwargs.leak_kib=200", "budget.memory=1200MiB"]


def doctor(runtime: str) -> None:
    command = [sys.executable, "-m", "harness", "doctor", "--json", "budget=small", *_chosen(runtime)]
    checks = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    print(*(f"{each['name']}: {each['finding']}" for each in checks), sep="\n")
    assert all(each["verdict"] == "ok" for each in checks), checks


def main_job(runtime: str) -> None:
    _finish(_new("main", runtime).start(), "main")


def sidecar_oom(runtime: str) -> None:
    _had_ooms(_finish(_new("pole", runtime, *LEAKING_SIDECAR).start(), "pole"), "sim")


def trainer_oom(runtime: str) -> None:
    run = _new("pole", runtime, "env.kwargs.leak_kib=380", "budget.memory=900MiB")
    _had_ooms(_finish(run.start(), "pole"), "trainer")


def child_oom(runtime: str) -> None:
    run = _new("pole", runtime, "env.sidecar=true", "env.kwargs.fault=greedy_child", "budget.memory=1200MiB")
    _had_ooms(_finish(run.start(), "pole"), "sim")


def killed_supervisor(runtime: str) -> None:
    run = _new("long", runtime, "env.sidecar=true", "budget=small").start()
    assert run.until(lambda: run.record.get("checkpoint_step"), WAIT_S, 2), run.output
    run.end()
    keepers = ["pgrep", "-f", "harness.worker.keeper.main"]
    until(lambda: subprocess.run(keepers, capture_output=True).returncode, 600, 5)
    assert _finish(run.resume(), "long").record["restarts"] == 1


def slurm(runtime: str) -> None:
    """Starts Slurm as root, and trains a run in the ordinary user's jobs."""
    folder = Path("/var/tmp/slurm")
    shutil.rmtree(folder, ignore_errors=True)
    with own_slurm.started(folder, cpus=2, memory_mib=6000, has_cgroups=True) as cluster:
        user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "env", f"HOME={HOME}"]
        # Each run of 20,000 steps leaks ten times what its sidecar may hold.
        run = _new(
            "long",
            runtime,
            *LEAKING_SIDECAR,
            "env.kwargs.leak_kib=100",
            "launcher=slurm",
            prefix=[*cluster.prefix, *user],
        )
        assert run.start().wait(WAIT_S) == 0, run.output
        assert "Caps: Slurm enforces each" in run.output, run.output
        until(lambda: run.events("oom") or not cluster.jobs(), WAIT_S, 2)
        print(cluster.ask("scontrol", "show", "step"))
        cluster.ask(
            "sbatch",
            "--partition=urgent",
            "--cpus-per-task=2",
            "--mem=100M",
            "--output=/dev/null",
            "--wrap=true",
        )
        until(lambda: not cluster.jobs(), 2 * WAIT_S, 5)
    print((run.path / "slurm.log").read_text())
    _had_ooms(_matches(run, "long"), "sim")
    assert "oom_kill" in (run.path / "run.log").read_text()  # Slurm's own word for it
    assert len(run.events("stopped")) == 1, run.events("stopped", "unsaved")
    assert run.events("unsaved") == [], run.events("stopped", "unsaved")


def nfs(runtime: str) -> None:
    """Two clients, each with a name and a network of its own, take turns at one run and race for it."""
    clients = [_nfs_client(number) for number in (1, 2)]
    runs = [
        Run(
            Path("/mnt/runs/run"),
            *JOBS["long"],
            *_chosen(runtime),
            "budget=small",
            "run.if_exists=resume",
            prefix=each,
        )
        for each in clients
    ]
    stored = Run(Path("/srv/runs/run"))
    for number, run in enumerate(runs):
        run.output_file = HOME / f"client{number}.out"
    runs[0].start()
    assert runs[0].until(lambda: stored.record.get("checkpoint_step"), WAIT_S, 2), runs[0].output
    (trainer,) = (
        each for each in runs[0].workers() if "harness.worker.main" in each.cmdline() and each.children()
    )
    trainer.suspend()
    assert runs[1].start().wait(WAIT_S) == 2, runs[1].output
    assert "in use by another" in runs[1].output, runs[1].output
    print("The second client was refused while the first owned the run.")
    trainer.resume()
    runs[0].end()  # Its trainer now writes a last checkpoint, while both clients ask for the run.
    codes = [run.wait(WAIT_S) for run in [run.start() for run in runs]]
    assert sorted(codes) == [0, 2], (codes, runs[0].output, runs[1].output)
    assert stored.record["starts"] == 2, (codes, runs[0].output, runs[1].output)
    _matches(stored, "long")
    subprocess.run([sys.executable, "-m", "harness", "verify", stored.path], check=True)


def until_the_cut() -> None:
    """Tells the host of each checkpoint that the run has counted, and of where it began."""
    run = Run(HOME / "cuts/run", *JOBS["cuts"], "runtime=local", "budget=small", "run.if_exists=resume")
    began = time.time()
    run.start()
    while True:
        is_alive = run.alive
        own = [
            each for each in run.events("start", "resume", "checkpoint", "corrupt") if each["time"] >= began
        ]
        (EXCHANGE / "events.new").write_text(json.dumps(own))
        (EXCHANGE / "events.new").replace(EXCHANGE / "events.json")
        if not is_alive:
            break
        time.sleep(0.25)
    _finish(run, "cuts")
    subprocess.run([sys.executable, "-m", "harness", "verify", run.path], check=True)


def _nfs_client(number: int) -> list[str]:
    """Makes an NFS client, and returns a prefix that runs a command as the ordinary user, on that client."""
    script = f"""
        ip netns add c{number}
        ip link add s{number} type veth peer name eth netns c{number}
        ip address add 10.9.{number}.1/24 dev s{number}; ip link set s{number} up
        ip -n c{number} address add 10.9.{number}.2/24 dev eth; ip -n c{number} link set eth up
        ip -n c{number} link set lo up
        touch /run/uts{number} /run/spaces/{number}
        nsenter --net=/run/netns/c{number} unshare --uts=/run/uts{number} --mount=/run/spaces/{number} \\
            sh -ec 'hostname client{number}; mount -t nfs4 10.9.{number}.1:/ /mnt/runs'
    """
    subprocess.run(["taskset", "1", "sh", "-ec", script], check=True)
    enter = [f"--net=/run/netns/c{number}", f"--uts=/run/uts{number}", f"--mount=/run/spaces/{number}"]
    return [
        "nsenter",
        *enter,
        "setpriv",
        f"--reuid={UID}",
        f"--regid={UID}",
        "--clear-groups",
        "env",
        f"HOME={HOME}",
    ]


def _chosen(runtime: str) -> list[str]:
    overrides = [f"runtime={runtime}"]
    if runtime == "apptainer":
        overrides.append(f"runtime.image={IMAGE_FILE}")
    return overrides


def _new(job: str, runtime: str, *more: str, prefix: list[str] | None = None) -> Run:
    root = HOME / "runs"
    root.mkdir(exist_ok=True)
    os.chown(root, UID, UID)
    return Run(
        root / f"{job}-{runtime}-{time.time_ns()}", *JOBS[job], *_chosen(runtime), *more, prefix=prefix or ()
    )


def _finish(run: Run, job: str) -> Run:
    assert run.wait(WAIT_S) == 0, run.output
    return _matches(run, job)


def _matches(run: Run, job: str) -> Run:
    record = run.record
    expected = json.loads((EXCHANGE / "weights.json").read_text())[job]
    assert record["state"] == "done", record
    assert record["weights_sha256"] == expected, record
    assert record["exact"] is True, record
    print(f"Same weights, after {record['restarts']} restarts. Caps: {record['plan']['caps_enforced_by']}.")
    return run


def _had_ooms(run: Run, role: str) -> None:
    failures = [(event["kind"], event["role"]) for event in run.events("oom", "crash", "hang")]
    assert set(failures) == {("oom", role)}, failures
    assert run.record["plan"]["caps_enforced"] is True, failures
    print(f"OOMs of the {role}: {len(failures)}.")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT)  # The packages may be those of another checkout.
    check: Callable[..., None] = globals()[sys.argv[1]]
    check(*sys.argv[2:])
