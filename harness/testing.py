"""For your own tests: whether a config, with your env and agent, survives a kill. See docs/python.md."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness import api
from harness.api.arguments import PathLike
from harness.config.mappings import Overrides, typed
from harness.storage import record
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from harness.storage.record import Record

CHECKPOINTS = 10
POLL_S = 0.005


def assert_resumes_exactly(
    overrides: Overrides = (),
    *,
    steps: int = 2000,
    config_dir: PathLike | None = None,
    root: PathLike | None = None,
) -> None:
    """Checks that a config survives a kill: it trains twice, and kills the second run's processes on the way.

    Args:
        overrides: The run's settings, as a list of `key=value` or a dict. Unless they say otherwise, it
            takes local processes and 2 GiB.
        steps: How many steps each run trains. Choose enough for some updates.
        config_dir: Your own config folder. The default is ./conf.
        root: A folder in which to keep both runs. Without one, they are removed.

    Raises:
        AssertionError: Unless both runs end with the same weights and episodes. It names the cause.
    """
    __tracebackhide__ = True
    with _root(root) as folder:
        ours = ["runtime=local", "budget=small", f"checkpoint.every_steps={max(1, steps // CHECKPOINTS)}"]
        chosen = [*ours, *typed(overrides), f"train.steps={steps}", f"run.root={folder}"]
        whole = api.train([*chosen, "run.name=unbroken"], config_dir=config_dir)
        _require(whole.state == "done", f"The run did not finish. {whole.message}")
        _require(whole.record.exact, " ".join(["The run is not exact.", *whole.record.inexact_reasons]))
        _require(whole.record.weights_sha256, "The run has no weights to compare.")

        arguments = [*chosen, "run.name=killed"]
        if config_dir:
            arguments.append(f"--config-dir={config_dir}")
        killed = RunFolder(folder / "killed")
        step = _train_and_kill(arguments, killed, steps)
        again = api.resume(killed.path)
        _require(again.state == "done", f"After a kill at step {step:,}, the run failed. {again.message}")
        _compare(RunFolder(whole.path), killed, record.read(killed), step)


def _train_and_kill(arguments: list[str], folder: RunFolder, steps: int) -> int:
    """Kills a run in its second half, when it has learned something. Returns its last checkpoint's step."""
    __tracebackhide__ = True
    command = [sys.executable, "-m", "harness", *arguments]
    with tempfile.TemporaryFile() as said, subprocess.Popen(command, stdout=said, stderr=said) as supervisor:
        try:
            while supervisor.poll() is None and _saved_step(folder) < steps * 0.6:
                time.sleep(POLL_S)
        finally:
            with suppress(psutil.Error):
                own = psutil.Process(supervisor.pid)
                own.suspend()
                for process in (*reversed(own.children(recursive=True)), own):
                    with suppress(psutil.Error):
                        process.kill()
        code = supervisor.wait()
        step = _saved_step(folder)
        said.seek(0)
        _require(
            step < steps and code != 0,
            f"The run was over before it could be killed. Raise steps from {steps:,}.",
        )
        _require(code < 0, f"The second run failed: {said.read().decode(errors='replace')[-2000:]}")
    return step


def _saved_step(folder: RunFolder) -> int:
    return max(Checkpoints(folder).steps(), default=0)


def _compare(whole: RunFolder, killed: RunFolder, run: Record, step: int) -> None:
    __tracebackhide__ = True
    differing = []
    if run.weights_sha256 != record.read(whole).weights_sha256:
        differing.append("weights")
    if whole.episodes.exists() and whole.episodes.read_bytes() != killed.episodes.read_bytes():
        differing.append("episodes")
    other = " and ".join(differing)
    advice = " ".join(run.inexact_reasons) or "Look for state that no checkpoint holds."
    _require(not other, f"After a kill at step {step:,}, the run ended with other {other}. {advice}")
    _require(run.exact, f"After a kill at step {step:,}, the run is not exact. {advice}")


@contextmanager
def _root(given: PathLike | None) -> Iterator[Path]:
    if given:
        yield Path(given).resolve()
        return
    # /tmp is often in memory, where no run may live.
    with tempfile.TemporaryDirectory(dir="/var/tmp" if Path("/var/tmp").is_dir() else None) as name:
        yield Path(name).resolve()


def _require(holds: object, otherwise: str) -> None:
    __tracebackhide__ = True
    if not holds:
        raise AssertionError(otherwise)
