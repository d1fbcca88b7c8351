"""The worker that reads stored steps under a cap: it surveys replay.start_from, or writes a run's replay."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from harness.config import schema
from harness.data.pieces import Piece
from harness.data.reading import Reader
from harness.data.stored_runs import Origin, replay_pieces
from harness.envs.spec import Interface, Spec
from harness.errors import Refused
from harness.storage import record
from harness.storage.folder import RunFolder
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import DatasetTask


def main(link: Link[DatasetTask]) -> None:
    beat = partial(link.heartbeat.beat, Phase.SAVING)
    work = _export if link.task.dataset_id else _survey
    link.send(messages.Finished(answer=work(link.task, beat)))


def _survey(task: DatasetTask, beat: Callable[[], None]) -> dict[str, Any]:
    spec = Spec.model_validate(task.footprint["spec"])
    interface = Interface.model_validate(task.footprint["interface"])
    reader = Reader(schema.validate(task.config), spec, interface, beat)
    for _ in reader.blocks(Path(task.source)):
        pass
    return reader.survey().model_dump()


def _export(task: DatasetTask, beat: Callable[[], None]) -> dict[str, Any]:
    from harness.data.minari_writing import Writer

    folder = RunFolder(Path(task.source))
    run = record.read(folder)
    origin = Origin.of(run, task.footprint)
    changed_by = origin.in_replay.names
    if changed_by and not task.is_wrapped:
        raise Refused(
            f"The replay may not hold the env's own values, because of {', '.join(changed_by)}. To get them "
            "as the agent learned from them, add --wrapped, or in Python wrapped=True."
        )

    def pieces() -> Iterator[Piece]:
        for piece in replay_pieces(folder, origin.units, task.step):
            beat()
            yield piece

    description = f"The replay of a run on {run.config['env']['id']}, at step {task.step:,}."
    if changed_by:
        description += f" Its values are as they were under {', '.join(changed_by)}."
    metadata = {
        "dataset_id": task.dataset_id,
        "algorithm_name": run.config["agent"]["name"],
        "description": description,
    }
    writer = Writer(origin.units)
    notes = {"changes": origin.in_replay.model_dump()}
    writer.write(RunFolder(Path(task.folder)).exports, pieces(), metadata, notes)
    return {
        "steps": writer.steps,
        "episodes": writer.episodes,
        "headless_episodes": writer.headless_episodes,
        "changed_by": changed_by,
    }
