"""The user's code as one archive. The same files always give the same bytes."""

import io
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import Refused
from harness.storage.archive import project_files, secret_files
from harness.storage.archive.project_files import Entry, Project, Reason
from harness.util.secret_values import Hider
from harness.util.units import MIB, show_bytes

MAX_BYTES = 100 * MIB
MAX_FILES = 20_000


@dataclass(frozen=True)
class Member:
    content: bytes
    mode: int


@dataclass(frozen=True)
class Archive:
    folder: Path
    content: bytes
    left_out: dict[str, Reason]

    @property
    def notice(self) -> str:
        """Says what is left out, and is empty if nothing is."""
        if not self.left_out:
            return ""
        heading = (
            f"The copy of {self.folder} leaves out the following. To take a file, add env.include=[FILE]."
        )
        return "\n".join([heading, *project_files.describe(self.left_out)])


def make(
    code: Path, skipped: set[Path], include: Sequence[str] = (), secrets: Hider | None = None
) -> Archive:
    """Archives a folder. `skipped` are folders in it that are not code, and `include` is env.include.

    A file that holds one of the `secrets` is left out too.
    """
    if not code.is_dir():
        raise Refused(f"env.code={code} is not a folder. Name the folder that holds the env's module.")
    try:
        project = Project(code, skipped, include)
        taken, left_out = _select(project)
        files = {}
        for entry in taken:
            member = Member(entry.path.read_bytes(), _mode(project, entry.path))
            is_secret = secret_files.has_secret_content(entry.path, member.content)
            if secrets and secrets.is_in(member.content):
                is_secret = True
            if is_secret and not project.is_included(project.top / entry.name):
                left_out[entry.name] = Reason.SECRET
            else:
                files[entry.name] = member
        return Archive(code, zipped(files), left_out)
    except (OSError, ValueError) as error:
        raise Refused(f"env.code={code} cannot be read: {error}") from error


def take(code: Path, skipped: set[Path]) -> bytes:
    """Returns the archive alone."""
    return make(code, skipped).content


def zipped(files: dict[str, Member]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in files.items():
            header = zipfile.ZipInfo(name)
            header.external_attr = member.mode << 16
            archive.writestr(header, member.content, zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()


def members(content: bytes) -> dict[str, Member]:
    """Returns an archive's files by their names."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {
            header.filename: Member(archive.read(header), _mode_in(header)) for header in archive.infolist()
        }


def holds_private_file(content: bytes) -> bool:
    """Says whether an archive has a file that only its owner could read."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return any(secret_files.is_owner_only(_mode_in(header)) for header in archive.infolist())


def advice(code: Path, archive: bytes, failure: str) -> str:
    """Returns a remedy if the failure names a file or a module of the folder that the env cannot reach."""
    names = zipfile.ZipFile(io.BytesIO(archive)).namelist()
    for missed in re.findall(r"No such file or directory: '([^']+)'|'?(\S+?)'? not found", failure):
        inner = re.sub(r"^.*/(code|work)/", "", "".join(missed))
        if not Path(inner).is_absolute() and (code / inner).exists() and Path(inner).as_posix() not in names:
            return f"{_why_missing(code, inner)} For large files, name their folder in env.data."
    for module in re.findall(r"No module named '([\w.]+)'", failure):
        stem = module.replace(".", "/")
        for ending in (f"{stem}.py", f"{stem}/__init__.py"):
            deeper = [name for name in names if name.endswith(f"/{ending}")]
            if deeper:
                home = code / deeper[0].removesuffix(ending)
                return f" The module is in a subfolder, so set env.code={home}."
            if (code / ending).exists() and ending not in names:
                return _why_missing(code, ending.removesuffix("/__init__.py"))
    return ""


def _why_missing(code: Path, name: str) -> str:
    reason = Project(code, set()).reason_for(name)
    why = f", since it {reason.value}" if reason else ""
    in_git = ", or track it with `git add -f`" if reason is Reason.IGNORED else ""
    return f" {name} is in env.code, but the run's copy leaves it out{why}. Add env.include=[{name}]{in_git}."


def _select(project: Project) -> tuple[list[Entry], dict[str, Reason]]:
    """Returns what to take and what is left out. Ignored files that git tracks are taken if they all fit."""
    left_out: dict[str, Reason] = {}
    tracked: list[Entry] = []

    def usual() -> Iterable[Entry]:
        for entry in project.walk():
            if entry.reason:
                left_out[entry.name] = entry.reason
            elif entry.is_despite_ignore:
                tracked.append(entry)
            else:
                yield entry

    taken = _within_limits(project.top, usual())
    try:
        return _within_limits(project.top, [*taken, *sorted(tracked, key=lambda entry: entry.name)]), left_out
    except Refused:
        return taken, left_out | {entry.name: Reason.IGNORED for entry in tracked}


def _within_limits(code: Path, entries: Iterable[Entry]) -> list[Entry]:
    """Raises Refused as soon as they pass a limit."""
    sizes: dict[Entry, int] = {}
    total_bytes = 0
    for entry in entries:
        sizes[entry] = entry.path.stat().st_size
        total_bytes += sizes[entry]
        if total_bytes > MAX_BYTES or len(sizes) > MAX_FILES:
            largest = max(sizes, key=sizes.__getitem__)
            raise Refused(
                f"env.code={code} is past the archive's limit of {show_bytes(MAX_BYTES)} or {MAX_FILES:,} "
                f"files. Its largest so far is {largest.name}, at {show_bytes(sizes[largest])}. "
                "Name a smaller folder, or list what the env does not need in its .gitignore."
            )
    return list(sizes)


def _mode(project: Project, path: Path) -> int:
    """Keeps only whether a file can be run and whether it is private, so that a umask changes no archive."""
    mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
    return mode & 0o700 if project.is_closed(path) else mode


def _mode_in(header: zipfile.ZipInfo) -> int:
    return header.external_attr >> 16 & 0o777
