"""Lets an object say which of its attributes are saved."""

from typing import Any

from harness.job.state import kinds
from harness.util.trees import State

LEFT_OUT = "_left_out"


def leave_out(owner: Any, *names: str) -> None:
    """Keeps the attributes `names` of `owner`, a module or any object, out of checkpoints and policies."""
    vars(owner)[LEFT_OUT] = left_out(owner).union(names)


def left_out(owner: Any) -> frozenset[str]:
    """Returns the names of the attributes that are not saved."""
    return frozenset({LEFT_OUT, *getattr(owner, "__dict__", {}).get(LEFT_OUT, ())})


class Stateful:
    """An object that has every attribute saved in each checkpoint."""

    def leave_out(self, *names: str) -> None:
        """Keeps the attributes `names` out of checkpoints.

        Use it for what never changes, or has no effect on training.
        """
        leave_out(self, *names)

    def state_dict(self) -> State:
        skipped = left_out(self)
        return {
            name: value
            for name, value in vars(self).items()
            if name not in skipped and not kinds.is_made_by_code(value)
        }

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)

    def parts_with_attributes(self) -> dict[str, Any]:
        """Returns left-out objects whose tensors `state_dict` has, and whose attributes are saved too."""
        return {}
