"""Which packages and which Python a script gets, under each runtime."""

import importlib.metadata
import re
import subprocess
import sys

import pytest

from harness import api
from harness.config import requirements, schema
from harness.config.compose import compose
from harness.errors import Refused
from harness.host.results import pack_configs
from harness.host.runtimes import own_image, stages
from harness.storage import configs

JOB = "from harness import job\n"
INLINE = '# /// script\n# requires-python = "<3.11"\n# dependencies = [\n#   "gymnasium<1",\n#\n# ]\n# ///\n'


@pytest.fixture
def project(tmp_path):
    def write(source="", pins="gymnasium==0.29.1\ntorch\n"):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code/train.py").write_text(source, "utf-8-sig", newline="\r\n")
        (tmp_path / "code/requirements.txt").write_text(pins)
        return [
            "agent=script",
            "agent.path=train.py",
            f"env.code={tmp_path}/code",
            f"run.root={tmp_path}/runs",
        ]

    return write


def resolved(overrides):
    return requirements.resolved(compose(overrides), print)


def added(overrides, build="cuda13"):
    return stages.added_to(resolved(overrides), build)


def test_a_plain_script_keeps_its_pins_and_env_pip_overrules_one(project):
    found = added([*project(), "env.pip=Torch==2.4.1"])
    assert found.is_apart
    assert found.pip == ["Torch==2.4.1"]
    assert found.requirements == ["gymnasium==0.29.1"]


@pytest.mark.parametrize("build", ["cuda13", "cpu"])
def test_pins_that_our_versions_meet_add_nothing_to_the_image(project, build):
    overrides = project(pins="torch>=2\nnumpy\nharness\nnumpy==1.21; python_version < '3.9'\n")
    assert stages.stages(resolved(overrides), build) == stages.stages(compose([]), build)


def test_inline_metadata_stands_in_place_of_the_projects_files(project):
    overrides = [*project(INLINE, "other"), "agent.path=null", "agent.args=sh -c 'python ./train.py'"]
    found = added(overrides)
    assert found.requirements == ["gymnasium<1"]
    assert found.python == "<3.11"
    assert added([*overrides, "agent.python=3.10"]).python == "==3.10.*"
    assert not added([*overrides, "env.requirements=false"]).is_apart


@pytest.mark.parametrize(("declared", "python"), [(">=3.9", None), (">=3.12", ">=3.12")])
def test_a_projects_python_counts_unless_each_of_ours_will_do(project, tmp_path, declared, python):
    overrides = project()
    (tmp_path / "code/pyproject.toml").write_text(f'[project]\nrequires-python = "{declared}"')
    assert resolved(overrides).agent.python == python


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("# /// script\n# dependencies = []\n", "closes that comment"),
        ("# /// script\n# dependencies = [\n# ///\n", "no TOML"),
        ("# /// script\n# dependencies = 'a'\n# ///\n", "must be a list"),
        ("# /// script\n# requires-python = 'new'\n# ///\n", "no range"),
    ],
)
def test_bad_inline_metadata_is_refused(project, source, words):
    with pytest.raises(Refused, match=words):
        resolved(project(source))


def test_a_job_that_pins_another_version_is_refused_until_it_is_overruled(project):
    with pytest.raises(Refused, match=r"uses harness\.job.*gymnasium==0\.29\.1, and the harness has 1\."):
        added(project(JOB))
    assert added([*project(JOB), "agent.packages=harness"]).requirements == []
    assert added(project(JOB, "torch==2.7.1\ntyro"), "cuda12.6").requirements == ["tyro"]


def test_a_stored_run_keeps_the_image_that_it_began_with(project):
    values = resolved(project(pins="tyro")).plain()
    for key in ("packages", "python", "image", "venv"):
        del values["agent"][key]
    found = stages.added_to(schema.validate(configs.migrated(values)), "cuda13")
    assert not found.is_apart
    assert found.requirements == ["tyro"]


@pytest.mark.parametrize(
    ("source", "overrides", "words"),
    [
        ("", ["runtime=local"], r"pins gymnasium==0\.29\.1, and this Python has gymnasium 1\..*agent\.venv"),
        (JOB, ["runtime=local"], r"pins gymnasium==0\.29\.1.*harness\.job"),
        (INLINE, ["runtime=local"], r"asks for Python <3\.11"),
        ("", ["agent.python=newest"], "must be a version"),
        ("", ["agent.image=mine", "runtime=local"], "needs Docker or Podman"),
        ("", ["agent.image=mine", "runtime=apptainer"], "needs Docker or Podman"),
        ("", ["agent.image=mine", "env.pip=tyro"], r"env\.pip would do nothing"),
        ("", ["agent.image=mine", "runtime.torch=cpu"], r"runtime\.torch would do nothing"),
        (JOB, ["agent.image=mine"], r"takes no agent\.image"),
        ("", ["agent.venv=.", "runtime=docker"], "needs runtime=local"),
        ("", ["agent.venv=gone", "runtime=local"], "has no Python"),
    ],
)
def test_what_a_runtime_cannot_obey_is_refused(project, source, overrides, words):
    with pytest.raises(Refused, match=words):
        api.plan([*project(source), *overrides])


def test_a_local_script_runs_in_its_own_environment_and_that_is_recorded(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "mine"], check=True)
    (packages,) = (tmp_path / "mine").glob("lib/*/site-packages")
    (packages / "psutil.py").write_text("OWN = True")  # Our worker would die of it.
    (packages / "psutil-0.1.dist-info").mkdir()
    (packages / "psutil-0.1.dist-info/METADATA").write_text("Name: psutil\nVersion: 0.1\n")
    overrides = [*project("from psutil import OWN"), f"agent.venv={tmp_path}/mine"]
    result = api.train([*overrides, "runtime=local", "budget.memory=256MiB"])
    assert result.state == "done"
    setting = result.record.provenance.setting
    assert {key: setting[key] for key in setting if key.startswith("package ")} == {"package psutil": "0.1"}


def test_the_keeper_of_a_users_image_needs_only_the_packages_that_it_brings():
    code = f"""
import importlib.metadata, sys
owners = importlib.metadata.packages_distributions()
class Others:
    def find_spec(self, name, *_):
        names = {{each.lower().replace("_", "-") for each in owners.get(name, ())}} - {{"harness"}}
        if names and names.isdisjoint({own_image.KEEPER_PACKAGES}):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Others())
import harness.worker.keeper.main, harness.worker.main, harness.worker.roles.script
import harness.storage.scalar_reader
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    keeper, _ = own_image.wanted(compose([]), "sha256:0")
    locked = re.findall(r"^([\w-]+)==", keeper.files["keeper.lock"].decode(), re.M)
    assert set(locked) == set(own_image.KEEPER_PACKAGES)


def lock_of(name, version):
    if name == "Pipfile.lock":
        return f'{{"default": {{"gymnasium": {{"version": "=={version}"}}}}}}'
    table = "packages" if name == "pylock.toml" else "package"
    itself = f'[[{table}]]\nname = "numpy"\nversion = "0.1"\nsource = {{editable = "."}}\n'
    return f'{itself}[[{table}]]\nname = "Gymnasium"\nversion = "{version}"\n'


@pytest.mark.parametrize("name", ["uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock"])
def test_a_script_never_runs_with_other_versions_than_its_lock_has(project, tmp_path, name):
    overrides = project(pins="gymnasium\n")
    lock = tmp_path / "code" / name
    lock.write_text(lock_of(name, "0.29.1"))
    with pytest.raises(Refused, match=rf"versions are in {name}.*env\.pip=pins\.txt"):
        resolved(overrides)
    with pytest.raises(Refused, match=r"has gymnasium 1\.\S+ in place of 0\.29\.1"):
        resolved([*overrides, "runtime=local"])
    assert resolved(project()).env.requirements == ["gymnasium==0.29.1", "torch"]
    lock.write_text(lock_of(name, importlib.metadata.version("gymnasium")))
    assert resolved([*project(pins="gymnasium\n"), "runtime=local"]).env.requirements == ["gymnasium"]


@pytest.mark.parametrize(
    ("source", "name", "text", "words"),
    [
        ("", "pyproject.toml", '[tool.poetry.dependencies]\ngymnasium = "^0.29"', "poetry export"),
        (JOB, "uv.lock", lock_of("uv.lock", "0.29.1"), "uv export"),
        (INLINE, "train.py.lock", lock_of("uv.lock", "0.29.1"), r"uv export --script train\.py"),
        ("", "uv.lock", "package = 3", "cannot be read"),
    ],
)
def test_each_remedy_for_pins_that_are_not_read_works(project, tmp_path, source, name, text, words):
    overrides = project(source)
    (tmp_path / "code/requirements.txt").rename(tmp_path / "pins.txt")
    (tmp_path / "code" / name).write_text(text)
    with pytest.raises(Refused, match=words):
        resolved(overrides)
    assert "gymnasium==0.29.1" in resolved([*overrides, f"env.pip={tmp_path}/pins.txt"]).env.pip
    assert resolved([*overrides, "env.requirements=false"]).env.requirements == []
    assert resolved([*overrides, "agent.packages=harness"]).env.requirements == []


@pytest.mark.parametrize("runtime", ["local", "docker"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", 'setup(version="1.0", install_requires=["numpy>=1", "gymnasium[box2d]>=0.28,<1"])'),
        ("setup.cfg", "[options]\ninstall_requires =\n    numpy\n    gymnasium == 0.29.1\n"),
        ("environment.yml", "dependencies:\r\n  - python=3.9\r\n  - gymnasium=0.29.1=py39_0\r\n"),
    ],
)
def test_a_pin_in_a_file_that_is_not_read_is_met_or_refused(project, tmp_path, runtime, name, text):
    overrides = [*project(pins=""), f"runtime={runtime}"]
    (tmp_path / "code" / name).write_text(text)
    with pytest.raises(Refused, match=rf"{name} asks for gymnasium[^ ]"):
        resolved(overrides)
    assert resolved([*overrides, "env.pip=gymnasium==0.29.1"]).env.pip == ["gymnasium==0.29.1"]
    (tmp_path / "code" / name).write_text(text.replace("gymnasium", "unheard-of"))
    assert resolved(overrides).env.requirements == []


def test_a_pack_holds_a_scripts_own_version_of_one_of_our_packages(project):
    config = resolved(project(pins="gymnasium<1\ntorch\n"))
    setting = {"package gymnasium": "0.29.1", "package torch": "2.7.1+cpu"}
    assert pack_configs.pinned(config, setting).env.requirements == ["gymnasium==0.29.1", "torch"]
