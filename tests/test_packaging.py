import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bootstrap import ROOT
from harness import __version__

SHIPPED = {
    "harness": "harness",
    "conf": "harness/conf",
    "docker": "harness/docker",
    "hydra_plugins": "hydra_plugins",
}


@pytest.mark.docker
def test_the_wheel_holds_the_whole_tree_and_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    for folder in SHIPPED:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        f"{inside}/{path.relative_to(source / folder)}"
        for folder, inside in SHIPPED.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    uv = [sys.executable, "-m", "uv", "--quiet", "--offline"]
    subprocess.run(
        [*uv, "build", "--wheel", "--no-build-isolation", f"--python={sys.executable}", source], check=True
    )
    (wheel,) = (source / "dist").glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected
    subprocess.run(
        [*uv, "pip", "install", "--no-deps", f"--python={sys.executable}", f"--target={site}", wheel],
        check=True,
    )
    shutil.rmtree(source)

    def installed(*arguments):
        command = ["env", f"PYTHONPATH={site}", site / "bin" / "harness", *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert installed("--version").stdout == f"harness {__version__}\n"
    (site / "harness/conf/budget/only_here.yaml").write_text("defaults: [small]")
    assert "only_here" in installed("--help").stdout
    done = installed("+experiment=smoke", "budget=only_here", "runtime=docker")
    assert done.returncode == 0, done.stderr
    assert "Done: 400 steps" in done.stdout, done.stderr


def test_the_locks_hold_versions_that_the_project_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {canonicalize_name(each.name): each for each in map(Requirement, project["dependencies"])}
    pinned = [
        (lock.name, name, version)
        for lock in (*ROOT.glob("docker/*.lock"), *ROOT.glob("scripts/*.lock"))
        for name, version in re.findall(r"^([\w.-]+)==(\S+)", lock.read_text(), re.M)
        if name in wanted
    ]
    assert len(pinned) >= len(wanted)
    assert [each for each in pinned if each[2] not in wanted[each[1]].specifier] == []
