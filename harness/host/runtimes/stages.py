"""What goes into an image, whichever program builds it. A tag is a digest of all that went in."""

import os
import re
import shutil
import ssl
import subprocess
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from harness.config import requirements, secret_settings
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import installs, torch_builds, torch_choice
from harness.host.supervise.progress import Step
from harness.storage.archive import snapshot
from harness.util import assets
from harness.util.secret_values import Hider

REPOSITORY = "rl-harness"
TORCH_VARIABLE = "TORCH_SOURCE"  # uv's option that says where a CPU-only torch is
NETWORK_NOTE = "Only building the image uses the network."
REQUIREMENTS_REMEDY = (
    "If the project's own requirements are at fault, mend them, or name what the env needs in env.pip and "
    "set env.requirements=false."
)
_COLOUR = re.compile(r"\x1b\[\d+m")

Say = Callable[[str], None]


@dataclass(frozen=True)
class Stage:
    """One stage of the Dockerfile, built on the tag of the one before, so that no build cache is needed."""

    tag: str  # the stage's name in the Dockerfile, until `stages` knows what is below it
    files: dict[str, bytes]
    announcement: str
    # The build gets these and the image does not, so they may hold a token.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    wanted_variables: tuple[str, ...] = ()  # the names of more, from the caller's environment
    remedy: str = ""  # for a failure


def stages(config: Config, build: str) -> list[Stage]:
    """With that build of torch. Their Dockerfiles lack the first line, which names the image below."""
    bodies = dict(
        re.findall(rb"^FROM \S+ AS (\w+)\n(.*?)(?=^#[^\n]*\nFROM |\Z)", _read("Dockerfile"), re.S | re.M)
    )
    env = config.env
    wanted = [_packages(config, build)]
    if env.pip or env.apt:
        announcement = "Adding env.pip and env.apt to the image, once."
        wanted.append(_extras(env.pip, env.apt, env.include, announcement))
    if env.requirements:
        announcement = (
            f"Adding what the project requires to the image, once: {', '.join(env.requirements):.200}."
        )
        wanted.append(
            replace(_extras(env.requirements, [], env.include, announcement), remedy=REQUIREMENTS_REMEDY)
        )
    wanted.append(Stage("run", assets.source_files(), "Adding the harness's source to the image."))
    found, below = [], config.runtime.base_image
    for stage in wanted:
        files = stage.files | {"Dockerfile": bodies[stage.tag.encode()]}
        below = f"{REPOSITORY}:{stage.tag}-{assets.digest(files | {'below': below.encode()})[:12]}"
        found.append(replace(stage, tag=below, files=files))
    return found


def network(built: list[Stage]) -> tuple[dict[str, str], bytes]:
    """Returns the variables and certificates with which these stages reach what the host's pip does."""
    variables = installs.network_settings()
    bundle = variables.pop("PIP_CERT", None) or ssl.get_default_verify_paths().cafile
    for stage in built:
        variables |= stage.variables
        for name in stage.wanted_variables:
            if not os.environ.get(name):
                raise Refused(
                    f"The packages to install name ${{{name}}}, which this environment does not have."
                )
            variables[name] = os.environ[name]
    return variables, Path(bundle).read_bytes() if bundle else b""


def make_debian(archive: Path, problem: str) -> None:
    """For where no base image can be pulled."""
    if not shutil.which("mmdebstrap"):
        raise Refused(f"{problem} Set runtime.base_image to a local image, or install mmdebstrap.")
    command = ["mmdebstrap", "--variant=apt", "--include=python3,python3-venv,ca-certificates", "bookworm"]
    made = subprocess.run([*command, archive], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if made.returncode:
        raise Refused(f"mmdebstrap could not make a base image:\n{made.stderr[-1000:]}")


class BuildLog:
    """Shows a build's output as one bar, and keeps its end for an error."""

    def __init__(self, say: Say, variables: dict[str, str] | None = None) -> None:
        """It shows no token that is in the build's `variables`."""
        self._say, self._downloads, self._unfinished = say, installs.Downloads(), ""
        self._recent: deque[str] = deque(maxlen=10)
        self._hider = Hider(_tokens_in(variables or {}))

    def read(self, piece: str) -> None:
        *lines, self._unfinished = (self._unfinished + _COLOUR.sub("", piece)).split("\n")
        for line in lines:
            if line.strip() and not line.startswith((" + ", " - ", " --->", "Removing intermediate")):
                self._recent.append(f"  {self._hider.hide(line.strip())[:110]}")
                self._downloads.read(line)
                self._say(Step("Building the image", self._downloads.done_bytes, self._downloads.total_bytes))

    def failure(self, last_words: str = "", remedy: str = "") -> Refused:
        lines = ["The image could not be built:", *self._recent, self._hider.hide(last_words)[-200:], remedy]
        return Refused("\n".join(filter(None, lines)))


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


def _packages(config: Config, build: str) -> Stage:
    lock, torch, variables = _read("requirements.lock").decode(), [], {}
    if build == torch_builds.CPU:
        variables[TORCH_VARIABLE], *torch = torch_builds.cpu_arguments(lock, torch_choice.cpu_index(config))
        lock = torch_builds.split(lock)[0]
    elif build != torch_builds.LOCKED:
        lock = torch_builds.split(lock)[0] + _read(torch_builds.CUDA[build].lock).decode()
    files = {name: _read(name) for name in ("installer.lock", "network.sh")}
    files |= {"requirements.lock": lock.encode(), "torch.txt": "\n".join(torch).encode()}
    size = f"about {2 if build == torch_builds.CPU else 7} GB and some minutes"
    announcement = f"Building the image with torch's {build} build, once: {size}. {NETWORK_NOTE}"
    return Stage("packages", files, announcement, variables)


def _extras(pip: list[str], apt: list[str], include: list[str], announcement: str) -> Stage:
    """A wheel or a project's folder is copied in, so a change to it gives a new image."""
    files, lines, notices = {"local/.keep": b""}, [], []
    variables: dict[str, str] = {}
    for number, line in enumerate(pip):
        if local := requirements.local_part(line):
            path, extras = local
            place = f"local/{number}/{path.name if path.is_file() else 'project'}"
            if path.is_file():
                files[place] = path.read_bytes()
            elif path.is_dir():
                copy = snapshot.make(path, set(), include)
                files |= {
                    f"{place}/{name}": each.content for name, each in snapshot.members(copy.content).items()
                }
                notices.append(copy.notice)
            else:
                raise Refused(f"env.pip names {path}, which does not exist.")
            line = f"/opt/build/{place}{extras}"
        lines.append(_without_passwords(line, variables))
    files |= {"apt.txt": "\n".join(apt).encode(), "pip.txt": "\n".join(lines).encode()}
    announcement = "\n".join(filter(None, [f"{announcement} {NETWORK_NOTE}", *notices]))
    return Stage("extras", files, announcement, variables, tuple(requirements.variables_in(pip)))


def _without_passwords(line: str, variables: dict[str, str]) -> str:
    """Moves them into `variables`. A run from an earlier release may have one in a requirement's URL."""
    for password in secret_settings.in_urls(line):
        rest = line.replace(password, "").encode()
        name = f"HARNESS_PASSWORD_{assets.digest({'line': rest}).upper()}"
        variables[name] = password
        line = line.replace(f"{password}@", f"${{{name}}}@")
    return line


def _read(name: str) -> bytes:
    return (assets.DOCKER_DIR / name).read_text().encode()
