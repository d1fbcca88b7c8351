"""Searches whose trials have tables, and were never trained."""

import json

from harness.config import frozen
from harness.config.compose import compose_for_sweep
from harness.storage import sweeps
from harness.storage.folder import SweepFolder
from harness.storage.record import Provenance, Record
from harness.storage.sweeps import Resources, SweepRecord
from harness.storage.tables import as_csv

SETTINGS = [
    "env=cartpole",
    "train.steps=4000",
    "search.grace_steps=1000",
    "search.trials=4",
    "search.space={agent.lr: {low: 0.001, high: 0.1}}",
    "eval.every_steps=1000",
    "eval.max_steps=auto",
]


class Search:
    def __init__(self, path, *overrides, is_old=False):
        self.folder = SweepFolder(path)
        self.folder.spare.mkdir(parents=True)
        self.base, settings = compose_for_sweep([*SETTINGS, *overrides])
        if is_old:
            self.base = self.base.but(env={"score": None})
        SweepRecord(
            kind="search",
            command=[],
            created="",
            settings=settings.model_dump(mode="json"),
            allotment=Resources(memory_bytes=None, cpus=None, reserve_bytes=0, worker_bytes=0, slots=1),
            base_config=self.base.plain(),
            rules=1 if is_old else sweeps.RULES,
        ).write(self.folder)

    @property
    def record(self):
        return sweeps.read(self.folder)

    @property
    def entries(self):
        return sweeps.entries(self.folder)

    def add(self, number, rows, episodes=(), state="done", **line):
        """`episodes` are pairs of a step and a return, and `line` is what the index says of the trial."""
        job = self.folder.job(number)
        job.spare.mkdir(parents=True)
        columns = list(dict.fromkeys(name for row in rows for name in row))
        job.metrics.write_bytes(as_csv(columns, rows))
        job.episodes.write_bytes(
            as_csv(["step", "return"], [{"step": at, "return": paid} for at, paid in episodes])
        )
        config = self.base.but(agent={"lr": (number + 1) / 100})
        job.config.write_bytes(frozen.dump(config))
        provenance = Provenance(command=[], created="", inputs_sha256={})
        Record(plan={}, provenance=provenance, config=config.plain(), state=state, starts=1).write(job)
        point = {"agent.lr": config.agent.lr}
        with self.folder.index.open("a") as index:
            print(json.dumps({"number": number, "overrides": [], "point": point, **line}), file=index)
        return job

    def add_played(self, number, returns, steps=4000, **known):
        """Adds a trial with an episode every so many steps, and a row every 200."""
        episodes = [((place + 1) * steps // len(returns), paid) for place, paid in enumerate(returns)]
        rows = []
        for step in range(200, steps + 1, 200):
            ended = [paid for at, paid in episodes if step - 200 < at <= step]
            rows.append({"step": step, "return": sum(ended) / len(ended) if ended else None})
        return self.add(number, rows, episodes, **known)
