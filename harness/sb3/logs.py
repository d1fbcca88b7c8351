"""Copies each number that Stable-Baselines3's logger is given into metrics.csv."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch

from harness.job.metrics import FIRST_COLUMNS, name_problem

# metrics.csv holds no clock's readings, so that a resumed run writes the same rows.
CLOCKS = ("time/fps", "time/time_elapsed")

Log = Callable[[dict[str, Any]], None]


def copy_to_metrics(logger: Any, log: Log) -> None:
    def record(key: str, value: Any, exclude: Any = None) -> None:
        type(logger).record(logger, key, value, exclude)
        _copy(log, key, value)

    def record_mean(key: str, value: Any, exclude: Any = None) -> None:
        type(logger).record_mean(logger, key, value, exclude)
        _copy(log, key, value)

    logger.record = record
    logger.record_mean = record_mean


def _copy(log: Log, key: str, value: Any) -> None:
    """Logs the value if it is a number. Text, pictures and histograms are for the logger's own outputs."""
    if key in CLOCKS or not _is_number(value):
        return
    if key in FIRST_COLUMNS or name_problem(key):
        key = f"sb3/{key}"
    log({key: value})


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, Real)
