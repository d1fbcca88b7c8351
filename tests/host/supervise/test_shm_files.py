import sys
import uuid
from pathlib import Path

import pytest

from harness.worker.keeper import shm_files
from tests.support import ENVS, QUICK

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
SHM = Path("/dev/shm")


@pytest.fixture
def prefix():
    prefix = f"test-{uuid.uuid4().hex}"
    yield prefix
    for path in sorted([*SHM.glob(f"{prefix}*"), *SHM.glob(f"{prefix}*/*")], reverse=True):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


@pytest.mark.parametrize("kills_keeper", [False, True])
def test_a_replaced_local_sidecar_leaves_only_other_peoples_files(new_run, tmp_path, prefix, kills_keeper):
    env = ["env=gym", f"env.code={ENVS}", "env.id=leaky:Littering", f"env.variables.MARKS={tmp_path}"]
    env += [f"env.kwargs.prefix={prefix}", f"env.kwargs.kills_keeper={kills_keeper}", "env.sidecar=true"]
    (SHM / f"{prefix}-theirs-old").touch()
    run = new_run(*QUICK, *env, "runtime=local", "train.steps=300", "eval.every_steps=0").start()
    assert run.until((tmp_path / "littered").exists), run.output
    for name in ("new", "unused"):
        (SHM / f"{prefix}-theirs-{name}").touch()
    (tmp_path / "theirs are made").touch()
    assert run.wait() == 0, run.output
    assert run.record["sim_restarts"] == 1
    left = sorted(path.name.removeprefix(prefix) for path in SHM.glob(f"{prefix}*"))
    assert left == ["-theirs-new", "-theirs-old", "-theirs-unused"]


def test_a_file_that_another_process_holds_stays_and_so_does_its_folder(tmp_path, prefix):
    (SHM / prefix).mkdir()
    for name in (prefix, f"{prefix}/held", f"{prefix}/free"):
        (SHM / name).touch()
        shm_files.Notes(tmp_path).add_made(name)
    with (SHM / prefix / "held").open():
        shm_files.remove(tmp_path)
    assert [path.name for path in (SHM / prefix).iterdir()] == ["held"]
