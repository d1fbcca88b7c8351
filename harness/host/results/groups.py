"""Sorts runs into groups that differ only in their seed, and names each by what sets it apart."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from harness.config import frozen, keys, schema
from harness.host.results.run_summary import RunSummary
from harness.storage.folder import CODE

NEVER_A_DIFFERENCE = ("seed", "run.")
OF_THE_TASK = ("env.kwargs", "env.reset_options")  # They make another task of an env, and no other agent.

Settings = dict[str, Any]


@dataclass(frozen=True)
class Group:
    runs: list[RunSummary]  # one for each seed
    settings: Settings
    named: Settings  # those that set it apart in its env
    of_its_method: Settings  # those that set such agents apart in any task

    @property
    def size(self) -> int:
        """Returns how many seeds were asked for, with those whose jobs never became a run."""
        present = {str(run.record.config["seed"]) for run in self.runs}
        return len(present.union(*(run.absent_seeds for run in self.runs)))

    @property
    def env(self) -> str:
        return self.settings["env.id"].removeprefix("harness.envs.driving:")

    @property
    def kind(self) -> str:
        """Names its agent: by agent.label, or else by its kind, which for a user's own is its class."""
        return _kind(self.settings)

    @property
    def label(self) -> str:
        return _listed(f"{self.kind} on {self.env}", self.named)

    @property
    def method(self) -> str:
        """Returns the name that its agent has in every task."""
        return _listed(self.kind, self.of_its_method)

    @property
    def task(self) -> str:
        return _listed(self.env, _of_the_task(self.named))

    @property
    def agent(self) -> str:
        """Returns the label without its env."""
        return _listed(self.kind, self.named)


def groups(runs: list[RunSummary], also_by: Collection[str] = ()) -> list[Group]:
    """Sorts runs into groups. A seed counts once: with a run that is done, or else its longest."""
    found: dict[str, dict[int, RunSummary]] = defaultdict(dict)  # by its settings as JSON, and by seed
    counted = {*also_by, *(key for run in runs for key in run.swept)}
    for run in sorted(runs, key=lambda each: (each.record.steps, each.state == "done")):
        text = json.dumps(_settings(run, counted), sort_keys=True)
        found[text][run.record.config["seed"]] = run
    texts = sorted(found, key=lambda text: _place(json.loads(text)))
    everyones = [json.loads(text) for text in texts]
    each_groups_runs = [[run for _, run in sorted(found[text].items())] for text in texts]
    columns = zip(each_groups_runs, everyones, _named(everyones), _of_methods(everyones), strict=True)
    return [Group(own, settings, named, of_its_method) for own, settings, named, of_its_method in columns]


def _settings(run: RunSummary, counted: Collection[str]) -> Settings:
    """Returns all that makes a run one of its group: its settings, its data and where it was forked."""
    provenance = run.record.provenance
    own = _learned_under(run.record.config, provenance.inputs_sha256, counted)
    forks = []
    after = own
    for parent in reversed(provenance.parents):
        before = _learned_under(parent.config, parent.inputs_sha256, ())
        before["agent.label"] = after["agent.label"]
        changed = [f"{key}={value}" for key, value in before.items() if after.get(key) != value]
        words = f"at {parent.step}"
        if changed:
            words += f" from {' '.join(changed)}"
        forks.append(words)
        after = before
    if provenance.data:  # Seeds that trained on other data are another group.
        own["data"] = "+".join(f"{checksum.content:.8}" for checksum in provenance.data)
    if forks:
        own["forked"] = "; ".join(reversed(forks))
    return own


def _learned_under(values: Settings, inputs_sha256: dict[str, str], counted: Collection[str]) -> Settings:
    config = schema.validate(values)  # With the keys that later releases added.
    settings = {
        key: value
        for key, value in frozen.flatten(config.plain()).items()
        if not key.startswith(NEVER_A_DIFFERENCE) and (key in counted or _changes_learning(key))
    }
    return settings | {
        "agent.label": config.agent.label,
        "env.code": inputs_sha256.get(CODE, "none")[:8],
        "env.id": config.subject,
        "env.definitions": hashlib.sha256(str(config.env.definitions).encode()).hexdigest()[:8],
    }


def _changes_learning(key: str) -> bool:
    """Says whether a key can change what is learned. Others count only where a sweep varies them."""
    return key != "env.data" and not keys.resume_may_change(key)


def _place(settings: Settings) -> list[tuple[str, float, str]]:
    """Returns a key that sorts groups by env, by agent, and then with numbers in the order of their size."""
    place = []
    for key in ("env.id", "agent.name", *settings):
        value = settings[key]
        size = value if isinstance(value, int | float) else 0
        place.append((key, size, str(value)))
    return place


def _named(everyones: list[Settings]) -> Iterator[Settings]:
    """Yields the settings that each group is named by: those that not all of its peers have too.

    Each env has its own figure, and another agent's settings are no news beside its name.
    """

    def peers(own: Settings, key: str) -> tuple[str, str]:
        is_the_agents = key.startswith(("agent.", "replay."))
        return own["env.id"], _kind(own) if is_the_agents else ""

    sizes = Counter(peers(own, key) for own in everyones for key in ("", "agent."))
    having = Counter((peers(own, key), key, repr(value)) for own in everyones for key, value in own.items())
    for own in everyones:
        yield {
            key: value
            for key, value in own.items()
            if having[peers(own, key), key, repr(value)] < sizes[peers(own, key)]
        }


def _of_methods(everyones: list[Settings]) -> Iterator[Settings]:
    """Yields the settings that name each group's agent in every task.

    A key that tells two agents of a kind apart in one task names that kind in all. Forks are another kind.
    Any other key may differ from task to task, as tuned settings do.
    """

    def family(own: Settings) -> tuple[str, bool]:
        return _kind(own), "forked" in own

    firsts: dict[object, Settings] = {}
    telling: dict[object, set[str]] = defaultdict(lambda: {"forked"})
    for own in everyones:
        first = firsts.setdefault((family(own), own["env.id"], repr(_of_the_task(own))), own)
        telling[family(own)] |= {key for key in own | first if own.get(key, ...) != first.get(key, ...)}
    for own in everyones:
        yield {key: value for key, value in own.items() if key in telling[family(own)]}


def _kind(settings: Settings) -> str:
    if settings["agent.label"]:
        return settings["agent.label"]
    return re.split(r"[:.]", settings.get("agent.target") or settings["agent.name"])[-1]


def _of_the_task(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key.startswith(OF_THE_TASK)}


def _listed(first: str, settings: Settings) -> str:
    return ", ".join([first, *(f"{key}={value}" for key, value in settings.items())])
