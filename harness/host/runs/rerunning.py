"""run.if_exists=resume: finding the run that a command has started, and what it now asks otherwise."""

import json
import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from typing import Any

from harness.config import frozen, keys, schema
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import names
from harness.host.runs import false_starts
from harness.storage import format2
from harness.storage.folder import Folder, RunFolder
from harness.storage.record import Record
from harness.util import assets

LAYING_OUT_S = 20.0  # A folder that has had no run.json for this long will get none.


def named(config: Config, exists: Callable[[Config], object]) -> Config:
    """Returns the config with a run.name. If it has none, the settings that decide the result make one."""
    if config.run.name:
        return config
    former = config.but(run={"name": _name(format2.with_former_defaults(config))})
    if exists(former):
        return former
    return config.but(run={"name": _name(config)})


def _name(config: Config) -> str:
    values = frozen.flatten(format2.values_for_run_name(config))
    deciding = {
        key: value
        for key, value in values.items()
        if not (keys.resume_may_change(key) or key.startswith("run."))
    }
    return f"{names.stem(config)}-{digest([deciding])[:8]}"


def digest(values: Sequence[dict[str, Any]]) -> str:
    return assets.digest({"values": json.dumps(values, sort_keys=True).encode()})


def with_changes(config: Config, run: Record, asked: Config, folder: RunFolder) -> Config:
    """Returns the run's config, with whatever this command asks differently from the last."""
    if not run.provenance.asked:
        raise Refused(
            f"{folder.path} does not say what its command asked for, so this one cannot be compared with it. "
            f"Go on with: python -m harness resume {shlex.quote(str(folder.path))}"
        )
    before = schema.validate(run.provenance.asked)
    if format2.is_its_config(config):
        before = format2.with_former_defaults(before)
        asked = format2.with_former_defaults(asked)
    asked = asked.but(run={"root": before.run.root, "name": before.run.name})
    frozen.require_same_result(before, asked, "The command")
    return schema.validate(_changed(config.plain(), before.plain(), asked.plain()))


def _changed(values: Any, before: Any, now: Any) -> Any:
    """Returns `values`, with each leaf that differs between `before` and `now` taken from `now`."""
    if not all(isinstance(each, dict) for each in (values, before, now)):
        return values if before == now else now
    return {key: _changed(value, before.get(key), now.get(key)) for key, value in values.items()}


def clear_false_start(folder: Folder) -> None:
    """Removes a folder that a kill left before its first record, if it holds only what we put there."""
    run = RunFolder(folder.path)
    false_starts.remove(run)
    if not folder.path.is_dir() or not folder.spare.is_dir():
        return
    ours = {run.code, run.start_weights, run.config, run.spare, run.checkpoints, run.replay}
    ours |= {folder.owner_lock, run.spare_of(run.record)}

    def is_half_made() -> bool:
        if run.exists():
            return False
        return all(path.with_name(path.name.removesuffix(".tmp")) in ours for path in folder.path.rglob("*"))

    if not is_half_made():
        return
    age_s = max(0, time.time() - folder.path.stat().st_mtime)
    time.sleep(max(0, LAYING_OUT_S - age_s))  # Another process may be making it right now.
    if is_half_made():
        shutil.rmtree(folder.path)
