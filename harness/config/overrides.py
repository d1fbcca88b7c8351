"""From `key=value` as people type it to an override that Hydra reads the way that they meant."""

import re
from collections.abc import Sequence
from itertools import islice

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from harness.config import checking, keys, literals, server_overrides, spelling
from harness.config.facts import Fact
from harness.config.folders import GROUPS, Folders
from harness.config.problems import Problems
from harness.errors import Refused

MAX_CHARACTERS = 8192
MAX_BRACKETS = 16
# These only work with further settings, so a glob passes over them.
NOT_GLOBBED = {"agent": ["custom", "script"], "env": ["none"]}


def parse(typed: str, folders: Folders, *, multirun: bool = False) -> Override:
    """Returns one checked override. Only with `multirun` may it name several values."""
    if len(typed) > MAX_CHARACTERS or _bracket_depth(typed) > MAX_BRACKETS:
        raise Refused(
            f"{typed[:40]}...: an override may have {MAX_CHARACTERS} characters "
            f"and {MAX_BRACKETS} levels of brackets."
        )
    prefixed, equals, value = (part.strip() for part in typed.partition("="))
    key = prefixed.lstrip("+~")
    deletes = prefixed.startswith("~")
    if not (equals or deletes):
        raise Refused(f"{typed!r} is not of the form key=value. Put quotes round a value that has a space.")
    if not _is_left_to_the_agent(key):
        check_key(key)
    if not deletes:
        prefixed = _with_prefix(key)
    if key in GROUPS:
        value = _respelled(value, folders.choices(key))
    try:
        override = _parsed(f"{prefixed}{equals}{_in_hydras_grammar(key, value, multirun)}")
    except HydraException as error:
        raise Refused(f"Cannot read {typed}. For text, write \"{key}='...'\".") from error
    if override.is_sweep_override() and not multirun:
        raise Refused(
            f"{typed} names several values, and a run takes one. Add -m to sweep over them. "
            "Write numbers without commas."
        )
    if key in NOT_GLOBBED:
        override = _with_narrower_glob(key, override)
    if key in GROUPS and not deletes and not override.is_sweep_override():
        _check_choice(key, str(override.value()), folders)
    return override


def parse_all(
    typed: Sequence[str], folders: Folders, found: Problems, *, multirun: bool = False
) -> list[Override]:
    """Returns the overrides that can be read, and notes the problem of each other one."""
    parsed = []
    refused_keys = set()
    for line in typed:
        try:
            parsed.append(parse(line, folders, multirun=multirun))
        except Refused as refusal:
            found.add([refusal])
            refused_keys.add(line.partition("=")[0].strip("+~ "))
    go_on_without(refused_keys, found)
    return parsed


def go_on_without(refused_keys: set[str], found: Problems) -> None:
    """Lets the other checks go on. With a bad choice from a group they cannot, so that raises Refused."""
    if refused_keys.intersection(GROUPS):
        raise found.refusal()
    found.doubt(refused_keys)


def check_key(key: str) -> None:
    """Raises Refused unless some config has this key."""
    if key not in _known_keys() and not keys.has(key, Fact.OPEN):
        raise Refused(checking.unknown_key(key, _known_keys()))


def is_setting(word: str) -> bool:
    """Says whether a script's argument is meant for us: key=value, with a key that begins as ours do."""
    key, equals, _ = word.lstrip("+").partition("=")
    return bool(equals) and key.partition(".")[0] in _known_keys()


def count_values(override: Override, folders: Folders, most: int) -> int:
    """Returns how many jobs an override asks for, counted no further than `most`."""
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
    if key in GROUPS:
        for value in values:
            _check_choice(key, value, folders)
    return len(values)


def as_typed(line: str) -> str:
    """Returns one of Hydra's overrides in the shortest form that `parse` reads as the same."""
    key, equals, value = line.partition("=")
    key = key.lstrip("+")
    is_text = key in keys.having(Fact.VERBATIM) or key in keys.having(Fact.TEXT)
    if is_text and value.startswith("'") and _needs_no_quotes(value[1:-1]):
        value = value[1:-1]
    return f"{key}{equals}{value}"


def quoted(text: str) -> str:
    """Returns a text in quotes, as Hydra's grammar has them."""
    return QuotedString(text, Quote.single).with_quotes()


def _needs_no_quotes(text: str) -> bool:
    return text == text.strip() and text not in ("", "null") and not _has_any(text, "'\"\\,")


def _has_any(text: str, characters: str) -> bool:
    return any(character in text for character in characters)


def _known_keys() -> list[str]:
    return [*keys.known(), "experiment"]


def _is_left_to_the_agent(key: str) -> bool:
    """Says whether the schema should refuse the key, since it knows which agent's settings to offer."""
    return key.startswith("agent.") and ".".join(key.split(".")[:2]) not in _known_keys()


def _with_prefix(key: str) -> str:
    if key == "experiment":
        return f"+{key}"
    if key in GROUPS:
        return key
    return f"++{key}"  # The schema, not Hydra, says whether this agent has that setting.


def _parsed(line: str) -> Override:
    (override,) = OverridesParser.create().parse_overrides([line])
    return override


def _with_narrower_glob(group: str, override: Override) -> Override:
    glob = override.value()
    if not isinstance(glob, Glob):
        return override
    include = ",".join(map(str, glob.include))
    exclude = ",".join(map(str, glob.exclude + NOT_GLOBBED[group]))
    return _parsed(f"{group}=glob([{include}],[{exclude}])")


def _respelled(value: str, choices: list[str]) -> str:
    """Spells each name in a group's value as its file is named. A name before a bracket is Hydra's own."""
    return re.sub(r"[\w./-]++(?!\()", lambda name: spelling.as_listed(name[0], choices), value)


def _in_hydras_grammar(key: str, value: str, multirun: bool) -> str:
    if keys.has(key, Fact.ARGUMENTS):
        return literals.in_hydras_grammar(server_overrides.with_quoted_placeholders(value))
    if server_overrides.is_for(key, value):
        return server_overrides.in_hydras_grammar(value)
    if key in ("env.pip", "env.apt") and not _has_any(value, "'\"$") and not value.startswith("choice("):
        return _package_lists(value)
    if key == "launcher.options" and not _has_any(value, "'\""):
        return _sbatch_options(value)
    is_grammar = value.startswith(("'", '"')) or (key == "search.space" and value.startswith("{"))
    if key == "agent.args" and not value.startswith(("[", "choice(")) and not is_grammar:
        return quoted(value)
    is_text = key in keys.having(Fact.TEXT) or key.startswith("env.variables.")
    if not (is_text or key in keys.having(Fact.VERBATIM)):
        return literals.with_lists_for_tuples(value)
    if is_grammar or (multirun and value.startswith("choice(")):
        return value
    pieces = [value]
    if multirun and is_text:
        pieces = [piece.strip() for piece in value.split(",")]
    return ",".join(piece if piece in ("", "null") else quoted(piece) for piece in pieces)


def _sbatch_options(value: str) -> str:
    """Quotes each option, whose own value may have commas and brackets."""
    if value.startswith("["):
        value = value.removeprefix("[").removesuffix("]")
    options = [quoted(word.strip()) for word in re.split(r",\s*(?=-)", value) if word]
    return f"[{','.join(options)}]"


def _package_lists(value: str) -> str:
    """Quotes each package of one list or several. Without brackets, a comma separates a sweep's values."""
    if not value.startswith("["):
        return _packages(value)
    lists = re.split(r"(?<=\])\s*,\s*(?=\[)", value)
    if not all(each.endswith("]") for each in lists):
        return value
    return ",".join(f"[{_packages(each[1:-1])}]" for each in lists)


def _packages(text: str) -> str:
    """Quotes each package, which may have extras in brackets, or a comma between two bounds."""
    names = re.split(r",(?![^\[\]]*\]|\s*[<>=!~][=\s\d])", text)
    return ",".join(quoted(name.strip()) for name in names if name.strip())


def _check_choice(group: str, name: str, folders: Folders) -> None:
    choices = folders.choices(group)
    if name in choices:
        return
    if group == "env" and re.search(r"[-_]v\d+$|:", name):
        advice = f"For an env's id, write env=gym env.id={name}."
    else:
        advice = f"Your own go in {folders.users or './conf'}/{group}/, as NAME.yaml."
    raise Refused(f"There is no {group}={name}. Choose from: {', '.join(choices)}. {advice}")


def _bracket_depth(text: str) -> int:
    depth = 0
    deepest = 0
    for character in text:
        if character in "[{(":
            depth += 1
            deepest = max(deepest, depth)
        elif character in "]})" and depth:
            depth -= 1
    return deepest
