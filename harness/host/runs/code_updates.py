"""Code updates for a run that has begun. Every version is kept, with the step at which it took over."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress

from harness.config import compose
from harness.config.schema import Config
from harness.errors import Corrupt, Refused
from harness.host.plan import gathering
from harness.storage import inputs, record
from harness.storage.archive import code_archive
from harness.storage.folder import RunFolder
from harness.storage.record import CodeUpdate, Record
from harness.util import durable

Say = Callable[[str], None]


def other_code(
    folder: RunFolder, run: Record, config: Config, code: str, say: Say = lambda _: None
) -> bytes | None:
    """Returns the folder `code` as an archive, unless the run already has just that."""
    if not (config.env.code or code):
        return None
    if not code:
        raise Refused("A run cannot do without its code. Name a folder for env.code, or leave that out.")
    if not config.env.code:
        raise Refused("The run was started with no env.code, so it has no code to replace.")
    config = config.but(env={"code": code})
    content = gathering.archive(config, folder.root, say)
    gathering.require_included(config)
    if _sha256(content) == run.provenance.inputs_sha256[folder.code.name]:
        return None
    return content


def require_code_for_include(run: Record, config: Config, code: str | None) -> None:
    """Raises Refused if env.include has changed and no archive is made, so that it would do nothing."""
    if code is None and config.env.include != run.config["env"]["include"]:
        raise Refused(
            "env.include changes the run's copy of its code. Give it to `resume` or `fork` together with "
            f"env.code={config.env.code}."
        )


def amend_but_code(folder: RunFolder, run: Record, typed: Sequence[str]) -> Config:
    """Returns the run's config with the overrides, for a command that takes no code update."""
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
    """Raises Refused if the new archive shares no file name with the run's."""
    new_names = code_archive.members(content).keys()
    old_names = code_archive.members(folder.code.read_bytes()).keys()
    if new_names.isdisjoint(old_names):
        raise Refused(
            f"env.code={code} has none of the files that the run's code has. Is it the right folder?"
        )


def adopt(folder: RunFolder, run: Record, content: bytes, step: int) -> None:
    """Makes this archive the run's code. The record decides, so a kill leaves one version or the other."""
    before = run.provenance.inputs_sha256[folder.code.name]
    after = _sha256(content)
    inputs.write_code(folder.code_version(before), folder.code.read_bytes())
    inputs.write_code(folder.code_version(after), content)
    run.mended.append(CodeUpdate(step=step, before=before, after=after))
    run.provenance.inputs_sha256[folder.code.name] = after
    run.write(folder)
    settle(folder, run)


def settle(folder: RunFolder, run: Record) -> None:
    """Brings code.zip, and a script's files in work/, up to the record."""
    if not run.mended:
        return
    update = run.mended[-1]
    if folder.code.exists() and _sha256(folder.code.read_bytes()) == update.after:
        return
    old_archive = version(folder, update.before)
    new_archive = version(folder, update.after)
    if folder.work.exists():
        _update_work_folder(folder, old_archive, new_archive)
    inputs.write_code(folder.code, new_archive)


def version(folder: RunFolder, sha256: str) -> bytes:
    """Returns the archive that has this checksum, of all that the run has had."""
    for path in (folder.code_version(sha256), folder.code):
        with suppress(FileNotFoundError):
            content = path.read_bytes()
            if _sha256(content) == sha256:
                return content
    raise Corrupt(f"{folder.code_version(sha256)}, a version of the run's code, is missing or damaged.")


def _update_work_folder(folder: RunFolder, old_archive: bytes, new_archive: bytes) -> None:
    """Changes only the files that differ between the archives, so a script keeps what it has written."""
    old = code_archive.members(old_archive)
    new = code_archive.members(new_archive)
    for name in old.keys() | new.keys():
        path = folder.work / name
        with durable.writing(path):
            if name not in new:
                path.unlink(missing_ok=True)
            elif new[name] != old.get(name):
                path.parent.mkdir(parents=True, exist_ok=True)
                durable.replace(path, new[name].content)
                path.chmod(new[name].mode)
                for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                    compiled.unlink()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
