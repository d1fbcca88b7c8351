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
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from harness.config import (
    checking,
    definitions,
    effects,
    files,
    frozen,
    literals,
    model_keys,
    overrides,
    path_keys,
    schema,
    scripts,
    secret_settings,
    shadows,
    source,
)
from harness.config.folders import GROUPS, Folders
from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.errors import Refused
from harness.util import assets, paths

SWEEP_SECTIONS = ("sweep", "search")


@dataclass(frozen=True)
class Sources:
    folders: Folders = field(default_factory=Folders)
    file: Path | None = None  # a whole config, in place of the defaults
    now: datetime | None = None  # for `${now:...}`, where several configs must agree on it

    @property
    def hydra_overrides(self) -> list[str]:
        return [source.search_path(self.folders.users)] if self.folders.users else []


OURS_ALONE = Sources()


def compose(typed: Sequence[str], sources: Sources = OURS_ALONE) -> Config:
    for line in typed:
        if line.lstrip("+~ ").startswith(tuple(f"{section}." for section in SWEEP_SECTIONS)):
            raise Refused(f"{line} is a setting of a sweep. Add -m, or use `python -m harness search`.")
    return compose_for_sweep(typed, sources)[0]


def compose_for_sweep(typed: Sequence[str], sources: Sources = OURS_ALONE) -> tuple[Config, SweepSettings]:
    with plain_errors():
        parsed = [overrides.parse(line, sources.folders) for line in typed]
        if sources.file:
            defaults = _compose([], sources, groups=())
            base = {section: defaults[section] for section in SWEEP_SECTIONS} | _whole_config(sources.file)
            values = _apply(base, parsed, sources)
        else:
            values = _compose(parsed, sources)
        settings = {section: values.pop(section, None) for section in SWEEP_SECTIONS}
        return scripts.with_code(checked(schema.validate(values))), checking.validate_as(
            SweepSettings, settings
        )


def checked(config: Config) -> Config:
    """For a new run. These checks are not in the schema, which stored runs must pass too."""
    path_keys.refuse_urls(config)
    config = definitions.embed(config)
    secret_settings.refuse(config.plain())
    model_keys.check(config.agent)
    effects.check(config.agent, config)
    if not config.track.kinds and config.track != schema.TrackConfig():
        raise Refused("track.project would do nothing. Add track.mlflow=URL or track.wandb=online.")
    return config


def amend(config: Config, typed: Sequence[str]) -> Config:
    """Applies overrides to a run's config, and refuses any that would change its result."""
    frozen.require_same_result(config, amended := changed(config, typed), "The command")
    return amended


def changed(config: Config, typed: Sequence[str]) -> Config:
    with plain_errors():
        sources = Sources(Folders.find())
        parsed = [overrides.parse(line, sources.folders) for line in typed]
        amended = schema.validate(_apply(config.plain(), parsed, sources))
    path_keys.refuse_urls(amended)
    secret_settings.refuse(amended.plain(), stored=config.plain())
    if amended.env.requirements is None:  # `auto` stands for what the plan found then.
        amended = amended.but(env={"requirements": config.env.requirements})
    return amended


def without_code(typed: Sequence[str]) -> tuple[list[str], str | None]:
    """The other overrides, and the folder that `env.code` is set to."""
    with plain_errors():
        parsed = [overrides.parse(line, Folders.find()) for line in typed]
    others, folder = [], None
    for line, override in zip(typed, parsed, strict=True):
        if override.key_or_group == "env.code" and not override.is_delete():
            folder = str(override.value() or "")
            paths.refuse_url(folder, "env.code")
        else:
            others.append(line)
    return others, folder


def amend_sweep(settings: SweepSettings, typed: Sequence[str]) -> SweepSettings:
    with plain_errors():
        parsed = [overrides.parse(line, Folders()) for line in typed]
        amended = checking.validate_as(
            SweepSettings, _apply(settings.model_dump(mode="json"), parsed, OURS_ALONE)
        )
    before, after = settings.search, amended.search
    allowed = {"trials": max(before.trials, after.trials), "episodes": min(before.episodes, after.episodes)}
    if after != before.model_copy(update=allowed):
        raise Refused("Of search.*, a resumed search may only raise search.trials, or lower search.episodes.")
    return amended


def _whole_config(path: Path) -> dict[str, Any]:
    text = files.read_text(path)
    keys = [key.split(".") for key in overrides.PATH_KEYS]
    values = files.with_numbers_as_typed(files.load(text.encode()), text, keys)
    needed = [name for name, section in Config.model_fields.items() if section.is_required()]
    if not isinstance(values, dict) or set(needed) - set(values):
        raise Refused(
            f"{path} is not a whole config, with {', '.join(needed)}. "
            "Put a part of one in conf/experiment/NAME.yaml, and choose it with +experiment=NAME."
        )
    return values


def _apply(values: dict[str, Any], parsed: list[Override], sources: Sources) -> dict[str, Any]:
    """Choosing from a group replaces that whole section."""
    changes = OmegaConf.create()
    for override in parsed:
        if override.is_delete() or override.key_or_group == "experiment":
            raise Refused(f"{override.input_line} cannot be applied to a config that is already whole.")
        if override.key_or_group not in GROUPS:
            OmegaConf.update(changes, override.key_or_group, override.value())
    if choices := [override for override in parsed if override.key_or_group in GROUPS]:
        groups = [override.key_or_group for override in choices]
        chosen = _compose(choices, sources, groups=groups)
        values = values | {group: chosen[group] for group in groups}
    return _merge(values, _resolved(changes, sources, complete=False))


def _merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    if literals.is_one_value(changes):
        return changes
    return base | {key: _merge(base.get(key), value) for key, value in changes.items()}


def _compose(parsed: list[Override], sources: Sources, *, groups: Sequence[str] | None = None) -> Any:
    """Returns the plain values. A caller that takes only some `groups` may leave keys without a value."""
    lines = [*sources.hydra_overrides, *(str(override.input_line) for override in parsed)]
    with hydra.initialize_config_dir(str(assets.CONF_DIR), version_base="1.3"):
        shadows.refuse(sources.folders, lines, groups)
        composed = hydra.compose("config", lines)
    return _resolved(composed, sources, complete=groups is None)


def _resolved(config: Any, sources: Sources, *, complete: bool) -> Any:
    """Returns a config's plain values, with one time for every `${now:...}` in it."""
    now = sources.now or datetime.now()
    OmegaConf.register_new_resolver("now", lambda pattern: now.strftime(pattern), replace=True)
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=complete)
    finally:
        setup_globals()  # The caller's own configs get Hydra's clock back.


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        raise Refused(f"{error.full_key} needs a value: add {error.full_key}=... to the command.") from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        problem = " ".join(str(error).split())
        raise Refused(f"A config file in {assets.CONF_DIR} is not valid UTF-8 YAML: {problem}") from error
    except (HydraException, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise refusal_for(error) from error


def refusal_for(error: Exception) -> Refused:
    problem = str(error).strip() or str(error.__cause__).strip()
    return Refused(f"The config cannot be put together: {problem.splitlines()[0]}")
