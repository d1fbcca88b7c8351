"""A script's command line, and whether the script uses harness.job. Pure, given the snapshot."""

import ast
import io
import posixpath
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from harness.config.agents import ScriptConfig, as_word
from harness.config.schema import NO_ENV, Config
from harness.errors import Refused
from harness.util.units import MIB

JOB_MODULES = ("harness.job", "harness.sb3")
SHELLS = ("sh", "bash", "dash", "zsh")
MAX_READ_BYTES = 2 * MIB
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_WORD = re.compile(r"[\w./-]+")


def command(config: Config) -> list[str]:
    """`{seed}`, `{steps}`, `{env}` and a setting's `{name}` stand for their values. Other braces stay."""
    if not isinstance(agent := config.agent, ScriptConfig):
        return []
    values = {"seed": config.seed, "steps": config.train.steps, "env": config.env.id} | agent.settings
    words = [_PLACEHOLDER.sub(lambda m: as_word(values.get(m[1], m[0])), word) for word in agent.args]
    if not agent.uses_job:
        words += [
            f"--{name}={as_word(value)}"
            for name, value in agent.settings.items()
            if name not in placeholders(agent)
        ]
    if not agent.path:
        return words
    return [*["python"] * agent.path.endswith(".py"), f"./{agent.path}", *words]


def placeholders(agent: ScriptConfig) -> set[str]:
    return {name for word in agent.args for name in _PLACEHOLDER.findall(word)}


def with_code(config: Config) -> Config:
    """A script's code is the current folder by default, or its own folder if it lies elsewhere."""
    if not isinstance(config.agent, ScriptConfig) or config.env.code:
        return config
    folder = Path(config.agent.path or "x").expanduser().resolve().parent
    return config.but(env={"code": "." if folder.is_relative_to(Path.cwd().resolve()) else str(folder)})


def settle(config: Config, snapshot: bytes | None) -> Config:
    """Makes its paths relative to the snapshot, and resolves `uses_job`."""
    if not isinstance(agent := config.agent, ScriptConfig):
        return config
    if not (snapshot and config.env.code):
        raise Refused(
            "This run was started with plain python, so it has no snapshot of its code. To go on with "
            f"it, run `python {agent.path}` again with its run.name."
        )
    code, path = Path(config.env.code), agent.path
    if path and (path := posixpath.normpath(path)) not in (names := _names(snapshot)):
        path = _inside(code, Path(path).expanduser().resolve())
        if path not in names:
            raise Refused(
                f"agent.path={agent.path} is no file of the snapshot of {code}. Check its name, env.code, "
                "and whether a .gitignore leaves it out."
            )
    args = [_portable(word, code) for word in agent.args]
    uses_job = agent.uses_job
    if uses_job is None:
        uses_job = _imports_job(snapshot, (path,) if path else tuple(args))
    if not uses_job and (config.record.is_on or config.env.own_server):
        raise Refused("record.* and env.server are for run.envs(), and the script does not use harness.job.")
    if not uses_job and config.checkpoint.snapshot_every_steps:
        raise Refused(
            "Snapshots are of the modules that run.track() has, and the script does not use harness.job."
        )
    is_inline = (
        not path
        and posixpath.basename(args[0]) in SHELLS
        and any(re.fullmatch("-[a-z]*c", each) for each in args)
    )
    if is_inline and not uses_job and (unplaced := sorted(agent.settings.keys() - placeholders(agent))):
        raise Refused(
            f"A shell's -c would drop an argument that is added for agent.settings.{unplaced[0]}. Put "
            f"{{{unplaced[0]}}} into the command, where the value belongs."
        )
    return config.but(agent={"path": path, "args": args, "uses_job": uses_job})


def unused_keys(config: Config) -> list[str]:
    """Those that are set and do not reach a script without harness.job."""
    assert isinstance(config.agent, ScriptConfig)
    is_set = {"seed": config.seed != 0, "env": config.env.id != NO_ENV}
    return [name for name in is_set if is_set[name] and name not in placeholders(config.agent)]


def _inside(code: Path, path: Path) -> str | None:
    return path.relative_to(code).as_posix() if path.is_relative_to(code) else None


def _portable(word: str, code: Path) -> str:
    """A container has its own Python, and the code at another place."""
    if word == sys.executable:
        return "python"
    inside = _inside(code, Path(word)) if Path(word).is_absolute() else None
    return f"./{inside}" if inside else word


@lru_cache(maxsize=4)
def _names(snapshot: bytes) -> frozenset[str]:
    return frozenset(zipfile.ZipFile(io.BytesIO(snapshot)).namelist())


@lru_cache(maxsize=64)
def _imports_job(snapshot: bytes, words: tuple[str, ...]) -> bool:
    """Follows the command to the files that it names, and those to their own imports or words."""
    archive, names = zipfile.ZipFile(io.BytesIO(snapshot)), _names(snapshot)
    roots, seen = {"", "src"}, set[str]()
    waiting = [each for word in words for each in (word, *_WORD.findall(word), *_imports(word.encode(), ""))]
    while waiting:
        if any(f"{waiting[-1]}.".startswith(f"{module}.") for module in JOB_MODULES):
            return True
        for name in _files(waiting.pop(), roots) & names - seen:
            seen.add(name)
            content = archive.read(name) if archive.getinfo(name).file_size <= MAX_READ_BYTES else b""
            if name.endswith(".py") or b"python" in content.partition(b"\n")[0]:
                roots.add(posixpath.dirname(name))
                waiting += _imports(content, posixpath.dirname(name))
            elif name.endswith(".sh") or content.startswith(b"#!"):
                waiting += _WORD.findall(content.decode(errors="replace"))
    return False


def _files(word: str, roots: set[str]) -> set[str]:
    """What a word may name, as a path or as a module."""
    stem = word.replace(".", "/")
    forms = (word, f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py")
    return {posixpath.normpath(posixpath.join(root, form)) for root in roots for form in forms}


def _imports(source: bytes, folder: str) -> Iterator[str]:
    with suppress(RecursionError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = folder.split("/")[: 1 - node.level or None] if node.level else []
                module = ".".join(filter(None, [*above, node.module]))
                yield from (module, *(f"{module}.{alias.name}".lstrip(".") for alias in node.names))
