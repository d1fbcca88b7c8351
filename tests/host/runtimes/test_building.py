"""A build's signs of life and log, and the base for a machine with no registry. The engine is a mock."""

import os
import queue
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from docker.errors import APIError, ImageNotFound

import base_image
import bootstrap
from harness.config.compose import compose
from harness.errors import Refused
from harness.host.runtimes import building, image, image_file


@pytest.fixture
def empty_engine():
    """An engine that has no image, and can pull none."""
    client = Mock()
    client.images.get.side_effect = ImageNotFound("absent")
    client.images.pull.side_effect = APIError("failed", explanation="no registry")
    return client


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def write(name, text):
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)

    return write


@pytest.fixture
def tiny_debian(program, tmp_path):
    """An mmdebstrap whose Debian is one file."""
    with tarfile.open(tmp_path / "tiny.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("./debian"))
    program("mmdebstrap", f'cp {tmp_path}/tiny.tar "$4"')


@pytest.fixture
def offered(monkeypatch):
    monkeypatch.setenv(building.BASE_MAKER_VARIABLE, "")  # so that it is put back after the test
    bootstrap.offer_base_image()


def test_a_silent_build_still_shows_that_it_is_alive(monkeypatch):
    monkeypatch.setattr(building, "SIGN_OF_LIFE_S", 0.01)
    said = queue.Queue()
    with building.signs_of_life(said.put):
        assert said.get(timeout=30).startswith("Still building the image, after 0:00:")


def test_a_long_step_of_the_set_up_prints_dots_and_a_failed_one_its_output(monkeypatch, capsys):
    monkeypatch.setattr(bootstrap, "DOT_EVERY_S", 0.01)
    with pytest.raises(SystemExit, match="no wheel\nSet-up failed at: sh"):
        bootstrap._step("Installing", "sh", "-c", "echo no wheel; sleep 1; exit 1")
    assert capsys.readouterr().err.startswith("Installing.")


def test_the_end_of_a_builds_output_is_kept_for_an_error():
    log = building.BuildLog({})
    log.read("Downloading torch (512.0MiB)\nerror: no ")
    log.read("wheel\n")
    assert "error: no wheel" in str(log.failure())


def test_a_base_that_cannot_be_pulled_is_refused_with_the_script_that_makes_one(empty_engine, monkeypatch):
    monkeypatch.delenv(building.BASE_MAKER_VARIABLE, raising=False)
    with pytest.raises(Refused, match=r"cannot be pulled \(no registry\).*scripts/base_image\.py"):
        image._get_base(empty_engine, compose([]), print)


def test_the_image_is_built_on_the_base_that_the_offered_script_names(empty_engine, tmp_path, monkeypatch):
    (tmp_path / "maker.py").write_text("import sys\nprint('made' + sys.argv[1])")
    monkeypatch.setenv(building.BASE_MAKER_VARIABLE, str(tmp_path / "maker.py"))
    assert image._get_base(empty_engine, compose(["runtime=podman"]), print) == "made--engine=podman"


def test_the_script_imports_a_base_only_into_an_engine_that_lacks_it(empty_engine, tiny_debian):
    assert base_image.in_engine(empty_engine) == "rl-harness:base-bookworm"
    imported = empty_engine.api.import_image_from_file.call_args
    assert imported.kwargs == {"repository": "rl-harness", "tag": "base-bookworm"}
    has_it = Mock()
    assert base_image.in_engine(has_it) == "rl-harness:base-bookworm"
    has_it.api.import_image_from_file.assert_not_called()


def test_the_script_unpacks_a_base_for_an_apptainer_that_can_pull_none(
    program, tiny_debian, offered, tmp_path
):
    program("apptainer", "exit 1")
    image_file._get_base("absent", tmp_path / "base", dict(os.environ), print)
    assert Path(tmp_path, "base", "debian").exists()


def test_the_scripts_failure_is_the_refusal(program, offered, tmp_path):
    program("apptainer", "echo no registry >&2; exit 1")
    program("mmdebstrap", "echo no mirror >&2; exit 1")
    with pytest.raises(Refused, match=r"(?s)no registry.*mmdebstrap could not.*no mirror"):
        image_file._get_base("absent", tmp_path / "base", dict(os.environ), print)
