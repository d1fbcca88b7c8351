"""From each job's overrides to the jobs of a sweep: checked, each once, and alike in what they must share."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from harness.config import compose, frozen
from harness.config.compose import Sources
from harness.config.problems import NotThisAgents, Problems, parts_of
from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.errors import Refused
from harness.host.sweep.planning import SweepJob, refusal_of

MOST_JOBS_CHECKED = 50  # of a sweep that is refused anyway
WHOLE_SWEEPS = ("run.", "sweep.", "search.", "launcher")
# These say what a custom, RLlib or script agent is. In a sweep over agents, the others go without them.
DEFINING = ("agent.target", "agent.settings", "agent.algorithm", "agent.config", "agent.path", "agent.args")
OWN_FILE = (
    "To set it for one agent alone, put it in conf/agent/NAME.yaml under `defaults: [THAT_AGENT, _self_]`, "
    "and sweep over agent=NAME in that one's place."
)


def compose_all(
    each_jobs_overrides: Sequence[list[str]], sources: Sources, say: Callable[[str], None]
) -> tuple[list[SweepJob], SweepSettings]:
    """Returns the jobs and the sweep's own settings. A problem with any job refuses them all."""
    sources = replace(sources, now=datetime.now())
    varies_agent = _varies_agent(each_jobs_overrides)
    jobs = []
    each_jobs_settings = []
    problems = defaultdict(list)
    taken: set[str] = set()
    left_out: dict[str, str] = {}  # overrides that some agent does not take, each with the reason
    for number, typed in enumerate(each_jobs_overrides):
        try:
            kept, config, settings = _compose(typed, sources, left_out if varies_agent else None)
        except Refused as refusal:
            problems[str(refusal)].append(number)
            continue
        taken.update(kept)
        own = [line for line in kept if not line.startswith(WHOLE_SWEEPS)]
        jobs.append(SweepJob(own, config))
        each_jobs_settings.append(settings)
    if problems:
        raise refusal_of(problems, each_jobs_overrides)
    for line, problem in left_out.items():
        if line not in taken:
            raise Refused(f"No agent of this sweep takes {line}: {problem}")
    _require_same_sweep(jobs, each_jobs_settings)
    _require_own_labels([job.config for job in jobs])
    return _each_once(jobs, say), each_jobs_settings[-1]


def note_problems(each_jobs_overrides: Sequence[list[str]], sources: Sources, found: Problems) -> None:
    """Adds the problems of each job to those for which the sweep is refused already."""
    varies_agent = _varies_agent(each_jobs_overrides)
    for typed in _with_each_override(each_jobs_overrides):
        with found.noted():
            _compose(typed, sources, {} if varies_agent else None)


def _with_each_override(each_jobs_overrides: Sequence[list[str]]) -> list[list[str]]:
    """Returns the first few jobs that between them try each override, since a refusal should be quick."""
    tried: set[str] = set()
    jobs: list[list[str]] = []
    for typed in each_jobs_overrides:
        if not jobs or not tried.issuperset(typed):
            tried.update(typed)
            jobs.append(typed)
    return jobs[:MOST_JOBS_CHECKED]


def _varies_agent(each_jobs_overrides: Sequence[list[str]]) -> bool:
    return len({line for typed in each_jobs_overrides for line in typed if line.startswith("agent=")}) > 1


def _compose(
    typed: list[str], sources: Sources, left_out: dict[str, str] | None
) -> tuple[list[str], Config, SweepSettings]:
    """Returns the overrides that a job takes, its config and the sweep's settings.

    In a sweep over agents, the overrides that only define another agent are added to `left_out`.
    """
    try:
        config, settings = compose.compose_for_sweep(typed, sources)
    except Refused as refusal:
        if left_out is None:
            raise
        found = Problems()
        others: dict[str, str] = {}
        for part in parts_of(refusal):
            if not isinstance(part, NotThisAgents):
                found.add([part])
                continue
            found.add([f"{part} {OWN_FILE}"])
            if part.key in DEFINING:
                others |= {
                    line: str(part) for line in typed if line.startswith((f"{part.key}=", f"{part.key}."))
                }
        if not others:
            raise found.refusal() from refusal
        left_out |= others
        return _compose([line for line in typed if line not in others], sources, left_out)
    return typed, config, settings


def _require_same_sweep(jobs: list[SweepJob], each_jobs_settings: list[SweepSettings]) -> None:
    first = _of_the_sweep(jobs[0], each_jobs_settings[0])
    for job, settings in zip(jobs[1:], each_jobs_settings[1:], strict=True):
        for key, value in _of_the_sweep(job, settings).items():
            if value != first[key]:
                raise Refused(
                    f"{key} belongs to the whole sweep, and is {first[key]} for one job and {value} for "
                    "another. Give it one value, which does not refer to a swept key."
                )


def _of_the_sweep(job: SweepJob, settings: SweepSettings) -> dict[str, object]:
    """Returns this job's value of each key that belongs to the whole sweep."""
    values = job.config.model_dump(
        mode="json", include={"run": True, "launcher": True, "train": {"time_limit"}}
    )
    return frozen.flatten(values | {"sweep": settings.sweep.model_dump(mode="json")})


def _require_own_labels(configs: list[Config]) -> None:
    kinds = defaultdict(set)
    for config in configs:
        kinds[config.agent.label].add(getattr(config.agent, "target", config.agent.name))
    for label, labelled in kinds.items():
        if label and len(labelled) > 1:
            raise Refused(f"agent.label={label} would name different agents alike. {OWN_FILE}")


def _each_once(jobs: list[SweepJob], say: Callable[[str], None]) -> list[SweepJob]:
    """Keeps the first of the jobs that have the same config, since they would train the same weights."""
    distinct: dict[str, SweepJob] = {}
    for job in jobs:
        distinct.setdefault(json.dumps(job.config.plain(), sort_keys=True), job)
    if len(distinct) < len(jobs):
        say(
            f"The {len(jobs):,} combinations give {len(distinct):,} different jobs, and each is trained once."
        )
    return list(distinct.values())
