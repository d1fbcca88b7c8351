"""What the archive of env.code leaves out. Every secret here is made up."""

import os
import random
import subprocess

import pytest

from harness.config.compose import compose
from harness.errors import Refused
from harness.host.plan import gathering
from harness.host.runtimes import stages
from harness.storage import inputs
from harness.storage.archive import code_archive
from harness.storage.archive.project_files import Reason
from harness.storage.folder import RunFolder

PRIVATE_KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nmade up\n"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Git reads no config of whoever runs the tests, and files are born readable."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "home").mkdir()
    umask = os.umask(0o022)
    yield
    os.umask(umask)


@pytest.fixture
def code(tmp_path):
    write(tmp_path / "project", {"env.py": ""})
    return tmp_path / "project"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(folder, *words):
    identity = ["-c", "user.name=Nobody", "-c", "user.email=nobody@example.org"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True).stdout


def taken(code, include=()):
    return sorted(code_archive.members(code_archive.make(code, set(), include).content))


@pytest.mark.parametrize(
    "name",
    [
        *(".env", "sub/.env.local", "prod.env", "id_rsa", "deploy/id_ed25519", ".netrc", "server.pem"),
        *("secrets.yaml", "credentials.json", "hf_token.txt", ".pypirc", "secrets/db", "ID_RSA"),
    ],
)
def test_a_secrets_usual_name_is_left_out_even_if_git_tracks_it(code, name):
    write(code, {name: "made up"})
    git(code, "init")
    git(code, "add", ".")
    made = code_archive.make(code, set())
    assert list(code_archive.members(made.content)) == ["env.py"]
    assert made.left_out == {name: Reason.SECRET}


def test_names_that_only_resemble_a_secrets_are_taken(code):
    names = [".env.example", "id_rsa.pub", "secrets.py", "tokenizer.json", "tokens.txt", "env.yaml"]
    write(code, dict.fromkeys(names, ""))
    assert taken(code) == sorted([*names, "env.py"])


def test_a_folder_of_secrets_a_private_key_and_an_indexs_password_are_left_out(code):
    index = "--extra-index-url https://me:made-up@example.org/simple"
    write(code, {".ssh/config": "", "deploy": PRIVATE_KEY, "requirements-dev.txt": index})
    assert set(code_archive.make(code, set()).left_out) == {".ssh/", "deploy", "requirements-dev.txt"}


def test_each_source_of_gits_rules_is_obeyed_also_in_a_worktree(code, tmp_path):
    write(code, {"sim/env.py": "", ".gitignore": "above\n"})
    for words in (["init"], ["add", "."], ["commit", "-m", "First"], ["worktree", "add", "../second"]):
        git(code, *words)
    write(tmp_path, {"project/.git/info/exclude": "excluded\n", "home/ignore": "global\n"})
    git(code, "config", "--global", "core.excludesFile", "~/ignore")
    for top in (code, tmp_path / "second"):
        write(top / "sim", dict.fromkeys(["above", "excluded", "global"], ""))
        assert taken(top / "sim") == ["env.py"]


def test_the_default_excludes_file_holds_outside_a_repository(code, tmp_path):
    write(tmp_path, {"home/.config/git/ignore": "notes.md\n", "project/notes.md": ""})
    assert taken(code) == ["env.py"]


def test_a_repository_inside_the_project_has_its_own_rules(code):
    write(code, {"vendor/lib.py": "", "vendor/private.txt": ""})
    git(code / "vendor", "init")
    write(code, {"vendor/.git/info/exclude": "private.txt\n"})
    assert taken(code) == ["env.py", "vendor/lib.py"]


@pytest.mark.parametrize("rule", ["project/", "project/**", "*"])
def test_a_project_that_its_repository_ignores_still_obeys_the_other_rules(code, tmp_path, rule):
    git(tmp_path, "init")
    write(tmp_path, {".gitignore": f"{rule}\n*.log\n", "project/a.log": ""})
    assert taken(code) == ["env.py"]


def test_random_rules_leave_out_just_what_git_does(tmp_path):
    draw = random.Random(0)
    parts = ["a", "b", "a.x", "b.y", "*", "*.x", "?", "**", "[ab].y", "c d"]
    names = ["a", "b", "a.x", "b.y", "c d"]
    git(tmp_path, "init", "repository")
    top = tmp_path / "repository"
    write(top, {f"{first}/{second}/{third}": "" for first in "ab" for second in "ab" for third in names})
    write(top, {f"{folder}{name}": "" for folder in ("", "a/", "b/") for name in names[2:]})

    def rule():
        pattern = "/".join(draw.choices(parts, k=draw.choice([1, 1, 2, 3])))
        return draw.choice(["", "", "!"]) + draw.choice(["", "/"]) + pattern + draw.choice(["", "", "/"])

    for _ in range(150):
        files = [".git/info/exclude", ".gitignore", "a/.gitignore"]
        rules = {name: "\n".join(rule() for _ in range(draw.randint(0, 3))) for name in files}
        rules[".git/info/exclude"] += "\n!*.py"  # or a rule that ignores the whole project would not count
        write(top, rules)
        gits = git(top, "ls-files", "-z", "--others", "--exclude-standard").decode().split("\0")[:-1]
        assert taken(top) == sorted(gits), rules


def test_a_link_is_followed_only_to_what_would_be_taken_anyway(code, tmp_path):
    write(tmp_path, {"home/notes.txt": "", "project/maps/a.txt": "", "project/.env": ""})
    write(code, {".gitignore": "local/\n", "local/mine.txt": "", ".git/config": ""})
    links = {"notes": "../home/notes.txt", "home": "../home", "settings": ".env", "mine": "local/mine.txt"}
    links |= {"remote": ".git/config", "levels": "maps", "maps/out": "../../home", "broken": "nothing"}
    for name, target in links.items():
        (code / name).symlink_to(target)
    made = code_archive.make(code, set())
    assert sorted(code_archive.members(made.content)) == [
        ".gitignore",
        "env.py",
        "levels/a.txt",
        "maps/a.txt",
    ]
    assert made.left_out["home/"] is Reason.LINK


def test_a_file_or_folder_that_its_owner_closed_is_left_out(code):
    write(code, {"mine.txt": "", "diary/day.txt": ""})
    (code / "mine.txt").chmod(0o600)
    (code / "diary").chmod(0o700)
    assert code_archive.make(code, set()).left_out == {
        "diary/": Reason.OWNER_ONLY,
        "mine.txt": Reason.OWNER_ONLY,
    }


def test_under_umask_077_the_project_is_archived_as_under_any_other_and_stays_private(tmp_path):
    files = {"env.py": "", "maps/a.txt": "", ".env": ""}
    write(tmp_path / "open", files)
    usual = code_archive.take(tmp_path / "open", set())
    os.umask(0o077)
    write(tmp_path / "closed", files)
    assert code_archive.take(tmp_path / "closed", set()) == usual
    os.umask(0o022)  # as in a batch job
    assert taken(tmp_path / "closed") == ["env.py", "maps/a.txt"]
    inputs.write(RunFolder(tmp_path), {"code.zip": code_archive.take(tmp_path / "closed", set())})
    assert (tmp_path / "code.zip").stat().st_mode & 0o077 == 0


def test_a_named_file_is_taken_and_a_named_folder_without_its_secrets(code, tmp_path):
    write(tmp_path, {"shared/lib.py": "", "shared/.env": ""})
    write(code, {".gitignore": "maps/\n", "maps/a.npy": "", "maps/b.bin": "", "sim.key": PRIVATE_KEY})
    (code / "shared").symlink_to("../shared")
    (code / "sim.key").chmod(0o600)
    files = code_archive.members(code_archive.make(code, set(), ["sim.key", "maps/*.npy", "shared"]).content)
    assert sorted(files) == [".gitignore", "env.py", "maps/a.npy", "shared/lib.py", "sim.key"]
    assert files["sim.key"].mode == 0o600


def test_a_new_run_says_what_it_leaves_out_and_refuses_to_include_what_is_not_there(code, tmp_path):
    write(code, {".env": ""})
    said, folder = [], RunFolder(tmp_path / "runs/new")
    gathering.gather(compose([f"env.code={code}"]), folder, said.append)
    assert "env.include=[FILE]" in said[0]
    assert "what looks like a secret: .env" in said[0]
    with pytest.raises(Refused, match=r"env\.include names typo\.txt"):
        gathering.gather(compose([f"env.code={code}", "env.include=typo.txt"]), folder, said.append)


def test_a_failure_for_a_file_that_was_left_out_says_why_and_how_to_take_it(code):
    write(code, {"sim.key": ""})
    advice = code_archive.advice(code, code_archive.take(code, set()), "No such file or directory: 'sim.key'")
    assert "since it looks like a secret. Add env.include=[sim.key]." in advice


def test_a_project_that_is_copied_into_an_image_leaves_out_the_same(code):
    write(code, {".env": "", "sim.key": ""})
    extras = stages.stages(compose([f"env.pip={code}", "env.include=sim.key"]), "cuda13")[1]
    copied = [name for name in extras.files if name.startswith("local/0")]
    assert copied == ["local/0/project/env.py", "local/0/project/sim.key"]
    assert "what looks like a secret: .env" in extras.announcement
