"""Makes the virtual environment of a script that keeps its own packages. It runs in the build of an image.

The script's requirements are resolved with this Python's versions preferred. Only what differs is installed.
The rest is linked, and so is each other package of ours that the script's versions leave usable. Nothing of
this Python's is changed. The harness is not in the image yet, so this file imports none of it.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

UV = Path(sys.executable).with_name("uv")
OUR_PACKAGES = Path(sysconfig.get_path("purelib"))
PART_OF_TORCH = re.compile(r"triton|nvidia-.*|cuda-.*")

Installed = dict[str, Distribution]


class Installer:
    """Runs uv for one environment, with its files and its cache in a scratch folder."""

    def __init__(self, target: Path, scratch: Path, torch_source: str) -> None:
        self._target = target
        self._scratch = scratch
        # A mirror of PyTorch's index comes before the usual index, and does not replace it.
        self._torch_options = [torch_source.replace("--default-index=", "--index=")] if torch_source else []
        self._variables = {name: value for name, value in os.environ.items() if name != "UV_NO_CACHE"}
        self._variables["UV_CACHE_DIR"] = str(scratch / "cache")
        self._variables["UV_PYTHON_INSTALL_DIR"] = f"{target}-python"
        self._variables["UV_PYTHON"] = str(target / "bin" / "python")

    def make_venv(self, python: str) -> None:
        """Makes the environment. If `python` is a version that is not here, uv fetches it."""
        done = self._uv("venv", "--no-project", f"--python={python}", str(self._target))
        if done.returncode:
            sys.exit(f"{done.stderr}\nPython {python} cannot be had.")

    def resolve(self, wanted: Path, ours: Installed, *, keeps_torch: bool) -> list[str]:
        """Returns a line for each package that `wanted` needs. It has our torch, if any solution does."""
        # With these, nothing is downloaded to learn what we have, and a CPU-only torch asks for no CUDA.
        settings = self._write("uv.toml", map(_as_metadata, ours.values()))
        command = ["pip", "compile", str(wanted), f"--config-file={settings}", "--no-header", "--no-annotate"]
        attempts = [[_pin(ours["torch"])]] if "torch" in ours else []
        if not (keeps_torch and attempts):
            attempts.append([])
        for constraints in attempts:
            result = self._write("resolved.txt", map(_pin, ours.values()))  # uv prefers what it finds there.
            limits = self._write("constraints.txt", constraints)
            done = self._uv(
                *command, *self._torch_options, f"--constraints={limits}", f"--output-file={result}"
            )
            if not done.returncode:
                return result.read_text().splitlines()
        sys.exit(done.stderr)

    def install(self, lines: list[str]) -> None:
        needed = self._write("needed.txt", lines)
        done = self._uv("pip", "install", "--no-deps", *self._torch_options, f"--requirements={needed}")
        if done.returncode:
            sys.exit(done.stderr)

    def _write(self, name: str, lines: Iterable[str]) -> Path:
        path = self._scratch / name
        path.write_text("".join(f"{line}\n" for line in lines))
        return path

    def _uv(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([UV, *arguments], env=self._variables, capture_output=True, text=True)


def build(target: Path, wanted: Path, python: str, *, keeps_torch: bool, torch_source: str = "") -> None:
    """Makes the environment at `target`, for a file of requirements and a specifier of Python's version."""
    has_our_python = SpecifierSet(python).contains(platform.python_version())
    ours = _installed(OUR_PACKAGES) if has_our_python else {}
    options = [line for line in wanted.read_text().splitlines() if line.startswith("-")]
    with tempfile.TemporaryDirectory() as scratch:
        installer = Installer(target, Path(scratch), torch_source)
        installer.make_venv(sys.executable if has_our_python else python)
        resolved = installer.resolve(wanted, ours, keeps_torch=keeps_torch)
        shared = {
            name for name, each in ours.items() if {_pin(each), f"{name}=={each.version}"} & {*resolved}
        }
        installer.install(options + [line for line in resolved if line.partition("==")[0] not in shared])

    (packages,) = target.glob("lib/*/site-packages")
    for note in packages.glob("*/direct_url.json"):  # It has any token in the address of its package.
        note.unlink()
    linked = _usable(ours, _installed(packages), shared, packages)
    owners = _owners(ours)
    for name in linked:
        _link(name, ours[name], owners, target, packages)


def _installed(folder: Path) -> Installed:
    found = importlib.metadata.distributions(path=[str(folder)])
    return {canonicalize_name(each.name): each for each in found}


def _pin(package: Distribution) -> str:
    return f"{canonicalize_name(package.name)}=={Version(package.version).public}"


def _as_metadata(package: Distribution) -> str:
    """Returns what a package requires, as a table of uv's settings."""
    values = {
        "name": package.name,
        "version": Version(package.version).public,
        "requires-dist": package.requires or [],
        "provides-extra": package.metadata.get_all("Provides-Extra") or [],
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in values.items()]
    return "\n".join(["[[dependency-metadata]]", *lines])


def _usable(ours: Installed, own: Installed, shared: set[str], packages: Path) -> set[str]:
    """Returns the shared packages, and each other one whose requirements the script's versions meet."""
    others = {name for name in ours.keys() - own.keys() - shared if not _collides(ours[name], packages)}
    if "torch" in own:
        others = {name for name in others if not PART_OF_TORCH.fullmatch(name)}
    while True:
        versions = {name: ours[name].version for name in shared | others}
        versions |= {name: package.version for name, package in own.items()}
        broken = {name for name in others if not _is_served(ours[name], versions)}
        if not broken:
            return shared | others
        others -= broken


def _collides(package: Distribution, packages: Path) -> bool:
    """Says whether the script has the same modules under another name, as pygame-ce has pygame's."""
    taken = {path.name for path in packages.iterdir()}
    return any(file.parts[0] in taken and (packages / file).exists() for file in package.files or ())


def _is_served(package: Distribution, versions: dict[str, str]) -> bool:
    for requirement in map(Requirement, package.requires or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        version = versions.get(canonicalize_name(requirement.name))
        if not (version and requirement.specifier.contains(version, prereleases=True)):
            return False
    return True


def _owners(ours: Installed) -> dict[tuple[str, ...], set[str]]:
    """Returns, for each folder, the packages that have files in it. A namespace has several."""
    owners = defaultdict(set)
    for name, package in ours.items():
        for file in package.files or ():
            for depth in range(1, len(file.parts)):
                owners[file.parts[:depth]].add(name)
    return owners


def _link(
    name: str, package: Distribution, owners: dict[tuple[str, ...], set[str]], target: Path, packages: Path
) -> None:
    """Links each of a package's files, by the highest folder that is that package's alone."""
    done: set[tuple[str, ...]] = set()
    for file in package.files or ():
        if file.parts[0] == "..":
            if file.parent.name == "bin":
                _copy_program(Path(sys.executable).with_name(file.name), target / "bin" / file.name)
            continue
        for depth in range(1, len(file.parts) + 1):
            parts = file.parts[:depth]
            if parts in done:
                break
            link = packages.joinpath(*parts)
            if owners.get(parts, {name}) == {name} and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(OUR_PACKAGES.joinpath(*parts))
                done.add(parts)
                break


def _copy_program(source: Path, target: Path) -> None:
    """Gives the environment one of our programs, such as torchrun, to run in the environment's Python."""
    if target.exists() or not source.exists():
        return
    with source.open("rb") as file:
        is_script = file.read(2) == b"#!"
    if is_script:
        target.write_bytes(source.read_bytes().replace(bytes(source.parent), bytes(target.parent)))
        target.chmod(0o755)
    else:
        target.symlink_to(source)


def main() -> None:
    parser = argparse.ArgumentParser(fromfile_prefix_chars="@")
    parser.add_argument("--target", type=Path, required=True)
    parser.add_argument("--requirements", type=Path, required=True)
    parser.add_argument("--python", default="")
    parser.add_argument("--keep-torch", action="store_true")
    given = parser.parse_args()
    torch_source = os.environ.get("TORCH_SOURCE", "")
    build(
        given.target,
        given.requirements,
        given.python,
        keeps_torch=given.keep_torch,
        torch_source=torch_source,
    )


if __name__ == "__main__":
    main()
