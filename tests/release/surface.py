"""Prints what a program can rely on, for whichever harness is first on the path."""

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


def parameters(function):
    found = inspect.signature(function).parameters.values()
    plain = (bool, int, str, tuple, type(None))
    for place, each in enumerate(found):
        default = repr(each.default) if isinstance(each.default, plain) else each.default is not each.empty
        yield f"{each.name}={default} at {place if each.kind != each.KEYWORD_ONLY else 'any'}"


def fields(value):
    own = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [field.name for field in own] + [name for name in dir(value) if not name.startswith("_")]


def offers(runs):
    for name in dir(api):
        yield f"api.{name}"
        if inspect.isfunction(function := getattr(api, name)):
            yield from (f"api.{name}({each})" for each in parameters(function))
    for command, (_, takes) in grammar.COMMANDS.items():
        yield from (f"{command} {flag}" for each in takes.split() for flag in grammar.ARGUMENTS[each][0])
    for kind in (schema.Config, sweeps.SweepSettings):
        yield from (f"key {key}" for key in checking.known_keys(kind))
    for group in GROUPS:
        for choice in Folders().choices(group):
            yield f"{group}={choice}"
            if choice not in ("gym", "none", "custom", "script"):
                defaults = flatten(compose([f"{group}={choice}"]).plain())
                yield from (f"{group}={choice}: {key}={value}" for key, value in defaults.items())
    status = api.status(f"{runs}/sweep")
    yield from (f"status of a sweep: {key}" for key in [*flatten(status), *status["jobs"][0]])
    yield from (f"status of a run: {key}" for key in api.status(f"{runs}/rollout"))
    results = {"verify": api.verify(f"{runs}/rollout"), "resume": api.resume(f"{runs}/rollout")}
    results |= {"record": results["resume"].record, "sweep": api.resume(f"{runs}/sweep")}
    results |= {"job": results["sweep"].jobs[0], "plan": api.plan(["env=cartpole", "runtime=local"])}
    results["plan.plan"] = results["plan"].plan
    yield from (f"{name}.{field}" for name, value in results.items() for field in fields(value))
    yield from (f"plan --json: {key}" for key in flatten(results["plan"].summary()))


if __name__ == "__main__":
    print(json.dumps(sorted(offers(sys.argv[1]))))
