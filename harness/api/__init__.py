"""The harness from Python. The command line is a shell over these functions. See docs/python.md.

A refusal raises `Refused`. A run or sweep that fails or is stopped is a result, with its `state`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from harness.util import imports

if TYPE_CHECKING:
    from harness.api.cleaning import clean as clean
    from harness.api.diagnosis import doctor as doctor
    from harness.api.images import image as image
    from harness.api.importing import import_config as import_config
    from harness.api.inspection import status as status
    from harness.api.inspection import verify as verify
    from harness.api.planning import plan as plan
    from harness.api.policies import evaluate as evaluate
    from harness.api.policies import evaluate_all as evaluate_all
    from harness.api.policies import export as export
    from harness.api.policies import load_policy as load_policy
    from harness.api.policies import load_weights as load_weights
    from harness.api.reporting import report as report
    from harness.api.reproduction import pack as pack
    from harness.api.reproduction import reproduce as reproduce
    from harness.api.sweeps import search as search
    from harness.api.sweeps import sweep as sweep
    from harness.api.tracking import track as track
    from harness.api.training import Result as Result
    from harness.api.training import fork as fork
    from harness.api.training import resume as resume
    from harness.api.training import stop as stop
    from harness.api.training import train as train
    from harness.errors import HarnessError as HarnessError
    from harness.errors import Refused as Refused

# Each module is imported at its first use, so that a quick command pays for no other's libraries.
_HOMES = {
    "harness.api.cleaning": ["clean"],
    "harness.api.diagnosis": ["doctor"],
    "harness.api.images": ["image"],
    "harness.api.importing": ["import_config"],
    "harness.api.inspection": ["status", "verify"],
    "harness.api.planning": ["plan"],
    "harness.api.policies": ["evaluate", "evaluate_all", "export", "load_policy", "load_weights"],
    "harness.api.reporting": ["report"],
    "harness.api.reproduction": ["pack", "reproduce"],
    "harness.api.sweeps": ["search", "sweep"],
    "harness.api.tracking": ["track"],
    "harness.api.training": ["Result", "fork", "resume", "stop", "train"],
    "harness.errors": ["HarnessError", "Refused"],
}


def __dir__() -> list[str]:
    return [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            with imports.without_collection():
                return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
