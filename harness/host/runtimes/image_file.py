"""The image as one file for Apptainer, made by the steps of the same Dockerfile."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import building, own_image, stages, torch_choice
from harness.host.runtimes.building import BuildLog, Say
from harness.host.runtimes.stages import Stage
from harness.util import assets, durable
from harness.worker.protocol import version

PREFIX = "sif:"  # of such an image's id


def program() -> str:
    """Returns the path of Apptainer's command, or raises Refused."""
    found = shutil.which("apptainer") or shutil.which("singularity")
    if not found:
        raise Refused("Apptainer is not on the PATH. On a cluster, try `module load apptainer`.")
    return found


def cache() -> Path:
    return assets.cache_dir() / "images"


def cached(image_id: str) -> Path:
    return cache() / f"{image_id.removeprefix(PREFIX):.40}.sif"


def is_built(config: Config) -> bool:
    return any(cached(id_of(config, build)).exists() for build in torch_choice.candidates(config))


def ensure(config: Config, say: Say) -> Path:
    """Returns the file in the cache for today's lock and source, which is built if it is missing."""
    own_image.refuse_in(config, "in Apptainer")
    build = torch_choice.pick(config, lambda each: cached(id_of(config, each)).exists())
    path = cached(id_of(config, build))
    if path.exists():
        return path
    with durable.writing(cache()):
        cache().mkdir(parents=True, exist_ok=True)
    with building.signs_of_life(say), FileLock(cache() / "build.lock"):
        if not path.exists():
            _build(config, build, path, say)
    return path


def labels(path: Path) -> dict[str, str]:
    """Returns the labels of an image file, or raises Refused if it is none of ours."""
    if not path.exists():
        raise Refused(f"There is no image at {path}. If it has moved, give its place as runtime.image.")
    done = subprocess.run([program(), "--nocolor", "inspect", "--json", path], capture_output=True, text=True)
    found = {}
    if done.returncode == 0:
        found = json.loads(done.stdout)["data"]["attributes"].get("labels", {})
    if "harness.id" not in found:
        why = done.stderr.strip()[-300:] or "it lacks our labels"
        raise Refused(
            f"{path} is no image of the harness's ({why}). Make one with `python -m harness image`."
        )
    return found


def check(path: Path, found: dict[str, str], config: Config) -> None:
    """Refuses a file that does not hold what this config and this harness would put there."""
    build = found["harness.torch"]
    if config.runtime.torch in ("auto", None):
        has_torch = build != "cpu" or not config.budget.gpus
    else:
        has_torch = build in torch_choice.candidates(config)
    wrong = []
    if found["harness.source"] != assets.source_digest():
        wrong.append("another version of the harness")
    if found["harness.extras"] != _extras(config, build):
        wrong.append("other env.pip, env.apt or project requirements")
    if not has_torch:
        wrong.append(f"torch's {build} build")
    if wrong:
        raise Refused(
            f"{path} was built with {' and '.join(wrong)}. Build one for this run with "
            "`python -m harness image -o FILE` and the run's own overrides."
        )


def id_of(config: Config, build: str) -> str:
    return PREFIX + stages.stages(config, build)[-1].tag.rpartition("-")[2]


def _extras(config: Config, build: str) -> str:
    """Returns a digest of the extra packages.

    It covers their names alone, since a project may lie at another path on the machine that has the copy.
    """
    added = stages.added_to(config, build)
    lines = [Path(line).name for line in (*added.pip, *added.requirements, *config.env.apt)]
    if added.is_apart:
        lines.append(f"apart, in Python {added.python}")
    return assets.digest({"extras": "\n".join(sorted(lines)).encode()})


def _build(config: Config, build: str, path: Path, say: Say) -> None:
    wanted = stages.stages(config, build)
    variables, certificates = stages.network(wanted)
    for stage in wanted[:-1]:
        say(stage.announcement)
    with tempfile.TemporaryDirectory(dir=os.environ.get("APPTAINER_TMPDIR") or cache()) as name:
        folder = Path(name)
        _write_context(folder / "context", wanted, certificates)
        (folder / "image.def").write_text(_definition(config, build))
        # As variables, since the definition stays in the image, and a mirror's address may hold a password.
        inside = {f"APPTAINERENV_{key}": value for key, value in variables.items()}
        environment = os.environ | variables | inside | {"APPTAINER_TMPDIR": name}
        _get_base(config.runtime.base_image, folder / "base", environment, say)
        draft = path.with_suffix(".part")
        log = BuildLog(variables)
        with subprocess.Popen(
            [program(), "build", "--force", draft, "image.def"],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as builder:
            for line in builder.stdout or ():
                log.read(line)
        if builder.returncode:
            raise log.failure(remedy=wanted[-2].remedy)
        durable.sync_file(draft)
        durable.rename(draft, path)


def _write_context(context: Path, wanted: list[Stage], certificates: bytes) -> None:
    """Writes a folder with the files of each stage, and steps.sh, which builds them in turn."""
    steps = ["set -e"]
    for number, stage in enumerate(wanted):
        files = stage.files | {"certificates.pem": certificates}
        for name, content in files.items():
            file = context / str(number) / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        steps.append(f"cd /opt/context/{number}")
        steps.extend(_as_shell(stage))
    (context / "steps.sh").write_text("\n".join(steps) + "\n")


def _definition(config: Config, build: str) -> str:
    lines = [
        "Bootstrap: localimage",
        "From: base",
        "%files",
        "context /opt/context",
        "%post",
        "sh /opt/context/steps.sh",
        "rm -rf /opt/context",
        "chmod -R a+rX /opt",
        "%labels",
        f"harness.id {id_of(config, build)}",
        f"harness.source {assets.source_digest()}",
        f"harness.extras {_extras(config, build)}",
        f"harness.torch {build}",
        f"{version.IMAGE_LABEL} {version.label()}",
    ]
    return "\n".join(lines) + "\n"


def _get_base(base: str, target: Path, environment: dict[str, str], say: Say) -> None:
    """Puts the base at `target`: a link to a local file or folder, or else what is pulled."""
    if os.path.exists(base):  # noqa: PTH110
        target.symlink_to(Path(base).resolve())
        return
    say(f"Pulling the base image {base}.")
    source = base if "://" in base else f"docker://{base}"
    command = [program(), "build", "--sandbox", "--fix-perms", str(target), source]
    pulled = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if pulled.returncode:
        building.stand_in_for_base(base, pulled.stderr.strip()[-200:], f"--folder={target}", say)


def _as_shell(stage: Stage) -> Iterator[str]:
    """Yields a stage's COPY and RUN lines as commands, for a shell in the folder that has its files."""
    text = stage.files["Dockerfile"].decode().replace("\\\n", "")
    for kind, rest in re.findall(r"^(COPY|RUN) (.*)", text, re.M):
        *sources, target = rest.split()
        if kind == "RUN":
            yield f"sh -c {shlex.quote(rest)}"
        else:
            yield f"mkdir -p {target}"
            contents = "" if target.endswith("/") else "/."
            for source in sources:
                yield f"cp -r {source}{contents} {target}"
