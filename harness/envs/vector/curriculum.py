"""Gives the evaluation env the state that a training vector env has reached, though it has fewer envs."""

from typing import Any

import numpy as np

# Further parts of a vector env's carry: its plain attributes that have changed, and its number of envs.
ATTRIBUTES, COUNT = "$attributes", "$count"


def fitted(own: Any, trained: Any, counts: tuple[int, int]) -> Any:
    """Returns `trained` in the form of `own`. Of what has an entry for each env, it takes the first ones.

    `counts` are the numbers of envs, here and in training.
    """
    if isinstance(own, dict) and isinstance(trained, dict):
        shared = {key: each for key, each in trained.items() if key != "num_envs"}
        return own | {key: fitted(own.get(key), each, counts) for key, each in shared.items()}
    if isinstance(own, np.ndarray) and isinstance(trained, np.ndarray) and own.ndim == trained.ndim:
        axes = zip(own.shape, trained.shape, strict=True)
        return trained[tuple(slice(counts[0] if sizes == counts else None) for sizes in axes)].copy()
    are_lists = isinstance(own, list | tuple) and isinstance(trained, list | tuple)
    if are_lists and (len(own) == len(trained) or (len(own), len(trained)) == counts):
        return type(trained)(fitted(*pair, counts) for pair in zip(own, trained, strict=False))
    return trained
