"""Prints what a program can rely on, for whichever harness is first on the path.

It is a JSON object from each offer, in words, to the name by which the docs would show it.
"""

import dataclasses
import inspect
import json
import sys

from harness import api
from harness.cli import grammar
from harness.config import checking, schema, sweeps
from harness.config.compose import compose
from harness.config.folders import GROUPS, Folders
from harness.config.frozen import flatten

NEED_MORE_SETTINGS = ("gym", "none", "custom", "script")


def last_part(key):
    return key.rpartition(".")[2]


def functions():
    for name in dir(api):
        yield f"api.{name}", name
        function = getattr(api, name)
        if not inspect.isfunction(function):
            continue
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            where = "any" if parameter.kind == parameter.KEYWORD_ONLY else place
            yield f"api.{name}({parameter.name}={default_of(parameter)} at {where})", parameter.name


def default_of(parameter):
    if isinstance(parameter.default, bool | int | str | tuple | None):
        return repr(parameter.default)
    return "required" if parameter.default is parameter.empty else "optional"


def flags():
    for command, (_, arguments) in grammar.COMMANDS.items():
        yield f"command {command}", command
        for argument in arguments.split():
            for flag in grammar.ARGUMENTS[argument][0]:
                if flag.startswith("-"):
                    yield f"{command} {flag}", flag


def settings():
    for kind in (schema.Config, sweeps.SweepSettings):
        for key in checking.known_keys(kind):
            yield f"key {key}", last_part(key)
    for group in GROUPS:
        for choice in Folders().choices(group):
            yield f"{group}={choice}", choice
            if choice in NEED_MORE_SETTINGS:
                continue
            for key, value in flatten(compose([f"{group}={choice}"]).plain()).items():
                yield f"{group}={choice}: {key}={value}", last_part(key)


def results(runs):
    status = api.status(f"{runs}/sweep")
    for key in [*flatten(status), *status["jobs"][0]]:
        yield f"status of a sweep: {key}", last_part(key)
    for key in api.status(f"{runs}/rollout"):
        yield f"status of a run: {key}", key

    run = api.resume(f"{runs}/rollout")
    sweep = api.resume(f"{runs}/sweep")
    plan = api.plan(["env=cartpole", "runtime=local"])
    returned = {
        "verify": api.verify(f"{runs}/rollout"),
        "resume": run,
        "record": run.record,
        "sweep": sweep,
        "job": sweep.jobs[0],
        "plan": plan,
        "plan.plan": plan.plan,
    }
    for what, value in returned.items():
        for name in attributes(value):
            yield f"{what}.{name}", name
    for key in flatten(plan.summary()):
        yield f"plan --json: {key}", last_part(key)


def attributes(value):
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [field.name for field in fields] + [name for name in dir(value) if not name.startswith("_")]


if __name__ == "__main__":
    print(json.dumps(dict([*functions(), *flags(), *settings(), *results(sys.argv[1])])))
