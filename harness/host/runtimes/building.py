"""What a build of an image needs in Docker and in Apptainer alike: signs of life, a log and a base."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import unquote

from harness.config import secret_settings
from harness.errors import Refused
from harness.host.runtimes import installs
from harness.host.runtimes.stages import TORCH_VARIABLE
from harness.util.secret_values import Hider

# The path of a script that makes a stand-in for a base that cannot be pulled. The README's commands set it.
BASE_MAKER_VARIABLE = "HARNESS_BASE_MAKER"
SIGN_OF_LIFE_S = 30.0
_COLOUR = re.compile(r"\x1b\[\d+m")
_NOISE = (" + ", " - ", " --->", "Removing intermediate")

Say = Callable[[str], None]


@contextmanager
def signs_of_life(say: Say) -> Iterator[None]:
    """Says at intervals how long the build has taken, until the block ends."""
    began = time.monotonic()
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(SIGN_OF_LIFE_S):
            taken = timedelta(seconds=round(time.monotonic() - began))
            say(f"Still building the image, after {taken}.")

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def stand_in_for_base(base: str, why: str, option: str, say: Say) -> str:
    """Runs the script that makes a stand-in for a base that cannot be pulled, and returns the name it prints.

    Raises Refused if no script was offered, or if it fails.
    """
    problem = f"The base image {base} cannot be pulled ({why})."
    script = os.environ.get(BASE_MAKER_VARIABLE)
    if not script:
        raise Refused(
            f"{problem} Set runtime.base_image to a local image. Or, in a checkout, give the same arguments "
            "to `python3 scripts/train.py`, which has scripts/base_image.py make a Debian base."
        )
    say(f"{base} cannot be pulled. Getting another base from {script}.")
    done = subprocess.run(
        [sys.executable, script, option], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise Refused(f"{problem} {done.stderr.strip()}")
    return done.stdout.strip()


class BuildLog:
    """Keeps the end of a build's output for an error, without the tokens in the build's variables."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._hider = Hider(_tokens_in(variables))
        self._recent: deque[str] = deque(maxlen=10)
        self._unfinished = ""

    def read(self, piece: str) -> None:
        text = self._unfinished + _COLOUR.sub("", piece)
        *lines, self._unfinished = text.split("\n")
        for line in lines:
            if line.strip() and not line.startswith(_NOISE):
                self._recent.append(f"  {self._hider.hide(line.strip())[:110]}")

    def failure(self, last_words: str = "", remedy: str = "") -> Refused:
        lines = ["The image could not be built:", *self._recent, self._hider.hide(last_words)[-200:], remedy]
        return Refused("\n".join(line for line in lines if line))


def _tokens_in(variables: dict[str, str]) -> Iterator[str]:
    """Yields each value that is no address, and of an address each part that could be a token."""
    for name, value in variables.items():
        if "://" in value:
            passwords = secret_settings.in_urls(value)
            yield from passwords
            yield from map(unquote, passwords)
            path = value.partition("://")[2].partition("/")[2]
            yield from re.findall(r"[^/?&=]{12,}", path)
        elif name not in (*installs.PROXIES, TORCH_VARIABLE):
            yield value
