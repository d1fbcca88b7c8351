"""Turns a user's objects into plain data for a checkpoint, and back into the same objects.

Nothing is pickled.

All plain state that can be reached from what is tracked is saved. It is stored in two parts. `capture` makes
a tree of the tracked values, in which an object with a `state_dict` is what that gives. `search` then goes
through all else that those reach: attributes, classes, closures and globals.
"""

from harness.job.state.capture import Capture
from harness.job.state.modules import to_array
from harness.job.state.stateful import Stateful, leave_out
from harness.job.state.tracked import Tracked

__all__ = ["Capture", "Stateful", "Tracked", "leave_out", "to_array"]
