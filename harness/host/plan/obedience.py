"""Refuses the settings that a run would take without doing what they ask."""

import shlex

from harness.config import literals, requirements, scripts
from harness.config.frozen import flatten
from harness.config.schema import Config
from harness.errors import Refused
from harness.storage import format2


def check(config: Config, *, has_an_image: bool) -> None:
    if format2.is_its_config(config):  # A stored run goes on as it began.
        return
    _refuse_none_as_text(config)
    if getattr(config.agent, "uses_job", None) is False:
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


def _refuse_unmet_packages(config: Config) -> None:
    unmet = requirements.unmet_here(config.env.pip)
    if unmet:
        raise Refused(
            f"env.pip asks for {', '.join(unmet)}, which this Python does not have. Only an image installs "
            f"packages, so use runtime=docker, or install that yourself: pip install {shlex.join(unmet)}"
        )
