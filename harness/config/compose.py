"""From config files and overrides to a checked config, for a new run or for one that is resumed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config import (
    checking,
    defaults,
    definitions,
    effects,
    frozen,
    keys,
    literals,
    model_keys,
    overrides,
    schema,
    scripts,
    secret_settings,
    servers,
    shadows,
    source,
)
from harness.config.files import WholeConfig
from harness.config.folders import GROUPS, Folders
from harness.config.problems import Problems
from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.errors import Refused
from harness.util import assets, paths

SWEEP_SECTIONS = ("sweep", "search")


@dataclass(frozen=True)
class Sources:
    """Where a config's values come from, beside its overrides."""

    folders: Folders = field(default_factory=Folders)
    whole: WholeConfig | None = None
    now: datetime | None = None  # for `${now:...}`, where several configs must agree on it

    @property
    def file(self) -> Path | None:
        return self.whole.path if self.whole else None

    @property
    def hydra_overrides(self) -> list[str]:
        return [source.search_path(self.folders.users)] if self.folders.users else []


OURS_ALONE = Sources()


def compose(typed: Sequence[str], sources: Sources = OURS_ALONE) -> Config:
    """Returns the checked config of a new run."""
    starts = tuple(f"{section}." for section in SWEEP_SECTIONS)
    of_a_sweep = [line for line in typed if line.lstrip("+~ ").startswith(starts)]
    found = Problems()
    found.add(
        f"{line} is a setting of a sweep. Add -m, or use `python -m harness search`." for line in of_a_sweep
    )
    with found.noted():
        config, _ = compose_for_sweep([line for line in typed if line not in of_a_sweep], sources)
    found.refuse()
    return config


def compose_for_sweep(typed: Sequence[str], sources: Sources = OURS_ALONE) -> tuple[Config, SweepSettings]:
    """Returns the checked config of a new run, and the settings of the sweep that it is part of."""
    found = Problems()
    with found.noted(), plain_errors():
        parsed = overrides.parse_all(typed, sources.folders, found)
        if sources.whole:
            usual = _compose([], sources, groups=())
            base = {section: usual[section] for section in SWEEP_SECTIONS} | sources.whole.values
            values = _apply(base, parsed, sources)
        else:
            values = _compose(parsed, sources)
            _note_missing(values, found)
        of_the_sweep = {section: values.pop(section, None) for section in SWEEP_SECTIONS}
        with found.noted():
            settings = checking.validate_as(SweepSettings, of_the_sweep)
        config = checked(schema.validate_the_rest(values, found))
    found.refuse()
    return scripts.with_code(config), settings


def checked(config: Config) -> Config:
    """Makes the checks that only a new run must pass, and embeds the classes that it names from Python."""
    found = Problems()
    with found.noted():
        keys.refuse_urls(config)
    with found.noted():
        config = definitions.embed(config)
    with found.noted():
        secret_settings.refuse(config.plain())
    with found.noted():
        model_keys.check(config.agent)
    with found.noted():
        effects.check(config.agent, config)
    with found.noted():
        effects.check_priorities(config.agent)
    with found.noted():
        effects.check_given_steps(config)
    if not config.track.kinds and config.track != config.default_section("track"):
        found.add(["track.project would do nothing. Add track.mlflow=URL or track.wandb=online."])
    found.refuse()
    return config


def amend(config: Config, typed: Sequence[str]) -> Config:
    """Applies overrides to a run's config, and refuses any that would change its result."""
    amended = changed(config, typed)
    frozen.require_same_result(config, amended, "The command")
    return amended


def changed(config: Config, typed: Sequence[str]) -> Config:
    """Applies any overrides to a run's config."""
    found = Problems()
    with found.noted(), plain_errors():
        sources = Sources(Folders.find())
        parsed = overrides.parse_all(typed, sources.folders, found)
        amended = schema.validate_the_rest(_apply(config.plain(), parsed, sources), found)
        with found.noted():
            keys.refuse_urls(amended)
        secret_settings.refuse(amended.plain(), stored=config.plain())
    found.refuse()
    if amended.env.requirements is None:  # `auto` stands for what the plan found then.
        amended = amended.but(env={"requirements": config.env.requirements})
    return amended


def without_code(typed: Sequence[str]) -> tuple[list[str], str | None]:
    """Returns the other overrides, and the folder that `env.code` is set to."""
    found = Problems()
    with plain_errors():
        parsed = overrides.parse_all(typed, Folders.find(), found)
    found.refuse()
    others = []
    folder = None
    for line, override in zip(typed, parsed, strict=True):
        if override.key_or_group == "env.code" and not override.is_delete():
            folder = str(override.value() or "")
            paths.refuse_url(folder, "env.code")
        else:
            others.append(line)
    return others, folder


def amend_sweep(settings: SweepSettings, typed: Sequence[str]) -> SweepSettings:
    """Applies overrides to a sweep's settings, and refuses any that would make it another search."""
    with plain_errors():
        parsed = [overrides.parse(line, Folders()) for line in typed]
        amended = checking.validate_as(
            SweepSettings, _apply(settings.model_dump(mode="json"), parsed, OURS_ALONE)
        )
    before = settings.search
    after = amended.search
    allowed = {"trials": max(before.trials, after.trials), "episodes": min(before.episodes, after.episodes)}
    if after != before.model_copy(update=allowed):
        raise Refused("Of search.*, a resumed search may only raise search.trials, or lower search.episodes.")
    return amended


def _apply(values: dict[str, Any], parsed: list[Override], sources: Sources) -> dict[str, Any]:
    """Returns a whole config's values with the overrides. A choice from a group replaces its section."""
    changes = OmegaConf.create()
    for override in parsed:
        if override.is_delete() or override.key_or_group == "experiment":
            raise Refused(f"{override.input_line} cannot be applied to a config that is already whole.")
        if override.key_or_group not in GROUPS:
            OmegaConf.update(changes, override.key_or_group, override.value())
    choices = [override for override in parsed if override.key_or_group in GROUPS]
    if choices:
        groups = [override.key_or_group for override in choices]
        chosen = _compose(choices, sources, groups=groups)
        values = values | {group: chosen[group] for group in groups}
    merged = _merge(values, _resolved(changes, sources))
    return servers.completed(merged, [override.key_or_group for override in parsed])


def _merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    if literals.is_one_value(changes):
        return changes
    return base | {key: _merge(base.get(key), value) for key, value in changes.items()}


def _compose(parsed: list[Override], sources: Sources, *, groups: Sequence[str] | None = None) -> Any:
    """Returns the plain values, with `???` for any that is missing. A caller may take only some `groups`."""
    lines = [*sources.hydra_overrides, *(str(override.input_line) for override in parsed)]
    with hydra.initialize_config_dir(str(assets.CONF_DIR), version_base="1.3"):
        shadows.refuse(sources.folders, lines, groups)
        composed = hydra.compose("config", lines)
    deleted = [override.key_or_group for override in parsed if override.is_delete()]
    values = defaults.filled(_resolved(composed, sources), deleted)
    return servers.completed(values, [override.key_or_group for override in parsed])


def _note_missing(values: dict[str, Any], found: Problems) -> None:
    missing = list(_missing_keys(values, ""))
    found.add(f"{key} needs a value: add {key}=... to the command." for key in missing)
    found.doubt(missing)


def _missing_keys(value: Any, key: str) -> Iterator[str]:
    if value == defaults.NO_DEFAULT:
        yield key
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _missing_keys(each, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for place, each in enumerate(value):
            yield from _missing_keys(each, f"{key}.{place}")


def _resolved(config: Any, sources: Sources) -> Any:
    """Returns a config's plain values, with one time for every `${now:...}` in it."""
    now = sources.now or datetime.now()
    OmegaConf.register_new_resolver("now", lambda pattern: now.strftime(pattern), replace=True)
    OmegaConf.register_new_resolver("if_set", _if_set, replace=True)
    try:
        return OmegaConf.to_container(config, resolve=True)
    finally:
        setup_globals()  # The caller's own configs get Hydra's clock back.


def _if_set(key: str, then: object, otherwise: object, *, _parent_: Any) -> object:
    """Resolves `${if_set:KEY,THEN,OTHERWISE}`, by which a default follows another key of its section."""
    value = OmegaConf.select(_parent_, f".{key}", default=defaults.NO_DEFAULT)
    return otherwise if value is None else then


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns the errors of Hydra, OmegaConf and YAML into refusals of one line."""
    try:
        yield
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        problem = " ".join(str(error).split())
        raise Refused(f"A config file in {assets.CONF_DIR} is not valid UTF-8 YAML: {problem}") from error
    except (HydraException, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise refusal_for(error) from error


def refusal_for(error: Exception) -> Refused:
    problem = str(error).strip() or str(error.__cause__).strip()
    return Refused(f"The config cannot be put together: {problem.splitlines()[0]}")
