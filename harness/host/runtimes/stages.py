"""What goes into an image, whichever program builds it. A tag is a digest of all that went in."""

import os
import re
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.config import requirements, secret_settings
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import extras, installs, torch_builds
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
SCRIPT_REMEDY = (
    "Fix what the script pins, or overrule a package in env.pip and its Python in agent.python. Or run it "
    "in an image of your own, with agent.image. A CUDA build in runtime.torch holds torch to our version."
)
# uv's own variables that say where it fetches another Python, and whether it may.
PYTHON_SOURCES = ("UV_PYTHON_INSTALL_MIRROR", "UV_PYTHON_DOWNLOADS_JSON_URL", "UV_PYTHON_DOWNLOADS")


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
    base: str | None = None  # the image that it is built on, if that is not the stage before


def stages(config: Config, build: str) -> list[Stage]:
    """Returns the stages of this config's image, with that build of torch, from the bottom up.

    Their Dockerfiles lack the first line, which names the image below.
    """
    env = config.env
    wanted = [_packages(build)]
    added = added_to(config, build)
    if added.is_apart:
        wanted.append(_for_script(config, added, wanted[0]))
    elif added.pip or env.apt:
        announcement = "Adding env.pip and env.apt to the image, once."
        wanted.append(_extras(added.pip, env.apt, env.include, announcement))
    if added.requirements and not added.is_apart:
        names = ", ".join(added.requirements)
        announcement = f"Adding what the project requires to the image, once: {names:.200}."
        stage = _extras(added.requirements, [], env.include, announcement)
        wanted.append(replace(stage, remedy=REQUIREMENTS_REMEDY))
    wanted.append(Stage("run", assets.image_files(), "Adding the harness's source to the image."))

    texts = bodies("Dockerfile", labelled="run")
    found = []
    below = config.runtime.base_image
    for stage in wanted:
        found.append(tagged(stage, texts[stage.tag], below))
        below = found[-1].tag
    return found


def added_to(config: Config, build: str) -> extras.Extras:
    """Returns what the config adds to the locked packages, with that build of torch."""
    files = _packages(build).files
    return extras.of(config, b"\n".join([files["requirements.lock"], files["torch.txt"]]).decode())


def packages_tag(config: Config, build: str) -> str:
    """Returns the tag of the first stage, whatever the config adds to it."""
    body = bodies("Dockerfile", labelled="run")["packages"]
    return tagged(_packages(build), body, config.runtime.base_image).tag


def bodies(dockerfile: str, labelled: str) -> dict[str, bytes]:
    """Returns the lines of each stage of a Dockerfile. The stage that is `labelled` names the protocol."""
    found = {name.decode(): body for name, body in _DOCKERFILE_STAGE.findall(read(dockerfile))}
    found[labelled] += f"LABEL {version.IMAGE_LABEL}={version.label()}\n".encode()
    return found


def tagged(stage: Stage, body: bytes, below: str) -> Stage:
    """Returns the stage with its Dockerfile, and with the tag that it has on that image."""
    files = stage.files | {"Dockerfile": body}
    digest = assets.digest(files | {"below": below.encode()})
    return replace(stage, tag=f"{REPOSITORY}:{stage.tag}-{digest[:12]}", files=files)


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
    lock = read("requirements.lock").decode()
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
        lock = without_torch + read(torch_builds.CUDA[build].lock).decode()
    files = {
        "installer.lock": read("installer.lock"),
        "network.sh": read("network.sh"),
        "requirements.lock": lock.encode(),
        "torch.txt": "\n".join(torch).encode(),
    }
    size = f"about {size_gb} GB and some minutes"
    announcement = f"Building the image with torch's {build} build, once: {size}. {NETWORK_NOTE}"
    return Stage("packages", files, announcement, variables)


def _for_script(config: Config, added: extras.Extras, packages: Stage) -> Stage:
    """Returns the stage that installs env.apt, and makes an environment with the script's own versions."""
    lines = [*added.pip, *added.requirements]
    names = ", ".join(map(requirements.shown, lines))
    if added.python:
        names = f"Python {added.python}, {names}".removesuffix(", ")
    announcement = f"Giving the script its own packages, once: {names:.200}."
    stage = _extras(lines, config.env.apt, config.env.include, announcement)
    arguments = [
        f"--target={assets.SCRIPT_VENV}",
        "--requirements=/opt/build/pip.txt",
        f"--python={added.python}",
    ]
    if config.runtime.torch in torch_builds.CUDA:  # Another version would be another build.
        arguments.append("--keep-torch")
    files = {
        "local/script_packages.py": Path(__file__).with_name("script_packages.py").read_bytes(),
        "local/arguments.txt": "\n".join(arguments).encode(),
    }
    variables = packages.variables | stage.variables
    variables |= {name: os.environ[name] for name in PYTHON_SOURCES if os.environ.get(name)}
    return replace(stage, files=stage.files | files, variables=variables, remedy=SCRIPT_REMEDY)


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


def read(name: str) -> bytes:
    return (assets.DOCKER_DIR / name).read_text().encode()
