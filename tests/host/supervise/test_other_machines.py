"""What differs on machines that the tests do not run on. The engine is real, and only its answers are not."""

import json
import sys

import psutil
import pytest

from harness.config.compose import compose
from harness.errors import Refused
from harness.host.claims import claims
from harness.host.runtimes import choose, containers
from harness.util import durable
from harness.util.units import GIB


@pytest.fixture
def desktop(engine, monkeypatch):
    info = engine.client.info() | {"OperatingSystem": "Docker Desktop", "MemTotal": GIB}
    monkeypatch.setattr(type(engine.client), "info", lambda _: info)
    return containers.DockerRuntime()


@pytest.mark.docker
def test_a_job_larger_than_docker_desktops_machine_is_refused_and_does_not_wait(desktop):
    assert psutil.virtual_memory().total > 2 * GIB
    waiting = claims.hold(claims.Demand("big", 2 * GIB), desktop, wait=lambda *_: pytest.fail("It waits."))
    with pytest.raises(Refused, match=r"big needs 2\S* GiB.* may hold 1\S* GiB"), waiting:
        pass


@pytest.mark.docker
def test_under_docker_desktop_a_server_on_loopback_gets_the_name_that_reaches_it(desktop):
    with pytest.raises(Refused, match=r"env\.server\.address=host\.docker\.internal:2000"):
        choose.choose(compose(["env=carla", "env.server.address=127.0.0.1:2000", "runtime=docker"]), print)


@pytest.mark.docker
def test_a_broken_credential_helper_is_named(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"credsStore": "missing"}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with pytest.raises(Refused, match=r"credential helper fails .*docker-credential-missing"):
        choose.choose(compose(["runtime=docker", "runtime.base_image=127.0.0.1:9/absent"]), print)


def test_on_a_mac_a_file_is_flushed_past_the_drives_cache(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    asked = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, order: asked.append(order))
    durable.replace(tmp_path / "file", b"content")
    assert asked == [51, 51]  # the file, and then its folder
