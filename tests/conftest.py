import os
import random
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import bootstrap
from driver import Run, small_disk
from harness.config.compose import compose
from harness.errors import Refused
from harness.host.runtimes import choose
from harness.job import seeding
from harness.worker import portable
from tests.users import Process

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# So that a run in a test's process, which pytest-xdist starts later, rounds as a supervised one.
os.environ |= portable.variables(True)
bootstrap.offer_base_image()
if Path("/var/tmp").is_dir():  # /tmp is often in memory, where no run may live.
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/var/tmp")


def pytest_addoption(parser):
    parser.addoption("--shuffle", metavar="TEXT", help="run the tests in an order that this text decides")
    parser.addoption("--end-by", type=float, metavar="TIME", help="skip what may run past this Unix time")


def pytest_runtest_setup(item):
    end_by = item.config.getoption("--end-by")
    own_limit = item.get_closest_marker("timeout")
    limit_s = float(own_limit.args[0] if own_limit else item.config.getini("timeout"))
    if end_by is not None and time.time() + limit_s > end_by:
        pytest.skip("There is no time left for it. Another commit puts it earlier.")


def pytest_collection_modifyitems(config, items):
    """Containers first: the other worker runs tests while the image is built, and the last are short."""
    items.sort(key=lambda item: not item.get_closest_marker("docker"))
    if config.getoption("--shuffle"):
        random.Random(config.getoption("--shuffle")).shuffle(items)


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


@pytest.fixture(autouse=True)
def _own_seeds():
    """A job in a test's process must not change the random numbers of the next test."""
    seeding.mix_with(None)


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
def closed_network():
    """A command prefix that runs a program with a loopback of the test's own as its only network."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "strace"))) or os.geteuid():
        unavailable("A network of the test's own needs Linux, root, iproute2 and strace.")
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            unavailable("No network namespace can be made here.")
        yield ["nsenter", f"--target={holder.pid}", "--net"]


@pytest.fixture
def own_machine(tmp_path, monkeypatch):
    """Runs of this test see only each other's claims, on a machine of the given size."""

    def limit(size):
        monkeypatch.setenv("HARNESS_CLAIMS", str(tmp_path / "claims"))
        monkeypatch.setenv("HARNESS_MEMORY", size)

    return limit


@pytest.fixture
def public(monkeypatch):
    """A folder that every user can write, with the claims of a machine of 4 GiB in it."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("PYTEST_DEBUG_TEMPROOT")) as name:
        (folder := Path(name)).chmod(0o1777)
        monkeypatch.setenv("HARNESS_CLAIMS", str(folder / "claims"))
        monkeypatch.setenv("HARNESS_MEMORY", "4GiB")
        yield folder


@pytest.fixture
def as_user(public):
    """Calls a function in a process of another user's, which is killed after the test."""
    if os.geteuid():
        unavailable("Acting as other users needs root.")
    with ExitStack() as processes:

        def start(uid, function):
            processes.callback((process := Process(uid, function, public / f"home-{uid}")).kill)
            return process

        yield start


@pytest.fixture
def new_run(tmp_path):
    """Makes runs whose supervisors are ended after the test, whatever it did."""
    runs = []

    def make(*overrides, kind=Run, **options):
        runs.append(kind(tmp_path / f"run{len(runs)}", *overrides, **options))
        return runs[-1]

    yield make
    for run in runs:
        run.end()
