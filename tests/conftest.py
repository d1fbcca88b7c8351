import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from driver import Run, small_disk
from harness.config.compose import compose
from harness.errors import Refused
from harness.supervise.runtimes import choose

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if Path("/var/tmp").is_dir():  # /tmp is often in memory, where no run may live.
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/var/tmp")


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    os.environ["HARNESS_CACHE"] = str((base if worker_id == "master" else base.parent) / "cache")


@pytest.fixture(scope="session")
def engine(shared_cache):
    """The Docker runtime, with its image built."""
    try:
        return choose.choose(compose(["runtime=docker"]), print)
    except Refused as reason:
        unavailable(f"The container tests need Docker. {reason}")


@pytest.fixture(autouse=True)
def _engine_for_docker_tests(request):
    if request.node.get_closest_marker("docker"):
        request.getfixturevalue("engine")


@pytest.fixture
def mount_disk(tmp_path):
    with ExitStack() as mounts:

        def mount(size_bytes):
            if not shutil.which("mkfs.ext4") or os.geteuid():
                unavailable("A disk of the test's own needs Linux and root.")
            try:
                return mounts.enter_context(small_disk(tmp_path / "disk", size_bytes))
            except subprocess.CalledProcessError as error:
                unavailable(f"No disk of the test's own can be mounted: {error.stderr}")

        yield mount


@pytest.fixture
def new_run(tmp_path):
    """Makes runs whose supervisors are ended after the test, whatever it did."""
    runs = []

    def make(*overrides, **options):
        runs.append(Run(tmp_path / f"run{len(runs)}", *overrides, **options))
        return runs[-1]

    yield make
    for run in runs:
        run.end()
