"""From `key=value` as people type it to an override that Hydra reads the way that they meant."""

import re
from functools import cache
from itertools import islice

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from harness.config import checking, literals, schema, spelling, sweeps
from harness.config.folders import GROUPS, Folders
from harness.errors import Refused

MAX_CHARACTERS = 8192
MAX_BRACKETS = 16
# Taken as typed, so that `run.name=007` and a path with brackets or accents need no quotes.
PATH_KEYS = ["run.root", "run.name", "search.space", "sweep.address", "runtime.image"]
PATH_KEYS += ["launcher.partition", "launcher.account", "launcher.time", "train.time_limit"]
PATH_KEYS += ["track.mlflow", "track.project"]
# The same, but that in a multirun a comma separates their values.
TEXT_KEYS = ["env.id", "env.code", "env.server.address", "env.server.image", "train.init_from"]
TEXT_KEYS += ["runtime.base_image", "agent.module", "agent.learner", "agent.algorithm", "search.metric"]
TEXT_KEYS += ["agent.path", "agent.target", "agent.label"]
TEXT_KEYS += ["budget.memory", "budget.sim_memory", "budget.disk", "env.server.memory", "sweep.memory"]
# These take any key below them, with no `+`.
OPEN_KEYS: tuple[str, ...] = ("env.kwargs", "agent.settings", "agent.model", "agent.config", "search.space")
OPEN_KEYS += ("env.reset_options", "env.clip_observations", "env.variables")
# These are given to the user's env or to RLlib, which may need a tuple or an array.
ARGUMENT_KEYS = ("env.kwargs", "env.reset_options", "env.wrappers", "agent.config")

# These only work with further settings, so a glob passes over them.
NOT_GLOBBED = {"agent": ["custom", "script"], "env": ["none"]}


def parse(typed: str, folders: Folders, *, multirun: bool = False) -> Override:
    if len(typed) > MAX_CHARACTERS or _bracket_depth(typed) > MAX_BRACKETS:
        raise Refused(
            f"{typed[:40]}...: an override may have {MAX_CHARACTERS} characters "
            f"and {MAX_BRACKETS} levels of brackets."
        )
    prefixed, equals, value = (part.strip() for part in typed.partition("="))
    key, deletes = prefixed.lstrip("+~"), prefixed.startswith("~")
    if not (equals or deletes):
        raise Refused(f"{typed!r} is not of the form key=value. Put quotes round a value that has a space.")
    if not _is_left_to_the_agent(key):
        check_key(key)
    if not deletes:  # The schema, not Hydra, says whether this agent has that setting.
        prefixed = f"+{key}" if key == "experiment" else key if key in GROUPS else f"++{key}"
    if key in GROUPS:
        value = _respelled(value, folders.choices(key))
    try:
        line = f"{prefixed}{equals}{_quoted(key, value, multirun)}"
        (override,) = OverridesParser.create().parse_overrides([line])
    except HydraException as error:
        raise Refused(f"Cannot read {typed}. For text, write \"{key}='...'\".") from error
    if override.is_sweep_override() and not multirun:
        raise Refused(
            f"{typed} names several values, and a run takes one. Add -m to sweep over them. "
            "Write numbers without commas."
        )
    if key in NOT_GLOBBED and isinstance(glob := override.value(), Glob):
        include, exclude = (
            ",".join(map(str, some)) for some in (glob.include, glob.exclude + NOT_GLOBBED[key])
        )
        (override,) = OverridesParser.create().parse_overrides([f"{key}=glob([{include}],[{exclude}])"])
    if key in GROUPS and not deletes and not override.is_sweep_override():
        _check_choice(key, str(override.value()), folders)
    return override


def check_key(key: str) -> None:
    if key not in _known_keys() and ".".join(key.split(".")[:2]) not in OPEN_KEYS:
        raise Refused(checking.unknown_key(key, _known_keys()))


def _is_left_to_the_agent(key: str) -> bool:
    """The schema knows which agent is chosen, and so which settings to offer for a wrong one."""
    return key.startswith("agent.") and ".".join(key.split(".")[:2]) not in _known_keys()


def is_setting(word: str) -> bool:
    """Whether a script's argument is meant for us: key=value, with a key that begins as one of ours does."""
    key, equals, _ = word.lstrip("+").partition("=")
    return bool(equals) and key.partition(".")[0] in _known_keys()


def count_values(override: Override, folders: Folders, most: int) -> int:
    """How many jobs an override asks for, counted no further than `most`."""
    key = override.key_or_group
    if not override.is_sweep_override():
        return 1
    if key.startswith(("run.", "sweep", "search", "launcher")):
        raise Refused(f"{key} belongs to the whole sweep, and takes one value.")
    if not override.is_discrete_sweep():
        raise Refused(f"{key} needs a list or a range. For an interval, use `python -m harness search`.")
    if override.is_range_sweep() and override.value().shuffle:  # type: ignore[union-attr]
        raise Refused(f"{key}: a sweep's jobs are not shuffled.")
    if override.value_type and override.value_type.name == "GLOB_CHOICE_SWEEP":
        return len(folders.choices(key))
    values = list(islice(override.sweep_string_iterator(), most))
    for value in values if key in GROUPS else ():
        _check_choice(key, value, folders)
    return len(values)


def as_typed(line: str) -> str:
    """One of Hydra's overrides in the shortest form that `parse` reads as the same."""
    key, equals, value = line.partition("=")
    key = key.lstrip("+")
    if key in PATH_KEYS + TEXT_KEYS and value[:1] == "'" and not {*value[1:-1]} & {*"'\"\\,"}:
        value = value[1:-1] if value[1:-1].strip() == value[1:-1] not in ("", "null") else value
    return f"{key}{equals}{value}"


@cache
def _known_keys() -> list[str]:
    return [*checking.known_keys(schema.Config), *checking.known_keys(sweeps.SweepSettings), "experiment"]


def _respelled(value: str, choices: list[str]) -> str:
    """Spells each name in a group's value as its file is named. A name before a bracket is Hydra's own."""
    return re.sub(r"[\w./-]++(?!\()", lambda name: spelling.as_listed(name[0], choices), value)


def _quoted(key: str, value: str, multirun: bool) -> str:
    if key.startswith(ARGUMENT_KEYS):
        return literals.in_hydras_grammar(value)
    if key in ("env.pip", "env.apt") and not {*value} & {*"'\"$"} and not value.startswith("choice("):
        return _package_lists(value)
    if key == "launcher.options" and not {*value} & {*"'\""}:
        words = re.split(
            r",\s*(?=-)", value.removeprefix("[").removesuffix("]") if value[:1] == "[" else value
        )
        return (
            f"[{','.join(QuotedString(word.strip(), Quote.single).with_quotes() for word in words if word)}]"
        )
    is_grammar = value.startswith(("'", '"')) or (key == "search.space" and value.startswith("{"))
    if key == "agent.args" and not value.startswith(("[", "choice(")) and not is_grammar:
        return QuotedString(value, Quote.single).with_quotes()
    is_text = key in TEXT_KEYS or key.startswith("env.variables.")
    if not (is_text or key in PATH_KEYS):
        return literals.with_lists_for_tuples(value)
    if is_grammar or (multirun and value.startswith("choice(")):
        return value
    pieces = [piece.strip() for piece in value.split(",")] if multirun and is_text else [value]
    return ",".join(
        piece if piece in ("", "null") else QuotedString(piece, Quote.single).with_quotes()
        for piece in pieces
    )


def _package_lists(value: str) -> str:
    """Quotes each package, which may have extras in brackets, or a comma between two bounds."""
    lists = re.split(r"(?<=\])\s*,\s*(?=\[)", value) if value.startswith("[") else [f"[{value}]"]
    if not all(each.endswith("]") for each in lists):
        return value
    packages = [re.split(r",(?![^\[\]]*\]|\s*[<>=!~][=\s\d])", each[1:-1]) for each in lists]
    quoted = (
        ",".join(QuotedString(name.strip(), Quote.single).with_quotes() for name in names if name.strip())
        for names in packages
    )
    return ",".join(f"[{each}]" if value.startswith("[") else each for each in quoted)


def _check_choice(group: str, name: str, folders: Folders) -> None:
    if name not in (choices := folders.choices(group)):
        own = f" Your own go in {folders.users or './conf'}/{group}/, as NAME.yaml."
        if group == "env" and re.search(r"[-_]v\d+$|:", name):
            own = f" For an env's id, write env=gym env.id={name}."
        raise Refused(f"There is no {group}={name}. Choose from: {', '.join(choices)}.{own}")


def _bracket_depth(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth = max(0, depth + (character in "[{(") - (character in "]})"))
        deepest = max(deepest, depth)
    return deepest
