"""Run names: short, and legal on Windows, macOS and Linux alike. No override ever goes into one."""

import re
import secrets
import time

from harness.config.schema import Config
from harness.errors import Refused

MAX_CHARACTERS = 64
_ILLEGAL = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]')
_RESERVED = re.compile(r"(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]) *(\..*)?", re.IGNORECASE)


def invent(config: Config) -> str:
    return invent_for(stem(config))


def stem(config: Config) -> str:
    """Returns the first part of a run's name, such as dqn-cartpole."""
    env = re.split("[:/]", config.subject)[-1].removesuffix(".py")
    env = re.sub(r"-v\d+$", "", env)
    env = re.sub("[^a-z0-9]", "", env.lower())[:10] or "env"
    return f"{config.agent.name}-{env}"


def invent_for(kind: str) -> str:
    return f"{kind}-{time.strftime('%m%d')}-{secrets.token_hex(3)}"


def check(name: str) -> str:
    """Returns the name. Raises Refused if some system would not allow it."""
    illegal = _ILLEGAL.search(name)
    if illegal:
        problem = f"Windows does not allow {illegal[0]!r} in a name"
    elif _RESERVED.fullmatch(name):
        problem = "Windows keeps that name for a device"
    elif name.endswith((".", " ")):
        problem = "Windows drops a dot or a space at the end of a name"
    elif len(name) > MAX_CHARACTERS:
        problem = f"it has {len(name)} characters, and the limit is {MAX_CHARACTERS}"
    else:
        return name
    raise Refused(f"run.name={name!r:.80} cannot be used: {problem}. Use letters, digits, - and _.")
