"""A sweep's name, and the checksum of its command, by which run.if_exists=resume knows it again."""

from collections.abc import Sequence
from typing import Any

from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.host.plan import location, names
from harness.host.runs import rerunning
from harness.storage import format2


def name(kind: str, config: Config, digest: str, former_digest: str) -> str:
    """Returns run.name, or else a name for the sweep, which a repeatable command gets again each time."""
    if config.run.name:
        return config.run.name
    stem = "sweep" if kind == "multirun" else kind
    if config.run.if_exists != "resume":
        return names.invent_for(stem)
    former_name = f"{stem}-{former_digest[:8]}"
    if former_digest and location.earlier(config.but(run={"name": former_name})):
        return former_name
    return f"{stem}-{digest[:8]}"


def digest(settings: SweepSettings, configs: Sequence[Config]) -> str:
    return _digest(settings.model_dump(mode="json"), configs)


def former_digest(settings: SweepSettings, configs: Sequence[Config]) -> str:
    """Returns what the same command gave in the release that first wrote format 2."""
    values = settings.model_dump(mode="json")
    if values["search"].pop("episodes") != format2.FORMER_SEARCH_EPISODES:
        return ""
    if values["search"]["metric"] == "auto":
        values["search"]["metric"] = "return"
    former = [
        format2.with_former_defaults(config).but(
            eval={"max_steps": config.eval.max_steps or format2.FORMER_EVAL_MAX_STEPS}
        )
        for config in configs
    ]
    return _digest(values, former)


def former_search_digest(typed: SweepSettings, resolved: SweepSettings, base: Config) -> str:
    """Returns the former digest of a search. `typed` and `base` are as the command gave them."""
    search = resolved.search.model_copy(update={"metric": typed.search.metric, "trials": typed.search.trials})
    grace_steps = search.grace_steps
    assert grace_steps
    base = base.but(train={"log_every_steps": min(base.train.log_every_steps, grace_steps)})
    if search.metric == "eval_return":
        base = base.but(eval={"every_steps": min(base.eval.every_steps or grace_steps, grace_steps)})
    return former_digest(resolved.model_copy(update={"search": search}), [base] * search.trials)


def _digest(settings: dict[str, Any], configs: Sequence[Config]) -> str:
    asked = [format2.values_for_sweep_name(config) for config in configs]
    return rerunning.digest([settings, *asked])
