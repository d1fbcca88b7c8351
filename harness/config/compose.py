"""From Hydra overrides to a checked config, for a new run or for one that is resumed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from harness.assets import CONF_DIR
from harness.config import frozen, schema
from harness.config.schema import Config
from harness.errors import Refused

MAX_OVERRIDE_CHARACTERS = 8192
MAX_BRACKETS = 16
GROUPS = ("agent", "env", "budget", "runtime")
# Taken as typed, so that `run.name=007` and a path with brackets or accents need no quotes.
TEXT_KEYS = ["run.root", "run.name", "env.id", "env.code", "env.server.address", "env.server.image"]
TEXT_KEYS += ["train.init_from", "runtime.base_image", "agent.module", "agent.learner", "agent.algorithm"]
SIZE_KEYS = ["budget.memory", "budget.sim_memory", "budget.disk", "env.server.memory"]
# These take any key below them, with no `+`.
OPEN_KEYS = ("env.kwargs", "agent.model", "agent.config")


def compose(overrides: Sequence[str]) -> Config:
    with _plain_errors():
        return schema.validate(_compose([_parse(override) for override in overrides]))


def amend(config: Config, overrides: Sequence[str]) -> Config:
    """Applies overrides to a run's config, and refuses any that would change its result.

    Choosing from a group replaces that whole section.
    """
    with _plain_errors():
        parsed = [_parse(override) for override in overrides]
        values = OmegaConf.create()
        for override in parsed:
            if override.is_delete():
                raise Refused(f"{override.input_line}: a run's settings cannot be deleted.")
            if override.key_or_group not in GROUPS:
                OmegaConf.update(values, override.key_or_group, override.value())
        merged = config.plain()
        if choices := [override for override in parsed if override.key_or_group in GROUPS]:
            chosen = _compose(choices, complete=False)
            merged |= {override.key_or_group: chosen[override.key_or_group] for override in choices}
        amended = schema.validate(_merge(merged, OmegaConf.to_container(values, resolve=True)))
    frozen.require_same_result(config, amended, "The command")
    return amended


def _compose(overrides: list[Override], *, complete: bool = True) -> Any:
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        composed = hydra.compose("config", [str(override.input_line) for override in overrides])
    return OmegaConf.to_container(composed, resolve=True, throw_on_missing=complete)


def _merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge(base.get(key), value) for key, value in changes.items()}


def _parse(typed: str) -> Override:
    if len(typed) > MAX_OVERRIDE_CHARACTERS or _bracket_depth(typed) > MAX_BRACKETS:
        raise Refused(
            f"{typed[:40]}...: an override may have {MAX_OVERRIDE_CHARACTERS} characters "
            f"and {MAX_BRACKETS} levels of brackets."
        )
    prefixed, equals, value = (part.strip() for part in typed.partition("="))
    key = prefixed.lstrip("+~")
    if not (equals or prefixed.startswith("~")):
        raise Refused(f"{typed!r} is not of the form key=value. Put quotes round a value that has a space.")
    is_free = ".".join(key.split(".")[:2]) in OPEN_KEYS
    if key not in schema.known_keys() and not is_free:
        raise Refused(schema.unknown_key(key))
    if key in TEXT_KEYS + SIZE_KEYS and value not in ("", "null") and not value.startswith(("'", '"')):
        value = QuotedString(value, Quote.single).with_quotes()
    if not prefixed.startswith("~") and key not in GROUPS:
        prefixed = f"++{key}"  # The schema, not Hydra, says whether this agent has that setting.
    try:
        (override,) = OverridesParser.create().parse_overrides([f"{prefixed}{equals}{value}"])
    except HydraException as error:
        raise Refused(f"Cannot read {typed}. For text, write \"{key}='...'\".") from error
    if override.is_sweep_override():
        raise Refused(f"{typed} names several values, and a run takes one. Write numbers without commas.")
    if key in GROUPS and not override.is_delete():
        options = sorted(path.stem for path in (CONF_DIR / key).glob("*.yaml"))
        if override.value() not in options:
            raise Refused(f"There is no {key}={value}. Choose from: {', '.join(options)}.")
    return override


def _bracket_depth(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth = max(0, depth + (character in "[{(") - (character in "]})"))
        deepest = max(deepest, depth)
    return deepest


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        raise Refused(f"{error.full_key} needs a value: add {error.full_key}=... to the command.") from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        problem = " ".join(str(error).split())
        raise Refused(f"A config file in {CONF_DIR} is not valid UTF-8 YAML: {problem}") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        problem = str(error).strip() or str(error.__cause__).strip()
        raise Refused(f"The config cannot be put together: {problem.splitlines()[0]}") from error
