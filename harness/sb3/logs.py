"""Copies each number that Stable-Baselines3's logger is given into metrics.csv."""

from numbers import Real
from typing import Any

import numpy as np
import torch

from harness import job
from harness.job.metrics import FIRST_COLUMNS, name_problem

# metrics.csv holds no clock's readings, so that a resumed run writes the same rows.
CLOCKS = ("time/fps", "time/time_elapsed")


def copy_to_metrics(logger: Any, run: job.Job) -> None:
    def record(key: str, value: Any, exclude: Any = None) -> None:
        type(logger).record(logger, key, value, exclude)
        _log(run, key, value)

    def record_mean(key: str, value: Any, exclude: Any = None) -> None:
        type(logger).record_mean(logger, key, value, exclude)
        _log(run, key, value)

    logger.record = record
    logger.record_mean = record_mean


def _log(run: job.Job, key: str, value: Any) -> None:
    """Text, pictures and histograms are for the logger's own outputs."""
    if key in CLOCKS or not _is_number(value):
        return
    if key in FIRST_COLUMNS or name_problem(key):
        key = f"sb3/{key}"
    run.log({key: value})


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, Real)
