"""What any training code gets: named state in checkpoints, steps, metrics, envs and replay.

    run = job.current()
    run.track(net=net, optimizer=optimizer)
    for step in run.steps():
        ...
        run.log(loss=loss)

See docs/own-script.md. Importing this does not import torch.
"""

from harness.compiler import compiled
from harness.job.core import Job
from harness.job.hindsight import Hindsight
from harness.job.joining import current
from harness.job.replay import Column, Replay
from harness.job.state import Stateful, leave_out
from harness.replay.store import Batch

__all__ = ["Batch", "Column", "Hindsight", "Job", "Replay", "Stateful", "compiled", "current", "leave_out"]
