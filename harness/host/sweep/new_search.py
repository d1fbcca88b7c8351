"""Starts a search. Only two corners of its space are planned now, and each trial is when it begins."""

import shlex
from collections.abc import Callable

from harness.config import model_keys, requirements, scripts, secret_settings
from harness.config.agents import ScriptConfig
from harness.config.schema import Config
from harness.config.sweeps import Dimension, SearchConfig, SweepSettings
from harness.errors import Refused
from harness.host.plan.planner import Planned
from harness.host.plan.server_room import NO_EVALUATION
from harness.host.sweep import running, search_space, starting, trial_scores
from harness.host.sweep.closing import SweepResult
from harness.host.sweep.planning import SweepJob
from harness.host.sweep.starting import Request, Site
from harness.storage import inputs

Say = Callable[[str], None]


def resolved(settings: SweepSettings, base: Config, space: dict[str, Dimension], say: Say) -> SweepSettings:
    """Returns a search's settings with its space written out, and no `auto` left."""
    search = settings.search
    metric = trial_scores.metric_for(search.metric, base)
    if base.train.offline and metric == trial_scores.RETURN:
        raise Refused(
            "train.offline=true plays no training episode, so no trial would have a return. Set "
            f"search.metric={trial_scores.EVALUATED}."
        )
    grace_steps = search.grace_steps or max(1, base.train.steps // 4)
    values = {
        "grace_steps": min(grace_steps, base.train.steps),
        "space": {key: dimension.model_dump(exclude_defaults=True) for key, dimension in space.items()},
        "metric": metric,
        "trials": search_space.distinct_trials(search.trials, space, say),
    }
    return settings.model_copy(update={"search": search.model_copy(update=values)})


def corners(base: Config, space: dict[str, Dimension]) -> list[SweepJob]:
    """Checks every extreme of the space. Returns the trials with all of the first and all of the last."""
    for key, dimension in space.items():
        for value in dimension.extremes:
            _check_values(base, {key: value})
    jobs = []
    for end in (0, -1):
        values = {key: dimension.extremes[end] for key, dimension in space.items()}
        jobs.append(SweepJob(search_space.as_overrides(values), search_space.config_with(base, values)))
    return jobs


def start(
    base: Config, space: dict[str, Dimension], corner_jobs: list[SweepJob], site: Site, request: Request
) -> SweepResult:
    search = site.record.checked_settings.search
    plans = [planned for planned in site.plan_all(corner_jobs) if isinstance(planned, Planned)]
    _check_metric(search, plans[0], site.launcher.say_once)
    starting.require_effect(plans)
    site.warn(plans)
    trial_disk_bytes = max(planned.plan.disk_bytes for planned in plans)
    site.planner.check_disk(trial_disk_bytes * search.trials, search.trials)

    shared = _shared_config(base, plans, space)
    site.record.base_config = shared.plain()
    site.record.inputs_sha256 = inputs.checksums(plans[0].inputs)
    arrays = running.for_slurm(site.folder, site.record, dict.fromkeys(range(search.trials), shared))
    with site.new_folder():
        inputs.write(site.folder, plans[0].inputs)
        site.record.write(site.folder)
        if not (request.detach or arrays):
            return running.run_here(site.folder, site.record, site.launcher, is_repeatable=site.is_repeatable)
    return running.hand_over(site.folder, site.record, arrays)


def _check_values(base: Config, values: search_space.Values) -> None:
    secret_settings.refuse(search_space.plain_with(base, values))
    try:
        model_keys.check(search_space.config_with(base, values).agent)
    except Refused as refusal:
        overrides = shlex.join(search_space.as_overrides(values))
        raise Refused(f"search.space reaches {overrides}: {refusal}") from refusal


def _shared_config(base: Config, plans: list[Planned], space: dict[str, Dimension]) -> Config:
    """Returns the base with what planning has settled for all trials."""
    base = starting.with_memory(base, max(planned.plan.memory_bytes for planned in plans))
    capacity = None
    if not plans[0].plan.footprint.fixed_capacity and "replay.capacity" not in space:
        capacity = min(planned.config.capacity for planned in plans)
    first = plans[0].config
    base = base.but(
        env={"server": min(plans, key=lambda planned: planned.config.eval_every_steps).config.env.server}
    )
    kwargs = dict(base.env.kwargs)
    for name in kwargs.keys() & first.env.files:
        if f"env.kwargs.{name}" in space:
            raise Refused(
                f"A search's trials share their files, so it cannot vary env.kwargs.{name}. Use -m."
            )
        kwargs[name] = first.env.kwargs[name]
    packages = requirements.settled(first)
    if any(requirements.settled(planned.config) != packages for planned in plans):
        raise Refused("A search's trials share their packages, and its space would give them others. Use -m.")
    return base.but(**packages).but(
        env={"code": first.env.code, "data": first.env.data, "kwargs": kwargs},
        train={"init_from": first.train.init_from},
        runtime={"kind": first.runtime.kind, "image": first.runtime.image},
        replay={
            "capacity": capacity,
            "start_from": first.replay.start_from,
            "checksum": first.replay.checksum,
        },
    )


def _check_metric(search: SearchConfig, planned: Planned, say: Say) -> None:
    footprint = planned.plan.footprint
    if scripts.is_plain(planned.config):
        _describe_scalars(search, planned.config, say)
        return
    if trial_scores.is_evaluated(search.metric, planned.config) and not planned.config.eval_every_steps:
        why = [text for text in planned.warnings if text.startswith(NO_EVALUATION)]
        problem = why[0] if why else "This env allows no evaluation during training."
        raise Refused(f"{problem} To search without it, set search.metric=return.")
    if search.metric in footprint.metrics:
        return
    problem = f"search.metric={search.metric} is no column of metrics.csv"
    known = ", ".join(footprint.metrics)
    if not planned.config.logs_own_names:
        raise Refused(f"{problem}. Choose from: {known}.")
    say(f"Warning: {problem} in the probe, which had {known}. A trial that never logs it fails.")


def _describe_scalars(search: SearchConfig, config: Config, say: Say) -> None:
    """Says how a search goes for a script without harness.job, of which no probe has told anything."""
    assert isinstance(config.agent, ScriptConfig)
    say(f"Trials are compared by {search.metric}, from the script's TensorBoard scalars.")
    if "steps" not in scripts.placeholders(config.agent):
        say(
            f"Trials can be pruned from the script's step {search.grace_steps:,} up to train.steps, which is "
            f"{config.train.steps:,}. If the script has another length, set train.steps to that."
        )
