"""Reads action masks from wherever an env gives them, and checks them."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import repeat
from operator import attrgetter, getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.spec import MASK, Actions
from harness.envs.wrapping.layers import method_of
from harness.errors import CannotMakeEnv, EnvFault

IN_OBSERVATION = f'observation["{MASK}"]'
IN_METHOD = "action_masks()"
IN_INFO = f'info["{MASK}"]'
UNDECIDED = (
    f"The env gives {IN_INFO}, and only a probe finds that in time. For a run without one, set "
    "env.action_mask=true, or false to play forbidden actions too."
)
NO_MASK = (
    f"env.action_mask is true, and the env gives no mask. It needs a method {IN_METHOD}, or "
    f"{IN_OBSERVATION}, or {IN_INFO} from both reset() and step()."
)
_NOW = attrgetter("now")


def source_of(env: Any, space: spaces.Space[Any]) -> str:
    """Returns where the env's mask would be.

    One that is in neither of the first two places can only be in `info`.
    """
    if isinstance(space, spaces.Dict) and MASK in space.spaces:
        return IN_OBSERVATION
    return IN_METHOD if method_of(env, "action_masks") else IN_INFO


class MaskReader:
    """Reads an env's masks. They have a row for each env, which for a plain env is one."""

    def __init__(self, env: Any, space: spaces.Space[Any], writer: Any, count: int | None) -> None:
        self.source = source_of(env, space)
        self._actions = writer.spec
        if not self._actions.choices:
            raise CannotMakeEnv(f"env.action_mask is for choices, and the env takes {self._actions.space}.")
        self.size = sum(self._actions.choices)
        self.now: np.ndarray | None = None  # for the next step
        self._paths = getattr(writer, "choice_paths", ())
        self._count = count
        copies = getattr(env.unwrapped, "envs", None) if count else None  # as in SyncVectorEnv
        self._method = method_of(env, "action_masks")
        if self.source == IN_INFO and copies and method_of(copies[0], "action_masks"):
            self.source = IN_METHOD
            self._method = partial(_masks_of_copies, copies, self._paths)

    def read(self, observation: Any, info: Any, is_over: Any = False) -> np.ndarray:
        """Returns the mask for the next step.

        Where an episode is over, a mask that is missing or empty allows everything.
        """
        return self.accept(self._take(observation, info), is_over)

    def take(self, result: Any) -> Any:
        """Returns a copy of the mask of one env's step, as a row, for `accept` or `accept_each`."""
        observation, _, _, _, info = result
        given = self._take(observation, info)
        if given is None or isinstance(given, Exception):
            return given
        try:
            return _flat(given, self._paths, 1).copy()
        except (LookupError, TypeError, ValueError):  # The check will name it.
            return given

    def accept(self, given: Any, is_over: Any) -> np.ndarray:
        """Checks what the env gave, or the error that it raised, and returns it as the next step's mask."""
        rows = self._count or 1
        if given is None or isinstance(given, Exception):
            if not np.all(is_over):
                raise given or EnvFault(NO_MASK)
            given = np.ones((rows, self.size))
        self.now = self._checked(given, rows, is_over)
        return self.now

    def read_last(self, observation: Any, info: Any) -> np.ndarray:
        """Returns the last mask of one env of a vector, which has already begun its next episode."""
        given = None if self.source == IN_METHOD else self._find(observation, info)
        if given is None:
            given = np.ones(self.size)
        return self._checked(given, rows=1, is_over=True)[0]

    def allowed(self, actions: np.ndarray) -> np.ndarray:
        """Returns the actions, with the first allowed choice in place of each that is forbidden.

        Only an action that was meant for another episode needs that: in a trial, or after a failure has cut
        its own short.
        """
        return actions if self.now is None else _allowed(self._actions, actions, self.now)

    def _take(self, observation: Any, info: Any) -> Any:
        try:
            return self._method() if self.source == IN_METHOD else self._find(observation, info)
        except Exception as error:
            return error

    def _find(self, observation: Any, info: Any) -> Any:
        holder = observation if self.source == IN_OBSERVATION else info
        return holder.get(MASK) if isinstance(holder, Mapping) else None

    def _checked(self, given: Any, rows: int, is_over: Any) -> np.ndarray:
        return checked(given, self._actions, self._paths, rows, is_over, f"The env's {self.source}")


def allowed_in_each(readers: Sequence[Any], actions: np.ndarray) -> np.ndarray:
    """Does what `allowed` does for each env's reader, at once."""
    masks = np.concatenate(list(map(_NOW, readers)))
    return _allowed(readers[0]._actions, actions, masks)


def accept_each(readers: Sequence[Any], taken: Sequence[Any], is_over: np.ndarray) -> np.ndarray:
    """Does what `accept` does for each env's reader, at once. Its errors do not say which env is at fault."""
    rows = list(taken)
    for row in is_over.nonzero()[0].tolist():
        rows[row] = readers[row].accept(rows[row], is_over=True)
    masks = readers[0]._checked(np.concatenate(rows), len(rows), is_over)
    deque(map(setattr, readers, repeat("now"), masks.copy()[:, None]), 0)
    return masks


def checked(
    given: Any,
    actions: Actions,
    paths: Sequence[Any],
    rows: int = 1,
    is_over: Any = False,
    what: str = "The mask",
) -> np.ndarray:
    """Returns a mask as one checked array of flags. `paths` lead to the choices of a Dict action."""
    is_usual = rows == 1 and type(given) is np.ndarray and given.dtype.char in "?bB"
    if is_usual and actions.choices == given.shape:  # Bytes are quicker to check than an array.
        content = given.tobytes()
        if 1 in content and not content.translate(None, b"\0\1"):
            return np.ndarray((1, len(content)), bool, bytearray(content))
    try:
        flags = _flat(given, paths, rows)
        mask = flags.astype(bool)
        is_good = flags.shape[1] == sum(actions.choices) and (flags.dtype == bool or (mask == flags).all())
    except (LookupError, TypeError, ValueError):
        is_good = False
    if not is_good:
        raise EnvFault(
            f"{what} is {given!r:.100}. For {actions.space} it must have {sum(actions.choices)} flags, each "
            "true or 1 for an allowed choice and false or 0 for any other."
        )
    has_one = np.logical_or.reduceat(mask, actions.firsts, axis=1)
    if not has_one.all():
        if not (has_one.all(axis=1) | is_over).all():
            raise EnvFault(
                f"{what} leaves nothing to choose, and the episode has not ended. End it there, or allow a "
                "move that passes."
            )
        mask |= np.repeat(~has_one, actions.choices, axis=1)
    return mask


def _allowed(spec: Actions, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    if spec.are_all_allowed(actions, masks):
        return actions
    are_allowed = spec.are_allowed(actions, masks)
    flat: np.ndarray = actions.reshape(len(actions), -1).copy()
    first: np.ndarray = spec.best(masks).reshape(are_allowed.shape)
    flat[:, : first.shape[1]][~are_allowed] = first[~are_allowed]
    return flat.reshape(actions.shape)


def _masks_of_copies(copies: list[Any], paths: Sequence[Any]) -> np.ndarray:
    return np.array([_flat(method_of(each, "action_masks")(), paths, 1) for each in copies])


def _flat(given: Any, paths: Sequence[Any], rows: int) -> np.ndarray:
    """Returns a row of flags for each env.

    They are given as one array, or as one for each group of choices, as Gymnasium's `sample` takes them.
    """
    if isinstance(given, Mapping) and paths:
        given = tuple(reduce(getitem, path, given) for path in paths)
    is_grouped = isinstance(given, tuple | list) and len(given) and not np.isscalar(given[0])
    if not is_grouped or (rows > 1 and np.ndim(given[0]) == 1):
        return np.asarray(given).reshape(rows, -1)
    return np.concatenate([_flat(each, (), rows) for each in given if each is not None], axis=1)
