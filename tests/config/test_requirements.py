import zipfile

import pytest

from harness import api
from harness.config import requirements
from harness.config.compose import compose
from harness.errors import Refused

ENV = """
import gymnasium, tiny
class Env(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make(tiny.ID))
"""


def resolved(*overrides):
    said = []
    return requirements.resolved(compose(overrides), said.append).env, " ".join(said)


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("[gymnasium[box2d]]", ["gymnasium[box2d]"]),
        ("gymnasium[box2d,other]", ["gymnasium[box2d,other]"]),
        ("[a>=1,<2, b[x,y]==3,c]", ["a>=1,<2", "b[x,y]==3", "c"]),
        ("['a==1',b]", ["a==1", "b"]),
        ("[a @ git+https://example.org/a.git]", ["a @ git+https://example.org/a.git"]),
        ("[]", []),
    ],
)
def test_packages_are_typed_as_for_pip(typed, wanted):
    assert resolved(f"env.pip={typed}")[0].pip == wanted


def test_a_requirements_file_gives_its_lines_less_the_locked_packages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "more/lib").mkdir(parents=True)
    (tmp_path / "more/own.txt").write_text("-e ./lib[fast]\nb==2 \\\n  --hash=sha256:00\n")
    text = "# ours\na>=1  # why\ntorch==1.13\nNumPy\ngymnasium[box2d]\n\n-r more/own.txt\n"
    (tmp_path / "requirements.txt").write_text(text, "utf-8-sig", newline="\r\n")
    for typed in ("requirements.txt", "[-r requirements.txt]"):
        env, said = resolved(f"env.pip={typed}")
        assert env.pip == ["a>=1", "gymnasium[box2d]", f"{tmp_path}/more/lib[fast]", "b==2"]
        assert said.endswith("in place of torch==1.13.")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-r requirements.txt", "include itself"),
        ("--index-url x", "PIP_INDEX_URL"),
        ("./gone.whl", "does not exist"),
    ],
)
def test_a_file_that_cannot_be_obeyed_is_refused(tmp_path, line, words):
    (tmp_path / "requirements.txt").write_text(line)
    with pytest.raises(Refused, match=words):
        resolved(f"env.pip={tmp_path}/requirements.txt")
    with pytest.raises(Refused, match=rf"{words}.*env\.requirements=false"):
        resolved(f"env.code={tmp_path}")


def test_a_projects_own_lists_are_taken_unless_turned_off_or_named_in_pip(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["a", "b>1", "harness", "numpy"]')
    (tmp_path / "requirements.txt").write_text("-e .\nc\na\n")
    assert resolved(f"env.code={tmp_path}", "env.pip=B==3")[0].requirements == ["a", "c"]
    assert resolved(f"env.code={tmp_path}", "env.requirements=false")[0].requirements == []


@pytest.mark.docker
@pytest.mark.slow
def test_a_project_with_a_src_layout_and_a_local_wheel_passes_the_probe_as_it_is(tmp_path):
    code = tmp_path / "project/src/mine"
    code.mkdir(parents=True)
    (code / "__init__.py").write_text(ENV)
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(zipfile.ZipInfo("tiny.py"), "ID = 'CartPole-v1'")
        about = {"METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n", "RECORD": ""}
        for name, text in (about | {"WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}).items():
            wheel.writestr(zipfile.ZipInfo(f"tiny-1.dist-info/{name}"), text)
    (tmp_path / "project/requirements.txt").write_text("../tiny-1-py3-none-any.whl\n")
    project = ["env=gym", "env.id=mine:Env", f"env.code={tmp_path}/project", f"run.root={tmp_path}"]
    assert api.plan(["agent=ppo", "runtime=docker", *project]).warnings == []
