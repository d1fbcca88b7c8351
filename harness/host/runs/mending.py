"""Other code for a run that has begun. Every version is kept, with the step at which it took over."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from harness.config import compose, requirements
from harness.config.schema import Config
from harness.errors import Corrupt, Refused
from harness.storage import inputs, record
from harness.storage.archive import project_files, snapshot
from harness.storage.folder import RunFolder
from harness.storage.record import Mend, Record
from harness.util import durable

Say = Callable[[str], None]


def archive(config: Config, root: Path, say: Say) -> bytes:
    """Returns the archive of env.code, and says what it leaves out. `root` is the folder of the runs."""
    code = Path(str(config.env.code)).expanduser().resolve()
    made = snapshot.make(code, {root, *map(Path, config.env.data)}, config.env.include)
    if made.notice:
        say(made.notice)
    return made.content


def require_included(config: Config) -> None:
    """Raises Refused for an entry of env.include that names nothing in any folder that is copied."""
    packages = map(requirements.local_part, [*config.env.pip, *(config.env.requirements or ())])
    folders = [package[0] for package in packages if package]
    if config.env.code:
        folders.append(Path(config.env.code).expanduser().resolve())
    for pattern in config.env.include:
        if not any(project_files.matches(folder, pattern) for folder in folders):
            raise Refused(
                f"env.include names {pattern}, which is not in env.code. Give a path from the top of that "
                "folder. For a folder elsewhere, use env.data."
            )


def other_code(
    folder: RunFolder, run: Record, config: Config, code: str, say: Say = lambda _: None
) -> bytes | None:
    """Returns that folder as an archive, unless the run already has just that."""
    if not (config.env.code or code):
        return None
    if not code:
        raise Refused("A run cannot do without its code. Name a folder for env.code, or leave that out.")
    if not config.env.code:
        raise Refused("The run was started with no env.code, so it has no code to replace.")
    config = config.but(env={"code": code})
    content = archive(config, folder.root, say)
    require_included(config)
    return None if _sha256(content) == run.provenance.inputs_sha256[folder.code.name] else content


def require_code_for_include(run: Record, config: Config, code: str | None) -> None:
    """Raises Refused if env.include has changed and no archive is made, so that it would do nothing."""
    if code is None and config.env.include != run.config["env"].get("include", []):
        raise Refused(
            "env.include changes the run's copy of its code. Give it to `resume` or `fork` together with "
            f"env.code={config.env.code}."
        )


def amend_but_code(folder: RunFolder, run: Record, typed: Sequence[str]) -> Config:
    """For a command that runs the code which the run has."""
    others, code = compose.without_code(typed)
    config = compose.amend(record.read_config(folder, run), others)
    require_code_for_include(run, config, code)
    if code is not None and other_code(folder, run, config, code):
        raise Refused(
            f"The code in {code} is not what {folder.name} has. Only `resume` takes other code, for one run "
            "at a time, and without --debug."
        )
    return config


def require_related(folder: RunFolder, content: bytes, code: str) -> None:
    if not snapshot.members(content).keys() & snapshot.members(folder.code.read_bytes()).keys():
        raise Refused(
            f"env.code={code} has none of the files that the run's code has. Is it the right folder?"
        )


def adopt(folder: RunFolder, run: Record, content: bytes, step: int) -> None:
    """The record decides, so a kill at any point leaves one version or the other."""
    before, after = run.provenance.inputs_sha256[folder.code.name], _sha256(content)
    inputs.write_code(folder.code_version(before), folder.code.read_bytes())
    inputs.write_code(folder.code_version(after), content)
    run.mended.append(Mend(step=step, before=before, after=after))
    run.provenance.inputs_sha256[folder.code.name] = after
    run.write(folder)
    settle(folder, run)


def settle(folder: RunFolder, run: Record) -> None:
    """Brings code.zip, and a script's files in work/, up to the record."""
    if not run.mended or (folder.code.exists() and _sha256(folder.code.read_bytes()) == run.mended[-1].after):
        return
    old, new = (
        snapshot.members(version(folder, each)) for each in (run.mended[-1].before, run.mended[-1].after)
    )
    for name in (old.keys() | new.keys()) if folder.work.exists() else ():
        with durable.writing(path := folder.work / name):
            if name not in new:
                path.unlink(missing_ok=True)
            elif new[name] != old.get(name):
                path.parent.mkdir(parents=True, exist_ok=True)
                durable.replace(path, new[name].content)
                path.chmod(new[name].mode)
                for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                    compiled.unlink()
    inputs.write_code(folder.code, version(folder, run.mended[-1].after))


def version(folder: RunFolder, sha256: str) -> bytes:
    for path in (folder.code_version(sha256), folder.code):
        with suppress(FileNotFoundError):
            if _sha256(content := path.read_bytes()) == sha256:
                return content
    raise Corrupt(f"{folder.code_version(sha256)}, a version of the run's code, is missing or damaged.")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
