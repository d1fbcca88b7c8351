"""Where a script's packages and its Python come from, and which of those settings go together."""

import re
import tomllib
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harness.config import scripts
from harness.config.agents import ScriptConfig
from harness.config.schema import Config
from harness.errors import Refused

OUR_PYTHONS = ("3.11", "3.12", "3.13")
_OPENING = "# /// script"
_CLOSING = "# ///"


def inline_metadata(config: Config) -> tuple[str, dict[str, Any]] | None:
    """Returns the name and the inline metadata, as in PEP 723, of the first file of the command with any."""
    for name, content in scripts.named_files(config):
        lines = [line.rstrip() for line in content.decode("utf-8-sig", "replace").splitlines()]
        if _OPENING in lines:
            return name, _block(name, lines[lines.index(_OPENING) + 1 :])
    return None


def python_pin(declared: object) -> str | None:
    """Returns a file's `requires-python`, unless each Python that the harness runs in will do."""
    try:
        allowed = SpecifierSet(str(declared or ""))
    except InvalidSpecifier:
        raise Refused(f"The project's requires-python is {declared!r:.80}, and no range.") from None
    ours = [f"{python}.{patch}" for python in OUR_PYTHONS for patch in (0, 99)]
    return None if all(map(allowed.contains, ours)) else str(allowed)


def specifier(python: str | None) -> str:
    """Returns agent.python as a range of versions, in which `3.10` is any release of that."""
    if python and re.fullmatch(r"[\d.]+", python):
        return f"=={python}.*"
    return python or ""


def require_python(python: str | None, version: str, remedy: str) -> None:
    """Raises Refused unless agent.python allows this version."""
    if not SpecifierSet(specifier(python)).contains(version, prereleases=True):
        raise Refused(
            f"The script asks for Python {python}, and would run in {version}. {remedy} To run it in that "
            f"all the same, set agent.python={version.rpartition('.')[0]}."
        )


def check(config: Config) -> None:
    """Raises Refused for a setting about a script's packages that another would leave with no effect."""
    agent = config.agent
    assert isinstance(agent, ScriptConfig)
    try:
        SpecifierSet(specifier(agent.python))
    except InvalidSpecifier:
        raise Refused(
            f"agent.python={agent.python:.80} must be a version, such as 3.10, or a range."
        ) from None
    if agent.packages == "harness" and agent.python:
        raise Refused("agent.packages=harness is the harness's own Python, so it takes no agent.python.")
    if agent.image and agent.venv:
        raise Refused("Set agent.image or agent.venv, and not both.")
    if agent.image or agent.venv:
        _check_ready_made(config, agent, "agent.image" if agent.image else "agent.venv")


def _check_ready_made(config: Config, agent: ScriptConfig, key: str) -> None:
    if agent.uses_job:
        raise Refused(
            f"The script uses harness.job, which needs the harness's own packages, so it takes no {key}. Add "
            "what it needs with env.pip and env.apt, or build on your image with runtime.base_image."
        )
    given = {
        "env.pip": config.env.pip,
        "env.apt": config.env.apt,
        "env.requirements": config.env.requirements,
        "agent.python": agent.python,
        "agent.packages=harness": agent.packages == "harness",
        "runtime.torch": config.runtime.torch != "auto",
    }
    for other, value in given.items():
        if value:
            raise Refused(f"{key} is used as it is, so {other} would do nothing. Leave one of them out.")
    if agent.venv and config.runtime.kind != "local":
        raise Refused("agent.venv is a folder of this machine, so it needs runtime=local.")
    if agent.image and config.launcher.is_slurm:
        raise Refused("agent.image needs Docker or Podman, whose containers would be outside a Slurm job.")


def _block(name: str, lines: list[str]) -> dict[str, Any]:
    """Reads the comment that these lines begin with, up to its last closing line, as TOML."""
    length = next((number for number, line in enumerate(lines) if not line.startswith("#")), len(lines))
    closings = [number for number in range(length) if lines[number] == _CLOSING]
    if not closings:
        raise Refused(f"{name} has `{_OPENING}`, and no `{_CLOSING}` closes that comment.")
    try:
        return tomllib.loads("\n".join(line[2:] for line in lines[: closings[-1]]))
    except (RecursionError, ValueError) as error:
        raise Refused(f"The `{_OPENING}` comment of {name} is no TOML: {error}.") from None
