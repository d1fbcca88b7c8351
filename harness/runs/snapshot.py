"""The user's env code as one archive. The same files always give the same bytes."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from harness.errors import Refused
from harness.runs.folder import RunFolder, SweepFolder
from harness.units import MIB, show_bytes

MAX_BYTES = 100 * MIB
MAX_FILES = 20_000
MAX_DEPTH = 32
SKIPPED_FOLDERS = {".git", ".hg", ".svn", "__pycache__"}
VIRTUAL_ENV_MARKS = ("pyvenv.cfg", "conda-meta")

Rules = list[tuple[Path, GitIgnoreSpec]]


def take(code: Path, left_out: set[Path]) -> bytes:
    if not code.is_dir():
        raise Refused(f"env.code={code} is not a folder. Name the folder that holds the env's module.")
    content = io.BytesIO()
    try:
        with zipfile.ZipFile(content, "w") as archive:
            for path in _within_limits(code, _walk(code, _inherited_rules(code), (), left_out)):
                member = zipfile.ZipInfo(path.relative_to(code).as_posix())
                member.external_attr = (0o755 if path.stat().st_mode & 0o100 else 0o644) << 16
                archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    except (OSError, ValueError) as error:
        raise Refused(f"env.code={code} cannot be read: {error}") from error
    return content.getvalue()


def _within_limits(code: Path, paths: Iterator[Path]) -> list[Path]:
    sizes, total = {}, 0
    for path in paths:
        sizes[path] = path.stat().st_size
        total += sizes[path]
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            largest = max(sizes, key=sizes.__getitem__)
            raise Refused(
                f"env.code={code} is past the snapshot's limit of {show_bytes(MAX_BYTES)} or {MAX_FILES:,} "
                f"files. Its largest so far is {largest.relative_to(code)}, at {show_bytes(sizes[largest])}. "
                "Name a smaller folder, or list what the env does not need in its .gitignore."
            )
    return list(sizes)


def _walk(folder: Path, rules: Rules, above: tuple[Path, ...], left_out: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return  # A link to a folder that holds it.
    if len(above) > MAX_DEPTH:
        raise Refused(f"{folder} is more than {MAX_DEPTH} folders deep in env.code.")
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_left_out(path, left_out):
            yield from _walk(path, rules, (*above, real), left_out)


def _is_left_out(folder: Path, left_out: set[Path]) -> bool:
    is_virtual_env = any((folder / mark).exists() for mark in VIRTUAL_ENV_MARKS)
    is_run = any(each.exists() and each.spare.is_dir() for each in (RunFolder(folder), SweepFolder(folder)))
    return folder.name in SKIPPED_FOLDERS or is_virtual_env or is_run or folder.resolve() in left_out


def _is_ignored(path: Path, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        name = path.relative_to(base).as_posix() + ("/" if path.is_dir() else "")
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def _rules_in(folder: Path) -> Rules:
    if not (path := folder / ".gitignore").is_file():
        return []
    lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(lines))]


def _inherited_rules(code: Path) -> Rules:
    """From the top of the repository down. A rule that ignores all of `code` does not apply to it."""
    rules: Rules = []
    for folder in (code, *code.parents):
        if folder != code:
            rules = [rule for rule in _rules_in(folder) if not _is_ignored(code, [rule])] + rules
        if (folder / ".git").exists():
            return rules
    return []
