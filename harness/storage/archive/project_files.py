"""Which files of a project may be copied out of it, and why the others may not."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path

from harness.errors import Refused
from harness.storage.archive import secret_files
from harness.storage.archive.git_ignore import IgnoreRules
from harness.storage.folder import RunFolder, SweepFolder

MAX_DEPTH = 32
MAX_NAMES_SAID = 8  # for each reason
SKIPPED_NAMES = {".git", ".hg", ".svn", "__pycache__"}
VIRTUAL_ENV_MARKS = ("pyvenv.cfg", "conda-meta")


class Reason(Enum):
    """Why a file is left out, in words that follow "it"."""

    SECRET = "looks like a secret"
    OWNER_ONLY = "is readable only by its owner"
    LINK = "is a link out of the project"
    IGNORED = "is ignored by git"


@dataclass(frozen=True)
class Entry:
    """A file that is taken, or else a file or a whole folder that is left out."""

    name: str  # from the top of the project. A folder's ends with a slash.
    path: Path  # with no link in it
    reason: Reason | None = None
    is_despite_ignore: bool = False  # A rule ignores it, and git tracks it.


class Project:
    """A folder of code. `skipped` are folders that are not code, and `include` is taken in any case."""

    def __init__(self, top: Path, skipped: set[Path], include: Sequence[str] = ()) -> None:
        self.top = top.resolve()
        self._skipped = skipped
        self._rules = IgnoreRules(self.top)
        self._copies_are_closed = secret_files.umask_closes_every_file()
        self._included = {path for pattern in include for path in matches(self.top, pattern)}
        self._above_included = {folder for path in self._included for folder in path.parents}

    def walk(self) -> Iterator[Entry]:
        """Yields all but virtual environments, runs and the like, in the order of their names."""
        return self._walk(self.top, self.top, (), None)

    def reason_for(self, name: str) -> Reason | None:
        """Returns why a file of that name would be left out. It need not exist."""
        shown = self.top
        folder = self.top
        reason = None
        parts = Path(name).parts
        for count, part in enumerate(parts, 1):
            shown = shown / part
            is_folder = count < len(parts) or shown.is_dir()
            reason = self._reason(shown, folder / part, is_folder, reason)
            folder = (folder / part).resolve()
        return reason

    def is_included(self, path: Path) -> bool:
        """Says whether the user has named this very file or folder."""
        return path in self._included

    def is_closed(self, path: Path) -> bool:
        """Says whether a file is closed to others, where a copy of it would be open."""
        return (
            not self._copies_are_closed and path.exists() and secret_files.is_owner_only(path.stat().st_mode)
        )

    @cached_property
    def _is_all_closed(self) -> bool:
        modules = [path for pattern in ("*.py", "*/*.py", "src/*/*.py") for path in self.top.glob(pattern)]
        return secret_files.are_all_owner_only([path.stat().st_mode for path in modules if path.exists()])

    def _walk(
        self, shown: Path, folder: Path, above: tuple[Path, ...], inherited: Reason | None
    ) -> Iterator[Entry]:
        """Yields a folder's entries. `shown` is its path through links, `inherited` why it is left out."""
        if folder in above:
            return  # A link to a folder that holds it.
        if len(above) > MAX_DEPTH:
            raise Refused(f"{shown} is more than {MAX_DEPTH} folders deep in {self.top}.")
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            inner = shown / path.name
            if self._is_skipped(path, is_folder):
                continue
            name = inner.relative_to(self.top).as_posix()
            real = path.resolve() if path.is_symlink() else path
            reason = self._reason(inner, path, is_folder, inherited)
            if not is_folder:
                yield Entry(name, real, reason, self._is_only_tracked(inner, path, inherited))
            elif not reason or inner in self._above_included or self._holds_tracked(path, reason):
                yield from self._walk(inner, real, (*above, folder), reason)
            else:
                yield Entry(f"{name}/", real, reason)

    def _is_skipped(self, path: Path, is_folder: bool) -> bool:
        if path.name in SKIPPED_NAMES:
            return True
        if not is_folder:
            return not path.is_file()
        is_virtual_env = any(_exists(path / mark) for mark in VIRTUAL_ENV_MARKS)
        return is_virtual_env or is_run_folder(path) or path.resolve() in self._skipped

    def _reason(self, shown: Path, path: Path, is_folder: bool, inherited: Reason | None) -> Reason | None:
        """Returns why an entry is left out. It lies at `path`, and is reached under the name `shown`."""
        if self.is_included(shown):
            return None
        if inherited and inherited is not Reason.IGNORED:
            return inherited
        if secret_files.has_secret_name(path, is_folder=is_folder):
            return Reason.SECRET
        is_tracked_file = self._rules.is_tracked(path) and (path.is_symlink() or not is_folder)
        is_exempt = is_tracked_file or self._is_in_included_folder(shown)
        if not is_exempt and (inherited or self._rules.ignore(path, is_folder)):
            return Reason.IGNORED
        if path.is_symlink() and path.exists():
            return self._reason_of_link(path)
        return Reason.OWNER_ONLY if self.is_closed(path) and not self._is_all_closed else None

    def _reason_of_link(self, link: Path) -> Reason | None:
        """Returns why a link is left out. It is followed only to what would be taken anyway."""
        target = link.resolve()
        if not target.is_relative_to(self.top):
            return Reason.LINK
        inner = target.relative_to(self.top)
        return Reason.LINK if SKIPPED_NAMES.intersection(inner.parts) else self.reason_for(str(inner))

    def _is_in_included_folder(self, shown: Path) -> bool:
        """Says whether a folder above is named, which takes what git ignores in it, and no secrets."""
        return bool(self._included) and not self._included.isdisjoint(shown.parents)

    def _holds_tracked(self, folder: Path, reason: Reason) -> bool:
        return reason is Reason.IGNORED and self._rules.is_tracked(folder)

    def _is_only_tracked(self, shown: Path, path: Path, inherited: Reason | None) -> bool:
        if not self._rules.is_tracked(path) or shown in self._included:
            return False
        return bool(inherited) or self._rules.ignore(path, False)


def matches(top: Path, pattern: str) -> list[Path]:
    """Returns the files and folders in a project that an entry of env.include names."""
    path = top / Path(pattern).expanduser()
    if not path.is_relative_to(top) or path == top or ".." in path.parts:
        return []
    return [path] if path.exists() else list(top.glob(path.relative_to(top).as_posix()))


def is_run_folder(path: Path) -> bool:
    """Says whether a folder is a run's or a sweep's."""
    return _exists(RunFolder(path).spare) and (RunFolder(path).exists() or SweepFolder(path).exists())


def describe(left_out: dict[str, Reason]) -> list[str]:
    """Returns a line for each reason, with the names of what it leaves out."""
    lines = []
    for reason in Reason:
        names = [name for name, own in left_out.items() if own is reason]
        more = f" and {len(names) - MAX_NAMES_SAID:,} more" if len(names) > MAX_NAMES_SAID else ""
        if names:
            lines.append(f"  what {reason.value}: {', '.join(names[:MAX_NAMES_SAID])}{more}")
    return lines


def _exists(path: Path) -> bool:
    """Says what `Path.exists` does, and raises nothing inside a folder that is closed to this user."""
    return os.path.exists(path)  # noqa: PTH110
