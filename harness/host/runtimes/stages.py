"""What goes into an image, whichever program builds it. A tag is a digest of all that went in."""

import os
import re
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.config import requirements, secret_settings
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import installs, torch_builds
from harness.storage.archive import code_archive
from harness.util import assets
from harness.worker.protocol import version

REPOSITORY = "rl-harness"
TORCH_VARIABLE = "TORCH_SOURCE"  # uv's option that says where a CPU-only torch is
NETWORK_NOTE = "Only building the image uses the network."
_DOCKERFILE_STAGE = re.compile(rb"^FROM \S+ AS (\w+)\n(.*?)(?=^#[^\n]*\nFROM |\Z)", re.S | re.M)
REQUIREMENTS_REMEDY = (
    "If the project's own requirements are at fault, fix them, or name what the env needs in env.pip and "
    "set env.requirements=false."
)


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
    """Returns the stages of this config's image, with that build of torch, from the bottom up.

    Their Dockerfiles lack the first line, which names the image below.
    """
    env = config.env
    wanted = [_packages(build)]
    if env.pip or env.apt:
        announcement = "Adding env.pip and env.apt to the image, once."
        wanted.append(_extras(env.pip, env.apt, env.include, announcement))
    if env.requirements:
        names = ", ".join(env.requirements)
        announcement = f"Adding what the project requires to the image, once: {names:.200}."
        stage = _extras(env.requirements, [], env.include, announcement)
        wanted.append(replace(stage, remedy=REQUIREMENTS_REMEDY))
    wanted.append(Stage("run", assets.source_files(), "Adding the harness's source to the image."))

    bodies = dict(_DOCKERFILE_STAGE.findall(_read("Dockerfile")))
    bodies[b"run"] += f"LABEL {version.IMAGE_LABEL}={version.label()}\n".encode()
    tagged = []
    below = config.runtime.base_image
    for stage in wanted:
        files = stage.files | {"Dockerfile": bodies[stage.tag.encode()]}
        digest = assets.digest(files | {"below": below.encode()})
        tag = f"{REPOSITORY}:{stage.tag}-{digest[:12]}"
        tagged.append(replace(stage, tag=tag, files=files))
        below = tag
    return tagged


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


def _packages(build: str) -> Stage:
    lock = _read("requirements.lock").decode()
    without_torch, _ = torch_builds.split(lock)
    torch: list[str] = []
    variables = {}
    size_gb = 7
    if build == torch_builds.CPU:
        source, *torch = torch_builds.cpu_arguments(lock, torch_builds.mirror())
        variables[TORCH_VARIABLE] = source
        lock = without_torch
        size_gb = 2
    elif build != torch_builds.LOCKED:
        lock = without_torch + _read(torch_builds.CUDA[build].lock).decode()
    files = {
        "installer.lock": _read("installer.lock"),
        "network.sh": _read("network.sh"),
        "requirements.lock": lock.encode(),
        "torch.txt": "\n".join(torch).encode(),
    }
    size = f"about {size_gb} GB and some minutes"
    announcement = f"Building the image with torch's {build} build, once: {size}. {NETWORK_NOTE}"
    return Stage("packages", files, announcement, variables)


def _extras(pip: list[str], apt: list[str], include: list[str], announcement: str) -> Stage:
    """Returns a stage that installs these packages.

    A wheel or a project's folder is copied in, so a change to it gives a new image.
    """
    files = {"local/.keep": b""}
    lines = []
    notices = []
    variables: dict[str, str] = {}
    for number, line in enumerate(pip):
        local = requirements.local_part(line)
        if local:
            path, extras = local
            place = f"local/{number}/{path.name if path.is_file() else 'project'}"
            if path.is_file():
                files[place] = path.read_bytes()
            elif path.is_dir():
                copy = code_archive.make(path, set(), include)
                for name, member in code_archive.members(copy.content).items():
                    files[f"{place}/{name}"] = member.content
                notices.append(copy.notice)
            else:
                raise Refused(f"env.pip names {path}, which does not exist.")
            line = f"/opt/build/{place}{extras}"
        lines.append(_without_passwords(line, variables))
    files |= {"apt.txt": "\n".join(apt).encode(), "pip.txt": "\n".join(lines).encode()}
    announcement = "\n".join(filter(None, [f"{announcement} {NETWORK_NOTE}", *notices]))
    return Stage("extras", files, announcement, variables, tuple(requirements.variables_in(pip)))


def _without_passwords(line: str, variables: dict[str, str]) -> str:
    """Returns the line with a variable in place of each password, and adds those to `variables`.

    A run from an earlier release may have a password in a requirement's URL.
    """
    for password in secret_settings.in_urls(line):
        rest = line.replace(password, "").encode()
        name = f"HARNESS_PASSWORD_{assets.digest({'line': rest}).upper()}"
        variables[name] = password
        line = line.replace(f"{password}@", f"${{{name}}}@")
    return line


def _read(name: str) -> bytes:
    return (assets.DOCKER_DIR / name).read_text().encode()
