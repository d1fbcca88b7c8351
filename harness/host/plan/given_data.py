"""Has a capped worker read all of replay.start_from for the plan, and remembers what it found."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.config.schema import Config
from harness.data import sources
from harness.data.sources import Source
from harness.data.survey import Survey, require_checksum
from harness.errors import HarnessError, Refused
from harness.host.claims import claims
from harness.host.plan.footprint import Footprint
from harness.host.runtimes.base import Runtime, in_container
from harness.host.supervise import one_off
from harness.host.supervise.policy import Caps
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.util import assets, durable
from harness.util.units import MIB
from harness.worker.protocol.tasks import DatasetTask

READER_CAP_BYTES = 512 * MIB


def source_of(config: Config) -> Source:
    """Returns the data that replay.start_from names. Raises Refused if it is missing, or is still growing."""
    path = Path(str(config.replay.start_from)).expanduser().resolve()
    try:
        source = sources.find(path)
    except Refused as refusal:
        raise Refused(f"replay.start_from: {refusal}") from refusal
    if source.run and locks.is_owned(source.run):
        raise Refused(
            f"replay.start_from: {source.run.path} is training, so its data changes. Stop it first."
        )
    return source


def survey(
    config: Config,
    footprint: Footprint,
    runtime: Runtime,
    say: Callable[[str], None],
    turn: claims.Turn | None,
) -> Survey:
    """Returns what the data holds. Raises Refused if the run could not learn from it, or it has changed."""
    if not (footprint.interface and footprint.stores_steps):
        raise Refused(
            "replay.start_from fills the replay of run.replay(), and the script does not call that."
        )
    source = source_of(config)
    cached = assets.cache_dir() / "surveys" / f"{_key(config, footprint, runtime, source)}.json"
    try:
        found = Survey.model_validate_json(cached.read_bytes())
    except (OSError, ValueError):
        say(f"Checking all of the data in {config.replay.start_from}.")
        task = DatasetTask(footprint=footprint.model_dump(include={"spec", "interface"}))
        with one_off.scratch_folder("data", {}) as scratch:
            answer = ask(config, runtime, scratch, task, source, turn.wait if turn else None)
        found = Survey.model_validate(answer.fields | {"reader_bytes": answer.peaks["trainer"]})
        with suppress(HarnessError, OSError):  # It is only read again.
            cached.parent.mkdir(parents=True, exist_ok=True)
            durable.replace(cached, found.model_dump_json().encode())
    require_checksum(config, found)
    return found


def ask(
    config: Config,
    runtime: Runtime,
    scratch: RunFolder,
    task: DatasetTask,
    source: Source,
    wait: claims.Wait | None = None,
) -> one_off.Answer:
    """Has a worker do a task with the source. It gets no env, no code and no GPU."""
    alone = {"code": None, "data": [str(source.root)], "server": None, "secrets": [], "network": False}
    config = config.but(env=alone, budget={"gpus": 0})
    path = str(source.path) if runtime.kind == "local" else in_container(str(source.path))
    caps = Caps(min(READER_CAP_BYTES, config.budget.memory or READER_CAP_BYTES), 0, 0)
    try:
        return one_off.run(runtime, config, scratch, replace(task, source=path), caps, wait)
    except one_off.OneOffFailed as failed:
        if failed.error == "Refused":
            raise Refused(failed.summary) from failed
        raise HarnessError(f"{source.path} could not be read. {failed}") from failed


def _key(config: Config, footprint: Footprint, runtime: Runtime, source: Source) -> str:
    software = runtime.image_id or [sys.executable, assets.source_digest()]
    spaces = footprint.model_dump(mode="json", include={"spec", "interface"})
    described = [source.stamp(), config.plain()["env"], config.agent.uses_env_spaces, spaces, software]
    return assets.digest({"survey": json.dumps(described, sort_keys=True).encode()})
