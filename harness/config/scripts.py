"""A script's command line, and whether the script uses harness.job. It reads the code, and runs none."""

import ast
import io
import posixpath
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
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

Read = Callable[[str], bytes | None]  # gives a file of the code by its name, or None if there is none


def command(config: Config) -> list[str]:
    """Returns the script's command, with `{seed}`, `{steps}`, `{env}` and each setting put in."""
    agent = config.agent
    if not isinstance(agent, ScriptConfig):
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
    if agent.path.endswith(".py"):
        return ["python", f"./{agent.path}", *words]
    return [f"./{agent.path}", *words]


def placeholders(agent: ScriptConfig) -> set[str]:
    return {name for word in agent.args for name in _PLACEHOLDER.findall(word)}


def with_code(config: Config) -> Config:
    """Gives a script its default env.code: the current folder, or its own if it lies elsewhere."""
    if not isinstance(config.agent, ScriptConfig) or config.env.code:
        return config
    folder = Path(config.agent.path or "x").expanduser().resolve().parent
    is_here = folder.is_relative_to(Path.cwd().resolve())
    return config.but(env={"code": "." if is_here else str(folder)})


def settle(config: Config, archive: bytes | None) -> Config:
    """Makes a script's paths relative to the archive of its code, and resolves `uses_job`."""
    agent = config.agent
    if not isinstance(agent, ScriptConfig):
        return config
    if not (archive and config.env.code):
        raise Refused(
            "This run was started with plain python, so it has no archive of its code. To go on with "
            f"it, run `python {agent.path}` again with its run.name."
        )
    code = Path(config.env.code)
    path = _name_in_archive(agent.path, code, archive) if agent.path else None
    args = [_portable(word, code) for word in agent.args]
    uses_job = agent.uses_job
    if uses_job is None:
        uses_job = _archive_imports_job(archive, (path,) if path else tuple(args))
    if not uses_job:
        _refuse_what_needs_job(config)
        if not path:
            _refuse_dropped_settings(agent, args)
    return config.but(agent={"path": path, "args": args, "uses_job": uses_job})


def with_uses_job(config: Config) -> Config:
    """Resolves `uses_job` from the folder of the code, since the image depends on it and comes first."""
    agent = config.agent
    if not isinstance(agent, ScriptConfig) or agent.uses_job is not None or not config.env.code:
        return config
    words, read = _in_folder(config)
    return config.but(agent={"uses_job": _imports_job(read, words)})


def named_files(config: Config) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the content of each Python file of env.code that the command names."""
    words, read = _in_folder(config)
    names = [name for word in words for name in (word, *_WORD.findall(word))]
    names += [f"{module.replace('.', '/')}.py" for option, module in pairwise(words) if option == "-m"]
    for name in dict.fromkeys(map(posixpath.normpath, names)):
        content = read(name)
        if content and _is_python(name, content):
            yield name, content


def is_plain(config: Config) -> bool:
    """Says whether the run is of a script that does not use harness.job."""
    return isinstance(config.agent, ScriptConfig) and config.agent.uses_job is False


def unused_keys(config: Config) -> list[str]:
    """Returns the keys that are set, and do not reach a script without harness.job."""
    assert isinstance(config.agent, ScriptConfig)
    given = []
    if config.seed != 0:
        given.append("seed")
    if config.env.id != NO_ENV:
        given.append("env")
    return [name for name in given if name not in placeholders(config.agent)]


def _name_in_archive(given: str, code: Path, archive: bytes) -> str:
    name = posixpath.normpath(given)
    if name in _names(archive):
        return name
    inside = _inside(code, Path(name).expanduser().resolve())
    if inside is None or inside not in _names(archive):
        raise Refused(
            f"agent.path={given} is no file of the archive of {code}. Check its name, env.code, "
            "and whether a .gitignore leaves it out."
        )
    return inside


def _refuse_what_needs_job(config: Config) -> None:
    if config.record.is_on or config.env.own_server:
        raise Refused("record.* and env.server are for run.envs(), and the script does not use harness.job.")
    if config.checkpoint.snapshot_every_steps:
        raise Refused(
            "Snapshots are of the modules that run.track() has, and the script does not use harness.job."
        )


def _refuse_dropped_settings(agent: ScriptConfig, words: list[str]) -> None:
    is_shell = posixpath.basename(words[0]) in SHELLS
    is_inline = is_shell and any(re.fullmatch("-[a-z]*c", word) for word in words)
    unplaced = sorted(agent.settings.keys() - placeholders(agent))
    if is_inline and unplaced:
        raise Refused(
            f"A shell's -c would drop an argument that is added for agent.settings.{unplaced[0]}. Put "
            f"{{{unplaced[0]}}} into the command, where the value belongs."
        )


def _inside(code: Path, path: Path) -> str | None:
    return path.relative_to(code).as_posix() if path.is_relative_to(code) else None


def _portable(word: str, code: Path) -> str:
    """Returns the word for a container, which has its own Python, and the code at another place."""
    if word == sys.executable:
        return "python"
    inside = _inside(code, Path(word)) if Path(word).is_absolute() else None
    return f"./{inside}" if inside else word


@lru_cache(maxsize=4)
def _names(archive: bytes) -> frozenset[str]:
    return frozenset(zipfile.ZipFile(io.BytesIO(archive)).namelist())


def _in_folder(config: Config) -> tuple[tuple[str, ...], Read]:
    """Returns the command's words as they would be in an archive, and the way to read the folder itself."""
    agent = config.agent
    assert isinstance(agent, ScriptConfig)
    code = Path(str(config.env.code)).expanduser().resolve()
    read = partial(_read_folder, code)
    if not agent.path:
        return tuple(_portable(word, code) for word in agent.args), read
    name = posixpath.normpath(agent.path)
    if read(name) is None:
        name = _inside(code, Path(name).expanduser().resolve()) or name
    return (name,), read


def _read_folder(code: Path, name: str) -> bytes | None:
    path = code / name
    with suppress(OSError, ValueError):
        if not (Path(name).is_absolute() or name.startswith("../")) and path.is_file():
            return path.read_bytes() if path.stat().st_size <= MAX_READ_BYTES else b""
    return None


@lru_cache(maxsize=64)
def _archive_imports_job(archive: bytes, words: tuple[str, ...]) -> bool:
    files = zipfile.ZipFile(io.BytesIO(archive))

    def read(name: str) -> bytes | None:
        if name not in _names(archive):
            return None
        return files.read(name) if files.getinfo(name).file_size <= MAX_READ_BYTES else b""

    return _imports_job(read, words)


def _imports_job(read: Read, words: tuple[str, ...]) -> bool:
    """Follows the command to the files that it names, and those to their own imports or words."""
    tried: set[str] = set()
    roots = {"", "src"}
    waiting = []
    for word in words:
        waiting += [word, *_WORD.findall(word), *_imports(word.encode(), "")]
    while waiting:
        word = waiting.pop()
        if any(f"{word}.".startswith(f"{module}.") for module in JOB_MODULES):
            return True
        for name in _files(word, roots) - tried:
            tried.add(name)
            content = read(name)
            if content is None:
                continue
            if _is_python(name, content):
                roots.add(posixpath.dirname(name))
                waiting += _imports(content, posixpath.dirname(name))
            elif name.endswith(".sh") or content.startswith(b"#!"):
                waiting += _WORD.findall(content.decode(errors="replace"))
    return False


def _is_python(name: str, content: bytes) -> bool:
    first_line = content.partition(b"\n")[0]
    return name.endswith(".py") or b"python" in first_line or b"uv run" in first_line


def _files(word: str, roots: set[str]) -> set[str]:
    """Returns the files that a word may name, as a path or as a module."""
    stem = word.replace(".", "/")
    forms = (word, f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py")
    return {posixpath.normpath(posixpath.join(root, form)) for root in roots for form in forms}


def _imports(source: bytes, folder: str) -> Iterator[str]:
    """Yields each name that the source imports, which may be a module."""
    with suppress(RecursionError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = _imported_from(node, folder)
                yield module
                yield from (f"{module}.{alias.name}".lstrip(".") for alias in node.names)


def _imported_from(node: ast.ImportFrom, folder: str) -> str:
    """Returns the module's full name. Each dot of a relative import after the first goes one folder up."""
    package = []
    if node.level:
        parts = folder.split("/")
        package = parts[: max(0, len(parts) - (node.level - 1))]
    return ".".join(filter(None, [*package, node.module]))
