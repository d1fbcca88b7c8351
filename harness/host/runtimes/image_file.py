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
from harness.host.runtimes import stages, torch_choice
from harness.host.runtimes.stages import BuildLog, Say, Stage
from harness.util import assets, durable

PREFIX = "sif:"  # of such an image's id


def program() -> str:
    if not (found := shutil.which("apptainer") or shutil.which("singularity")):
        raise Refused("Apptainer is not on the PATH. On a cluster, try `module load apptainer`.")
    return found


def cache() -> Path:
    return assets.cache_dir() / "images"


def cached(image_id: str) -> Path:
    return cache() / f"{image_id.removeprefix(PREFIX):.40}.sif"


def is_built(config: Config) -> bool:
    return any(cached(id_of(config, build)).exists() for build in torch_choice.candidates(config))


def ensure(config: Config, say: Say) -> Path:
    """The file in the cache for today's lock and source, which is built if it is missing."""
    build = torch_choice.pick(config, lambda each: cached(id_of(config, each)).exists())
    if not (path := cached(id_of(config, build))).exists():
        with durable.writing(cache()):
            cache().mkdir(parents=True, exist_ok=True)
        with FileLock(cache() / "build.lock"):
            if not path.exists():
                _build(config, build, path, say)
    return path


def labels(path: Path) -> dict[str, str]:
    if not path.exists():
        raise Refused(f"There is no image at {path}. If it has moved, give its place as runtime.image.")
    done = subprocess.run([program(), "--nocolor", "inspect", "--json", path], capture_output=True, text=True)
    found = {} if done.returncode else json.loads(done.stdout)["data"]["attributes"].get("labels", {})
    if "harness.id" not in found:
        why = done.stderr.strip()[-300:] or "it lacks our labels"
        raise Refused(
            f"{path} is no image of the harness's ({why}). Make one with `python -m harness image`."
        )
    return found


def check(path: Path, found: dict[str, str], config: Config) -> None:
    """Refuses a file that does not hold what this config and this harness would put there."""
    build = found["harness.torch"]
    is_auto = config.runtime.torch in ("auto", None) and not config.runtime.cpu_torch
    has_torch = (
        (build != "cpu" or not config.budget.gpus) if is_auto else build in torch_choice.candidates(config)
    )
    problems = {
        "another version of the harness": found["harness.source"] != assets.source_digest(),
        "other env.pip, env.apt or project requirements": found["harness.extras"] != _extras(config),
        f"torch's {build} build": not has_torch,
    }
    if wrong := [problem for problem, holds in problems.items() if holds]:
        raise Refused(
            f"{path} was built with {' and '.join(wrong)}. Build one for this run with "
            "`python -m harness image -o FILE` and the run's own overrides."
        )


def id_of(config: Config, build: str) -> str:
    return PREFIX + stages.stages(config, build)[-1].tag.rpartition("-")[2]


def _extras(config: Config) -> str:
    """By their names alone, since a project may lie at another path on the machine that has the copy."""
    lines = [Path(line).name for line in (*config.env.pip, *(config.env.requirements or ()), *config.env.apt)]
    return assets.digest({"extras": "\n".join(sorted(lines)).encode()})


def _build(config: Config, build: str, path: Path, say: Say) -> None:
    wanted = stages.stages(config, build)
    variables, certificates = stages.network(wanted)
    for stage in wanted[:-1]:
        say(stage.announcement)
    with tempfile.TemporaryDirectory(dir=os.environ.get("APPTAINER_TMPDIR") or cache()) as name:
        folder, steps = Path(name), list[str]()
        for number, stage in enumerate(wanted):
            for inner, content in (stage.files | {"certificates.pem": certificates}).items():
                (file := folder / "context" / str(number) / inner).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            steps += [f"cd /opt/context/{number}", *_as_shell(stage)]
        (folder / "context" / "steps.sh").write_text("\n".join(["set -e", *steps, ""]))
        own = {
            "id": id_of(config, build),
            "source": assets.source_digest(),
            "extras": _extras(config),
            "torch": build,
        }
        definition = ["Bootstrap: localimage", "From: base", "%files", "context /opt/context", "%post"]
        definition += ["sh /opt/context/steps.sh", "rm -rf /opt/context", "chmod -R a+rX /opt", "%labels"]
        definition += [f"harness.{key} {value}" for key, value in own.items()]
        (folder / "image.def").write_text("\n".join([*definition, ""]))
        # As variables, since the definition stays in the image, and a mirror's address may hold a password.
        environment = (
            os.environ | variables | {f"APPTAINERENV_{key}": value for key, value in variables.items()}
        )
        environment |= {"APPTAINER_TMPDIR": name}
        _get_base(config.runtime.base_image, folder, environment, say)
        draft, log = path.with_suffix(".part"), BuildLog(say, variables)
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


def _get_base(base: str, folder: Path, environment: dict[str, str], say: Say) -> None:
    if os.path.exists(base):  # noqa: PTH110
        (folder / "base").symlink_to(Path(base).resolve())
        return
    say(f"Pulling the base image {base}.")
    source = base if "://" in base else f"docker://{base}"
    command = [program(), "build", "--sandbox", "--fix-perms", str(folder / "base"), source]
    pulled = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if pulled.returncode:
        say(f"{base} cannot be pulled. Making a Debian base with mmdebstrap.")
        problem = f"The base image {base} cannot be pulled ({pulled.stderr.strip()[-200:]})."
        stages.make_debian(folder / "base.tar", problem)
        (folder / "base").mkdir()
        subprocess.run(["tar", "-xf", "base.tar", "-C", "base", "--exclude=./dev/*"], cwd=folder, check=True)


def _as_shell(stage: Stage) -> Iterator[str]:
    """Its COPY and RUN lines, for a shell in the folder that has its files."""
    text = stage.files["Dockerfile"].decode().replace("\\\n", "")
    for kind, rest in re.findall(r"^(COPY|RUN) (.*)", text, re.M):
        *sources, target = rest.split()
        if kind == "RUN":
            yield f"sh -c {shlex.quote(rest)}"
        else:
            yield f"mkdir -p {target}"
            yield from (f"cp -r {each}{'' if target.endswith('/') else '/.'} {target}" for each in sources)
