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
    """Trains twice, and kills the second run and all its processes on the way.

    Raises AssertionError unless both end with the same weights and episodes. It takes local processes
    and 2 GiB, unless the overrides say otherwise. The runs are removed, unless `root` is given.
    """
    __tracebackhide__ = True
    with _root(root) as folder:
        ours = ["runtime=local", "budget=small", f"checkpoint.every_steps={max(1, steps // CHECKPOINTS)}"]
        chosen = [*ours, *typed(overrides), f"train.steps={steps}", f"run.root={folder}"]
        whole = api.train([*chosen, "run.name=unbroken"], config_dir=config_dir)
        _require(whole.state == "done", f"The run did not finish. {whole.message}")
        _require(whole.record.exact, " ".join(["The run is not exact.", *whole.record.inexact_reasons]))
        _require(whole.record.weights_sha256, "The run has no weights to compare.")

        flags = [f"--config-dir={config_dir}"] * bool(config_dir)
        step = _train_and_kill(
            [*chosen, "run.name=killed", *flags], killed := RunFolder(folder / "killed"), steps
        )
        again = api.resume(killed.path)
        _require(again.state == "done", f"After a kill at step {step:,}, the run failed. {again.message}")
        _compare(RunFolder(whole.path), killed, record.read(killed), step)


def _train_and_kill(arguments: list[str], folder: RunFolder, steps: int) -> int:
    """In its second half, so that it has learned something. Returns the step of its last checkpoint."""
    __tracebackhide__ = True
    command = [sys.executable, "-m", "harness", *arguments]
    with tempfile.TemporaryFile() as said, subprocess.Popen(command, stdout=said, stderr=said) as supervisor:
        try:
            while supervisor.poll() is None and max(Checkpoints(folder).steps(), default=0) < steps * 0.6:
                time.sleep(POLL_S)
        finally:
            with suppress(psutil.Error):
                own = psutil.Process(supervisor.pid)
                own.suspend()
                for process in (*reversed(own.children(recursive=True)), own):
                    with suppress(psutil.Error):
                        process.kill()
        code, step = supervisor.wait(), max(Checkpoints(folder).steps(), default=0)
        said.seek(0)
        _require(
            step < steps and code != 0,
            f"The run was over before it could be killed. Raise steps from {steps:,}.",
        )
        _require(code < 0, f"The second run failed: {said.read().decode(errors='replace')[-2000:]}")
    return step


def _compare(whole: RunFolder, killed: RunFolder, run: Record, step: int) -> None:
    __tracebackhide__ = True
    differences = {
        "weights": run.weights_sha256 != record.read(whole).weights_sha256,
        "episodes": whole.episodes.exists() and whole.episodes.read_bytes() != killed.episodes.read_bytes(),
    }
    other = " and ".join(name for name, differs in differences.items() if differs)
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
