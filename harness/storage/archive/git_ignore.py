"""Git's ignore rules, which also hold in a folder that is no repository or on a machine that has no git."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

ANY_FOLDERS = None  # `**`, among the parts of a rule
ANY_MODULE = "\x01.py"  # a file name that no rule can mean in particular
_Part = re.Pattern[str] | None


@dataclass(frozen=True)
class Rule:
    """One line of an ignore file. It is about a path itself, and never about the folders that hold it."""

    base: Path
    parts: tuple[_Part, ...]
    ignores: bool  # False for a line that begins with `!`
    is_for_folders: bool

    def matches(self, path: Path, is_folder: bool) -> bool:
        if self.is_for_folders and not is_folder:
            return False
        last = self.parts[-1]
        if last and not last.search(path.name):
            return False
        return _parts_match(self.parts, path.parts[len(self.base.parts) :])


class IgnoreRules:
    """The rules for everything in one folder, from it, from below it and from the repository around it."""

    def __init__(self, top: Path) -> None:
        self._ignores_case = _git(top, "config", "--bool", "core.ignoreCase") == "true"
        self._top = top
        self._by_folder: dict[Path, list[Rule]] = {}
        self._tracked = _tracked_in(top)

    def ignore(self, path: Path, is_folder: bool) -> bool:
        """Says whether a rule names this path. The caller has asked about the folders above it."""
        return _verdict(self._rules_in(path.parent), path, is_folder)

    def is_tracked(self, path: Path) -> bool:
        """Says whether git tracks this file, or a file in this folder. No rule applies to such a file."""
        return path in self._tracked

    def _rules_in(self, folder: Path) -> list[Rule]:
        """Returns them in rising order of precedence."""
        if folder not in self._by_folder:
            if folder == self._top:
                rules = self._inherited()
            elif (folder / ".git").exists():
                rules = self._rules_in(folder.parent) + self._of_repository(folder)
                self._tracked |= _tracked_in(folder)
            else:
                rules = self._rules_in(folder.parent)
            self._by_folder[folder] = rules + self._read(folder / ".gitignore", folder)
        return self._by_folder[folder]

    def _inherited(self) -> list[Rule]:
        """Returns the rules from outside the top folder, less those that would ignore all of it."""
        upwards = [self._top, *self._top.parents]
        repository = next((folder for folder in upwards if (folder / ".git").exists()), self._top)
        rules = self._of_repository(repository)
        for folder in reversed(upwards[1 : upwards.index(repository) + 1]):
            rules += self._read(folder / ".gitignore", folder)
        is_ignored = any(_verdict(rules, folder, True) for folder in upwards[: upwards.index(repository)])
        if is_ignored or _verdict(rules, self._top / ANY_MODULE, False):
            return [rule for rule in rules if not rule.matches(self._top / ANY_MODULE, False)]
        return rules

    def _of_repository(self, repository: Path) -> list[Rule]:
        """Returns the rules of core.excludesFile and of the repository's info/exclude."""
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        users = _git(repository, "config", "--path", "core.excludesFile") or config_home / "git" / "ignore"
        own = _git(repository, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
        return self._read(repository / users, repository) + self._read(repository / own, repository)

    def _read(self, path: Path, base: Path) -> list[Rule]:
        if not path.is_file():
            return []
        lines = path.read_text("utf-8-sig", "surrogateescape").split("\n")
        rules = (_parse(line, base, self._ignores_case) for line in lines)
        return [rule for rule in rules if rule]


def _verdict(rules: list[Rule], path: Path, is_folder: bool) -> bool:
    for rule in reversed(rules):
        if rule.matches(path, is_folder):
            return rule.ignores
    return False


def _parse(line: str, base: Path, ignores_case: bool) -> Rule | None:
    """Returns None for a blank line, a comment, and a pattern that git would never match."""
    line = re.sub(r"(?<!\\) +$", "", line)
    pattern = line.removeprefix("!").removesuffix("/")
    if line.startswith("#") or not pattern.strip("/"):
        return None
    names = pattern.removeprefix("/").split("/")
    if "/" not in pattern:
        names = ["**", *names]
    if names[-1] == "**":
        names.append("*")
    try:
        parts = tuple(ANY_FOLDERS if name == "**" else _glob(name, ignores_case) for name in names)
    except ValueError:
        return None
    return Rule(base, parts, ignores=not line.startswith("!"), is_for_folders=line.endswith("/"))


def _glob(name: str, ignores_case: bool) -> re.Pattern[str]:
    """Returns the expression for one part of a pattern."""
    (pattern,) = GitIgnoreSpec.from_lines([f"/{name}"]).patterns
    if not pattern.regex:
        raise ValueError(f"{name} is no pattern")
    return re.compile(pattern.regex.pattern, re.IGNORECASE if ignores_case else re.NOFLAG)


def _parts_match(parts: tuple[_Part, ...], names: tuple[str, ...]) -> bool:
    if not parts:
        return not names
    first = parts[0]
    rest = parts[1:]
    if first is ANY_FOLDERS:
        return any(_parts_match(rest, names[skipped:]) for skipped in range(len(names) + 1))
    return bool(names and first.search(names[0])) and _parts_match(rest, names[1:])


def _tracked_in(folder: Path) -> set[Path]:
    """Returns the files that git tracks in a folder, with the folders that hold them."""
    tracked: set[Path] = set()
    for name in filter(None, _git(folder, "ls-files", "-z", "--cached").split("\0")):
        path = folder / name
        while path != folder and path not in tracked:
            tracked.add(path)
            path = path.parent
    return tracked


def _git(folder: Path, *arguments: str) -> str:
    """Returns git's answer, which is empty if there is no git or no repository."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return os.fsdecode(done.stdout).removesuffix("\n")
    return ""
