"""Refuses the settings that a run would take without doing what they ask."""

import platform
import shlex
from pathlib import Path

from harness.config import literals, requirements, script_pins, scripts
from harness.config.agents import ScriptConfig
from harness.config.frozen import flatten
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import own_image
from harness.storage import format2


def check(config: Config, *, has_an_image: bool) -> None:
    if isinstance(config.agent, ScriptConfig):
        script_pins.check(config)
        if not has_an_image:
            _refuse_unmet_pins(config, config.agent)
    if format2.is_its_config(config):  # A stored run goes on as it began.
        return
    _refuse_none_as_text(config)
    if scripts.is_plain(config):
        _refuse_unused_keys(config)
    if not has_an_image:
        _refuse_unmet_packages(config)


def _refuse_none_as_text(config: Config) -> None:
    env = config.env
    arguments = {"env.kwargs": env.kwargs, "env.reset_options": env.reset_options}
    for number, wrapper in enumerate(env.wrappers):
        arguments[f"env.wrappers.{number}"] = wrapper
    for key, value in flatten(arguments).items():
        if value == "None" and not key.endswith(literals.TEXT):
            raise Refused(
                f"{key} is None, which could be Python's None or a text. Write null for the first, or "
                f"{{{literals.TEXT}: None}} for the second."
            )


def _refuse_unused_keys(config: Config) -> None:
    for key in scripts.unused_keys(config):
        raise Refused(
            f"{key} would not reach the script. Give it an argument such as --{key}={{{key}}}, or leave "
            f"{key} out."
        )


def _refuse_unmet_pins(config: Config, agent: ScriptConfig) -> None:
    """Refuses a script that would run, without an image, in other versions than it asks for."""
    own_image.refuse_in(config, "without a container")
    if agent.venv:
        programs = ("bin/python", "Scripts/python.exe", "python.exe")
        if not any(Path(agent.venv, program).is_file() for program in programs):
            raise Refused(f"agent.venv={agent.venv} has no Python. Name the folder that has its bin/python.")
        return
    if agent.packages != "own":
        return
    remedy = "A script that uses harness.job runs in the harness's own Python."
    if not agent.uses_job:
        remedy = "With runtime=docker it gets what it pins. Or name your own environment in agent.venv."
    script_pins.require_python(agent.python, platform.python_version(), remedy)
    unmet = requirements.unmet_here([*config.env.pip, *(config.env.requirements or ())], if_missing=False)
    if unmet:
        installed = ", ".join(dict.fromkeys(map(requirements.installed, unmet)))
        raise Refused(
            f"The script pins {', '.join(unmet):.600}, and this Python has {installed:.600}. {remedy} "
            "To overrule the pins in its files, set agent.packages=harness."
        )


def _refuse_unmet_packages(config: Config) -> None:
    unmet = requirements.unmet_here(config.env.pip)
    if unmet:
        raise Refused(
            f"env.pip asks for {', '.join(unmet)}, which this Python does not have. Only an image installs "
            f"packages, so use runtime=docker, or install that yourself: pip install {shlex.join(unmet)}"
        )
