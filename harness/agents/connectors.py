"""Makes RLlib's connectors quick to build. Each Learner builds some, though our loop uses none.

A connector finds its caller with `inspect.stack()`, which resolves the path of every imported module. That is
15,000 calls to the file system.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from ray.rllib.connectors import connector_v2


@contextmanager
def built_quickly() -> Iterator[None]:
    names = vars(connector_v2)
    names["inspect"] = SimpleNamespace(stack=_frames, getargvalues=inspect.getargvalues)
    try:
        yield
    finally:
        names["inspect"] = inspect


def _frames() -> list[SimpleNamespace]:
    """Returns what `inspect.stack()` would, with only the frame in each entry."""
    return [SimpleNamespace(frame=frame) for frame, _ in traceback.walk_stack(sys._getframe(1))]
