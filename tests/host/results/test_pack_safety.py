"""A pack gives away no secret of its author's, and does not run unasked or outside a container."""

import hashlib
import json
import shutil
import subprocess
import zipfile

import pytest

from harness import api
from harness.host.results import packs
from harness.host.supervise.progress import Silent
from harness.storage import record
from harness.storage.archive import code_archive
from harness.storage.archive.code_archive import Member
from harness.storage.folder import RunFolder
from tests.support import CARTPOLE, harness

SECRET = b"m4de-up-s3cret"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("author")
    (home / "project").mkdir()
    (home / "project/mine.py").touch()
    own = [f"env.code={home}/project", "runtime=local", "train.steps=200", f"run.root={home}"]
    return api.train([*CARTPOLE, *own]).path


@pytest.fixture
def older(trained, tmp_path):
    """The run as an earlier release stored it, which archived every file and followed every link."""
    folder = RunFolder(shutil.copytree(trained, tmp_path / "older"))
    project = tmp_path / "project"
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / ".git/info/exclude").write_text("excluded.txt\n")
    for path in (project / "mine.py", project / "closed.txt", tmp_path / "outside.txt"):
        path.touch()
        path.chmod(0o600 if path.stem == "closed" else 0o644)
    (project / "linked.txt").symlink_to(tmp_path / "outside.txt")
    names = [".env", ".aws/config", "excluded.txt", "closed.txt", "linked.txt"]
    files = {"mine.py": Member(b"", 0o644)} | {name: Member(SECRET, 0o644) for name in names}
    folder.code.write_bytes(code_archive.zipped(files))
    run = record.read(folder)
    run.provenance.inputs_sha256["code.zip"] = hashlib.sha256(folder.code.read_bytes()).hexdigest()
    run.config["env"]["code"] = str(project)
    run.write(folder)
    folder.config.unlink()
    return folder.path


def code_in(pack):
    with zipfile.ZipFile(pack) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".zip"))
        return code_archive.members(archive.read(name))


def changed_pack(run, path, **env):
    with zipfile.ZipFile(api.pack(run, output=path).path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members[packs.MANIFEST])
    manifest["stretches"][0]["config"]["env"] |= env
    path.write_bytes(packs._sealed(members | {packs.MANIFEST: json.dumps(manifest).encode()}))
    return path


def test_an_older_runs_pack_leaves_out_its_secrets_and_still_reproduces(older, tmp_path):
    made = api.pack(older, output=tmp_path)
    assert list(code_in(made.path)) == ["mine.py"]
    assert {name: reason.name for name, reason in made.left_out.items()} == {
        ".env": "SECRET",
        ".aws/config": "SECRET",
        "excluded.txt": "IGNORED",
        "closed.txt": "OWNER_ONLY",
        "linked.txt": "LINK",
    }
    again = api.reproduce(made.path, ["runtime=local", f"run.root={tmp_path}"], yes=True)
    assert again.ending.state == "done"
    assert again.difference is None


def test_pack_lists_its_files_and_takes_one_that_is_named(older, tmp_path):
    done = harness("pack", older, "--include=excluded.txt", cwd=tmp_path)
    assert sorted(code_in(tmp_path / "older.pack.zip")) == ["excluded.txt", "mine.py"]
    assert "\n  excluded.txt\n  mine.py\n" in done.stdout
    assert "what looks like a secret: .env, .aws/config" in done.stdout
    with pytest.raises(api.Refused, match="--include names typo"):
        api.pack(older, output=tmp_path, include=["typo"])


def test_with_no_terminal_and_no_yes_nothing_runs(trained, tmp_path):
    pack = api.pack(trained, output=tmp_path).path
    done = harness("reproduce", pack, "runtime=local", cwd=tmp_path, input="y\n")
    assert done.returncode == 2
    assert "--yes" in done.stderr
    with pytest.raises(api.Refused, match="yes=True"):
        api.reproduce(pack, ["runtime=local", f"run.root={tmp_path}/runs"])
    assert list(tmp_path.iterdir()) == [pack]


def test_with_no_engine_a_pack_is_refused_and_does_not_fall_back(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    monkeypatch.setattr("harness.host.runtimes.podman.is_installed", lambda: False)
    with pytest.raises(api.Refused, match="A pack runs only in a container"):
        api.reproduce(api.pack(trained, output=tmp_path).path, [f"run.root={tmp_path}/runs"], yes=True)
    assert not (tmp_path / "runs").exists()


def test_the_question_names_each_variable_that_a_pack_would_be_given(trained, tmp_path):
    pack = changed_pack(trained, tmp_path / "a.zip", secrets=["SIM_KEY"], pip=["a @ http://127.0.0.1/${TOO}"])
    watcher = Silent()
    said = []
    watcher.say = said.append
    with pytest.raises(api.Refused, match="nothing was run"):
        api.reproduce(pack, watcher=watcher)
    assert "these variables of your environment: SIM_KEY, TOO." in said[0]


@pytest.mark.parametrize("folder", ["/etc", "~/work", "../up", "<here>/../up"])
def test_a_pack_cannot_have_a_folder_of_yours_copied_into_its_image(trained, tmp_path, folder):
    with pytest.raises(api.Refused, match="outside the folder"):
        api.reproduce(changed_pack(trained, tmp_path / "a.zip", pip=[folder]), data=tmp_path)
