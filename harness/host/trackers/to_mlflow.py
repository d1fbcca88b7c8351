"""A run on an MLflow server. The server itself says which run that is, and which points it already has."""

import re
from collections.abc import Iterable
from itertools import islice

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from harness.config.schema import TrackConfig
from harness.host.trackers.source import Row, Source

ID_TAG = "harness.id"
MOST_METRICS = 1000  # in one request
MOST_PARAMS = 100  # in one request
MOST_CHARACTERS = 500  # in a setting's value
STATES = {"done": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "running": "RUNNING"}


class Tracker:
    def __init__(self, source: Source, settings: TrackConfig) -> None:
        self._source = source
        client = MlflowClient(settings.mlflow)
        self._client = client
        experiment = _experiment_id(client, settings.project)
        tags = {ID_TAG: source.id}
        if source.sweep:
            tags["harness.sweep"] = source.sweep
        found = client.search_runs(
            [experiment], f"tags.`{ID_TAG}` = '{source.id}'", order_by=["attributes.run_id"]
        )
        if found:
            run = found[0]
        else:
            run = client.create_run(experiment, int(1000 * source.began), tags, source.name)
        self._id = run.info.run_id
        self._last_steps = {each.key: each.step for each in run.data.to_proto().metrics}
        params = (
            Param(_name(key), f"{value!s:.{MOST_CHARACTERS}}")
            for key, value in source.settings.items()
            if _name(key) not in run.data.params
        )
        while some := list(islice(params, MOST_PARAMS)):
            client.log_batch(self._id, params=some)
        client.update_run(self._id, STATES["running"])

    def send(self, rows: Iterable[Row]) -> None:
        points = (
            Metric(_name(name), value, int(1000 * row.time), row.step)
            for row in rows
            for name, value in row.values.items()
            if row.step > self._last_steps.get(_name(name), -1)
        )
        while some := list(islice(points, MOST_METRICS)):
            self._client.log_batch(self._id, some)

    def close(self, state: str) -> None:
        facts = [RunTag(f"harness.{name}", str(value)) for name, value in self._source.facts.items()]
        self._client.log_batch(self._id, tags=facts)
        if state != "running":
            self._client.set_terminated(self._id, STATES[state])


def _experiment_id(client: MlflowClient, project: str) -> str:
    """Finds or makes the project's experiment. A deleted one keeps its name, so the next gets a number."""
    name = project
    number = 1
    known = client.get_experiment_by_name(name)
    while known and known.lifecycle_stage == "deleted":
        number += 1
        name = f"{project}-{number}"
        known = client.get_experiment_by_name(name)
    return known.experiment_id if known else client.create_experiment(name)


def _name(name: str) -> str:
    """Returns a name that MLflow takes. Odd characters, and those of an odd path, become `_` and a code."""
    plain = re.sub(r"[^\w./ -]|^[./]|(?<=/)[./]|/$", lambda found: f"_{ord(found[0]):x}", name)
    return plain[:250]
