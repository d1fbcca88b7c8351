"""Which build of torch a run gets: in an image, or in this Python."""

import importlib
import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Callable

from harness.config.schema import Config
from harness.errors import Refused
from harness.host.claims import gpus
from harness.host.runtimes import torch_builds
from harness.host.runtimes.torch_builds import CPU, CUDA, LOCKED

# The path of a script that installs torch into this Python. The README's command sets it.
INSTALLER_VARIABLE = "HARNESS_TORCH_INSTALLER"


def candidates(config: Config) -> list[str]:
    """The builds that would do, the best first."""
    if config.runtime.cpu_torch:
        return [CPU]
    if config.runtime.torch != "auto":
        return [config.runtime.torch or LOCKED]
    if not config.budget.gpus:
        return [CPU, LOCKED]
    if not (cards := gpus.find()):  # as on a login node
        return [LOCKED]
    if build := torch_builds.suited(cards[0].driver, [card.capability for card in cards]):
        return [build]
    oldest = [*CUDA][-1]
    raise Refused(f"{objection(oldest, cards)} No build of torch suits it. Set budget.gpus=0.")


def pick(config: Config, is_at_hand: Callable[[str], bool]) -> str:
    """One that needs no download, or else the best that can be had."""
    *better, last = builds = candidates(config)
    found = next(filter(is_at_hand, builds), None)
    return found or (better[0] if better and torch_builds.has_torch(cpu_index(config)) else last)


def cpu_index(config: Config) -> str | None:
    own = config.runtime.cpu_torch
    return own.rstrip("/") if isinstance(own, str) else torch_builds.mirror()


def objection(build: str, cards: list[gpus.Gpu]) -> str | None:
    for card in cards:
        if build == CPU:
            return f"Torch's {build} build cannot use the {card.name}."
        if build in CUDA and (why := CUDA[build].objection(card.driver, card.capability)):
            return f"Torch's {build} build cannot use the {card.name}: it needs {why}."
    return None


def installed() -> str | None:
    """The build in this Python, found without importing it."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    text = torch.locate_file("torch/version.py").read_text()
    major, minor = (re.findall(r"^cuda\b.*'(\d+)\.(\d+)", text, re.M) or [("", "")])[0]
    return CPU if not major else LOCKED if major == "13" else f"cuda{major}.{minor}"


def require_here(config: Config | None, say: Callable[[str], None]) -> None:
    """For work with no image."""
    if not installed() and (installer := os.environ.get(INSTALLER_VARIABLE)) and config:
        say("Installing torch into .venv, once, for a run without a container.")
        subprocess.run([sys.executable, installer, *candidates(config)], check=False)
        importlib.invalidate_caches()
    asked = config.runtime.torch if config and config.runtime.torch != "auto" else None
    remedy = f"In a checkout, `python3 scripts/bootstrap.py{f' {asked}' if asked else ''}` installs it."
    if not (found := installed()):
        raise Refused(f"This needs torch, and {sys.executable} has none. {remedy}")
    if asked not in (None, found):
        raise Refused(
            f"runtime.torch={asked}, and without an image it is this Python's {found} build. {remedy}"
        )
