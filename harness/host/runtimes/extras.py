"""What a config adds to the locked packages, and whether a script's pins need an environment of their own."""

from dataclasses import dataclass

from harness.config import requirements, script_pins
from harness.config.agents import ScriptConfig
from harness.config.schema import Config
from harness.errors import Refused


class Conflict(Refused):
    """A script that uses harness.job pins other versions than ours."""


@dataclass(frozen=True)
class Extras:
    pip: list[str]
    requirements: list[str]
    # With this, both lists go into an environment of the script's own, with a Python that fits `python`.
    is_apart: bool = False
    python: str = ""


def of(config: Config, lock: str) -> Extras:
    """Returns what goes into an image that has this lock's packages.

    Raises Conflict if a script uses harness.job, and so our versions, and pins others.
    """
    agent = config.agent
    pip = config.env.pip
    own = config.env.requirements or []
    if not (isinstance(agent, ScriptConfig) and agent.packages == "own"):
        return Extras(pip, own)

    locked = requirements.versions_in(lock)
    added = Extras(requirements.beyond(pip, locked), requirements.beyond(own, locked))
    if agent.uses_job:
        _refuse_conflicts(requirements.conflicts([*pip, *own], locked))
    elif added.pip or added.requirements or agent.python:
        return Extras(pip, own, is_apart=True, python=script_pins.specifier(agent.python))
    return added


def _refuse_conflicts(conflicts: list[str]) -> None:
    if conflicts:
        raise Conflict(
            "The script uses harness.job, which runs in the script's own process and needs the harness's "
            f"versions. It pins {'; '.join(conflicts):.600}. Loosen that, or set agent.packages=harness to "
            "overrule the pins in its files. Only a script without harness.job keeps other versions."
        )
