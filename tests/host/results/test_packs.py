import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

from driver import Run
from harness import api
from harness.host.results import packs
from harness.host.supervise.progress import Silent
from tests.support import QUICK, flip

ENV = """
import pathlib
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def __init__(self, file):
        super().__init__()
        self.gravity = float(pathlib.Path(file).read_text())
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A pack of a run with its own code, and with data that the pack does not hold."""
    home = tmp_path_factory.mktemp("author")
    for name, text in {"project/pole.py": ENV, "planet/gravity": "9.8"}.items():
        (home / name).parent.mkdir()
        (home / name).write_text(text)
    env = ["env=gym", "env.id=pole:Pole", f"env.code={home}/project", f"env.data=[{home}/planet]"]
    env += [f"+env.kwargs.file={home}/planet/gravity"]
    run = api.train([*QUICK, *env, "runtime=local", "train.steps=400", f"run.root={home}/runs"])
    return api.pack(run.path, output=home), run


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_manifest(path, change):
    found = members(path.read_bytes())
    manifest = json.loads(found[packs.MANIFEST])
    change(manifest)
    return packs._sealed(found | {packs.MANIFEST: json.dumps(manifest).encode()})


def test_a_pack_is_small_and_names_no_folder_of_its_author(made):
    pack, _ = made
    assert pack.bytes < 200_000
    assert pack.needs == ["planet"]
    assert pack.warnings == []
    found = members(pack.path.read_bytes())
    (code,) = (members(each) for name, each in found.items() if name.endswith(".zip"))
    assert list(code) == ["pole.py"]
    assert packs.LOCK in found
    private = [bytes(pack.path.parent.parent), bytes(Path.cwd()), bytes(Path.home()) + b"/"]
    assert [name for name, each in found.items() if any(path in each for path in private)] == []


@pytest.mark.parametrize("gravity", ["9.8", "30"])
def test_a_pack_reproduces_elsewhere_or_names_the_first_step_that_differs(
    made, tmp_path, monkeypatch, gravity
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planet").mkdir()
    (tmp_path / "planet/gravity").write_text(gravity)
    again = api.reproduce(shutil.copy(made[0].path, tmp_path), ["runtime=local"], yes=True)
    ours, theirs = (Run(path).result[1].splitlines()[1:] for path in (again.folder.path, made[1].path))
    unlike = [
        min(int(row.split(b",")[0]) for row in pair)
        for pair in zip(ours, theirs, strict=False)
        if len(set(pair)) > 1
    ]
    assert again.difference == ((unlike[0], "episodes.csv") if unlike else None)
    assert bool(unlike) == (gravity == "30")


def test_nothing_runs_before_the_warning_is_answered(made, tmp_path, monkeypatch):
    def decline():
        raise api.Refused(said[-1])

    monkeypatch.chdir(tmp_path)
    said = []
    watcher = Silent()
    watcher.say = said.append
    with pytest.raises(api.Refused, match="runs the code of the pack's author"):
        api.reproduce(made[0].path, data=made[0].path.parent, watcher=watcher, confirm=decline)
    assert len(said) == 1
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(api.Refused, match="needs planet"):
        api.reproduce(made[0].path)
    with pytest.raises(api.Refused, match="seed would make this another run"):
        api.reproduce(made[0].path, ["seed=3"], data=made[0].path.parent)
    with pytest.raises(api.Refused, match="no pack or run at"):
        api.reproduce(tmp_path / "absent.zip")


def test_a_pack_with_any_flipped_bit_or_cut_short_is_refused(made, tmp_path):
    path = tmp_path / "damaged.pack.zip"
    content = made[0].path.read_bytes()
    for offset in (*range(0, len(content), 997), -1):
        path.write_bytes(content)
        flip(path, offset)
        with pytest.raises(api.Refused, match="fails its checksum"):
            api.reproduce(path)
        path.write_bytes(content[:offset])
        with pytest.raises(api.Refused, match="fails its checksum"):
            api.reproduce(path)


def test_an_oversized_pack_is_refused_before_it_is_read_or_unpacked(made, tmp_path, monkeypatch):
    path = tmp_path / "large.pack.zip"
    with path.open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(api.Refused, match="a pack may have 256 MiB"):
        api.reproduce(path)
    monkeypatch.setattr(packs, "MAX_BYTES", 2**21)
    path.write_bytes(packs._sealed(members(made[0].path.read_bytes()) | {"zeros": bytes(2**22)}))
    with pytest.raises(api.Refused, match="unpacks to over"):
        api.reproduce(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pack: pack.update(format=2), "Upgrade the harness"),
        (lambda pack: pack.update(stretches=[]), "no sound pack"),
        (lambda pack: pack["stretches"][0]["inputs_sha256"].update({"../x": "0"}), "no sound pack"),
        (lambda pack: pack["stretches"][0]["config"]["env"].update(data=["/etc"]), "outside the folder"),
    ],
)
def test_a_pack_that_asks_for_what_it_may_not_is_refused(made, tmp_path, change, message):
    path = tmp_path / "odd.pack.zip"
    path.write_bytes(with_manifest(made[0].path, change))
    with pytest.raises(api.Refused, match=message):
        api.reproduce(path, data=made[0].path.parent)


def test_a_pack_overwrites_only_a_pack(made, tmp_path):
    path = tmp_path / "thesis.zip"
    path.write_text("mine")
    with pytest.raises(api.Refused, match="no earlier pack"):
        api.pack(made[1].path, output=path)
    assert api.pack(made[1].path, output=made[0].path) == made[0]
