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
    """Returns the builds that would do, the best first."""
    if config.runtime.torch != "auto":
        return [config.runtime.torch or LOCKED]
    if not config.budget.gpus:
        return [CPU, LOCKED]
    cards = gpus.find()
    if not cards:  # as on a login node
        return [LOCKED]
    build = torch_builds.suited(cards[0].driver, [card.capability for card in cards])
    if build:
        return [build]
    oldest = [*CUDA][-1]
    raise Refused(f"{objection(oldest, cards)} No build of torch suits it. Set budget.gpus=0.")


def pick(config: Config, is_at_hand: Callable[[str], bool]) -> str:
    """Returns a build that needs no download, or else the best that can be had."""
    builds = candidates(config)
    for build in builds:
        if is_at_hand(build):
            return build
    if len(builds) > 1 and torch_builds.has_torch(torch_builds.mirror()):
        return builds[0]
    return builds[-1]


def objection(build: str, cards: list[gpus.Gpu]) -> str | None:
    """Returns why this build cannot use one of these cards, or None if it can use all."""
    for card in cards:
        if build == CPU:
            return f"Torch's {build} build cannot use the {card.name}."
        if build in CUDA:
            need = CUDA[build].objection(card.driver, card.capability)
            if need:
                return f"Torch's {build} build cannot use the {card.name}: it needs {need}."
    return None


def installed() -> str | None:
    """Returns the build in this Python, found without importing it."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    text = torch.locate_file("torch/version.py").read_text()
    cuda = re.search(r"^cuda\b.*'(\d+)\.(\d+)", text, re.M)
    if not cuda:
        return CPU
    major, minor = cuda.groups()
    return LOCKED if major == "13" else f"cuda{major}.{minor}"


def require_here(config: Config | None, say: Callable[[str], None]) -> None:
    """Raises Refused unless this Python has, or can be given, the torch that work with no image needs."""
    installer = os.environ.get(INSTALLER_VARIABLE)
    if installer and config and (not installed() or _cannot_use_the_gpu(config)):
        say("Installing torch into .venv, once, for a run without a container.")
        subprocess.run([sys.executable, installer, *candidates(config)], check=False)
        importlib.invalidate_caches()
    check_here(config)


def check_here(config: Config | None) -> None:
    """Does the same, and installs nothing."""
    asked = config.runtime.torch if config and config.runtime.torch != "auto" else None
    command = f"python3 scripts/bootstrap.py {asked or ''}".strip()
    remedy = f"In a checkout, `{command}` installs it."
    found = installed()
    if not found:
        raise Refused(f"This needs torch, and {sys.executable} has none. {remedy}")
    if asked not in (None, found):
        raise Refused(
            f"runtime.torch={asked}, and without an image it is this Python's {found} build. {remedy}"
        )
    problem = _cannot_use_the_gpu(config) if config else None
    if config and problem:
        suited = candidates(config)[0]
        raise Refused(
            f"{problem} In a checkout, `python3 scripts/bootstrap.py {suited}` installs one that can."
        )


def _cannot_use_the_gpu(config: Config) -> str | None:
    """Returns why the build in this Python will not do for a run that leaves the choice of a build to us."""
    build = installed()
    if not (build and config.budget.gpus and config.runtime.torch == "auto"):
        return None
    return objection(build, gpus.find())
