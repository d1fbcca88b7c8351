"""What the simulators' presets share: their files, names, functions and packages."""

import math

import pytest

from harness.config.compose import compose
from harness.envs.simulators import arguments
from harness.errors import CannotMakeEnv
from harness.host.plan import gathering
from harness.storage import data_checksums
from harness.storage.folder import RunFolder


@pytest.fixture
def gathered(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "inner.idf").write_text("inner")
    (tmp_path / "outer.idf").write_text("outer")
    monkeypatch.chdir(tmp_path)

    def gather(*overrides):
        config = compose(["env=cartpole", "env.files=[model]", *overrides])
        return gathering.gather(config, RunFolder(tmp_path / "runs" / "one"))[0].env

    return gather


def test_a_file_outside_the_code_joins_the_data(gathered, tmp_path):
    env = gathered("env.kwargs.model=outer.idf", "env.kwargs.other=outer.idf", "env.code=project")
    assert env.kwargs == {"model": str(tmp_path / "outer.idf"), "other": "outer.idf"}
    assert env.data == [str(tmp_path / "outer.idf")]


@pytest.mark.parametrize("name", ["inner.idf", "project/inner.idf"])
def test_a_file_in_the_code_is_read_from_the_archive(gathered, name):
    env = gathered(f"env.kwargs.model={name}", "env.code=project")
    assert env.kwargs == {"model": "inner.idf"}
    assert env.data == []


def test_a_list_of_files_is_located_and_an_unknown_name_is_left_for_the_env(gathered, tmp_path):
    env = gathered("env.kwargs.model=[project/inner.idf,example]", "env.data=[project]")
    assert env.kwargs == {"model": [str(tmp_path / "project" / "inner.idf"), "example"]}
    assert env.data == [str(tmp_path / "project")]


def test_a_single_file_has_a_checksum_of_its_content(tmp_path):
    path = tmp_path / "weather.epw"
    path.write_text("warm")
    before = data_checksums.of_folder(path)
    (tmp_path / "beside").write_text("no part of it")
    assert data_checksums.of_folder(path) == before
    path.write_text("cold")
    assert data_checksums.of_folder(path) != before


def test_a_wrong_name_is_refused_with_the_nearest_first():
    known = ["speed", "Angle", "torque"]
    assert arguments.known_name("outputs", "angle", known, "output") == "Angle"
    with pytest.raises(CannotMakeEnv, match=r"'angel', which is no output. The nearest are: 'Angle', "):
        arguments.known_name("outputs", "angel", known, "output")


def test_a_missing_file_is_refused_with_the_examples(tmp_path):
    examples = {"office.idf": tmp_path / "office.idf"}
    assert arguments.file("building", "Office.idf", examples) == examples["office.idf"]
    with pytest.raises(CannotMakeEnv, match=r"no such file.*'office.idf'"):
        arguments.file("building", "ofice.idf", examples)


def test_a_function_is_found_by_its_name():
    assert arguments.function("reward", "math:sqrt") is math.sqrt


@pytest.mark.parametrize("name", ["math:pi", "math:nothing", None])
def test_what_is_no_function_is_refused(name):
    with pytest.raises(CannotMakeEnv, match=r"env\.kwargs\.reward"):
        arguments.function("reward", name)


def test_a_missing_package_is_refused_with_its_install_command():
    with pytest.raises(CannotMakeEnv, match=r"pip install -e '\.\[fmu\]'"):
        arguments.package("not_installed_anywhere", "fmu")
