from pathlib import Path

import pytest

from harness.config.compose import compose
from harness.errors import Refused
from harness.host.plan import location
from harness.host.runtimes.machine import cgroup_headrooms
from tests.support import harness


def choose(*overrides):
    return location.choose(compose(overrides))


def test_a_long_default_root_gives_way_to_a_short_one(tmp_path, monkeypatch):
    deep = tmp_path / ("d" * 200)
    deep.mkdir()
    monkeypatch.chdir(deep)
    monkeypatch.setenv("HOME", str(tmp_path))
    chosen = choose("run.path_limit=260")
    assert chosen.folder.path.parent == tmp_path / "runs"
    assert chosen.longest_path < 260
    assert "too long" in chosen.warnings[0]


def test_the_root_length_that_a_refusal_names_is_the_longest_that_works():
    with pytest.raises(Refused, match="at most 210 characters"):
        choose(f"run.root=/var/tmp/{'r' * 202}", "run.name=abc", "run.path_limit=260")
    assert choose(f"run.root=/var/tmp/{'r' * 201}", "run.name=abc", "run.path_limit=260").longest_path == 259


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a memory-backed folder")
def test_a_root_in_memory_is_refused_and_never_chosen(tmp_path, monkeypatch):
    with pytest.raises(Refused, match="is in memory"):
        choose("run.root=/dev/shm/runs")
    monkeypatch.chdir("/dev/shm")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert choose().folder.path.parent == tmp_path / "runs"


def test_a_synced_folder_gets_a_warning(tmp_path):
    assert "synced folder (OneDrive)" in choose(f"run.root={tmp_path}/OneDrive - Lab/runs").warnings[0]


def test_an_existing_folder_is_never_reused(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(Refused, match="already exists"):
        choose(f"run.root={tmp_path}", "run.name=taken")


def test_free_memory_heeds_every_cgroup_above_the_process(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "cgroup.controllers").touch()
    (tmp_path / "self").write_text("0::/job/step\n")
    for name, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / name / "memory.max").write_text(f"{limit}\n")
        (tmp_path / name / "memory.stat").write_text("anon 300\nfile 600\nshmem 50\npgmajfault 0\n")
        (tmp_path / name / "memory.events").write_text("oom_kill 0\n")
    assert list(cgroup_headrooms(tmp_path / "self", tmp_path)) == [650]


@pytest.mark.parametrize("setting", ["run: {name: Zoë}", "run: {root: Zoë}", "env: {code: Zoë}"])
def test_a_path_that_the_locale_cannot_write_is_refused_with_a_remedy_that_works(tmp_path, setting):
    (tmp_path / "Zoë").mkdir()
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(setting, encoding="utf-8")
    command = ["plan", "+experiment=mine", "env=cartpole", "runtime=local", "budget=small"]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    refused = harness(*command, cwd=tmp_path, environment=locale)
    assert refused.returncode == 2
    assert refused.stderr.count("\n") == 1
    assert "encoding, ascii. Set PYTHONUTF8=1" in refused.stderr
    assert harness(*command, cwd=tmp_path, environment=locale | {"PYTHONUTF8": "1"}).returncode == 0
