"""How each call of `sb3.learn` left the model, for a restart that passes that call again.

A file has all that is tracked but the replay buffer, and the global random streams. Its checksum is in the
checkpoints.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

from harness import job
from harness.job.state import Tracked
from harness.sb3.model_state import SavedModel
from harness.storage import arrays
from harness.util import durable, streams, trees

FOLDER = Path("work", ".sb3")
# These are as the checkpoint has them while a restart catches up with it.
OURS = ("policy", "sb3", "sb3.progress", "envs.answers", "envs.action_spaces")


def write(run: job.Job, number: int, steps: int | None, saved: SavedModel) -> str:
    """Writes the file, and returns its checksum."""
    tracked = Tracked()
    with saved.without_history():
        tracked.add(_values(run, saved), {})
        tree = tracked.capture().tree
    skeleton, parts = trees.split({"steps": steps, "tracked": tree, "streams": streams.save()})
    text = np.frombuffer(json.dumps(skeleton).encode(), np.uint8)
    path = _path(run, number)
    with durable.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    checksum = arrays.write(path, [*parts, text])
    durable.sync_folder(path.parent)
    return checksum


def restore(run: job.Job, number: int, steps: int | None, saved: SavedModel, checksum: str) -> None:
    path = _path(run, number)
    if _checksum(path) != checksum:
        run.inexact(
            f"{FOLDER.as_posix()} is damaged or missing, so after a restart the script's code between its "
            "calls of sb3.learn() saw another model than the first time."
        )
        return
    *parts, text = arrays.read(path)
    state = trees.copy(trees.join(json.loads(text.tobytes()), parts))
    if state["steps"] != steps:
        run.inexact(
            f"After a restart, call {number + 1} of sb3.learn() asked for {steps} steps, and the first time "
            f"for {state['steps']}."
        )
    with saved.without_history():
        Tracked().add(_values(run, saved), state["tracked"])
    streams.load(state["streams"])


def _values(run: job.Job, saved: SavedModel) -> dict[str, object]:
    users = {name: value for name, value in run.tracked.values.items() if name not in OURS}
    return users | {"policy": saved.model.policy, "sb3": saved}


def _path(run: job.Job, number: int) -> Path:
    return run.folder.path / FOLDER / f"{number}.safetensors"


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
