"""YAML files that people have written or edited. A fault is named with its line."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness.errors import Refused
from harness.util.units import MIB

MAX_BYTES = MIB
MAX_DEPTH = 32
_NO_BREAK_SPACE = re.compile(rb"^ *(?:[\w.]+:|-)?\xc2\xa0", re.M)  # in an indent, or after a key or a dash


@dataclass(frozen=True)
class WholeConfig:
    """A file that stands in place of the defaults, as `storage.configs.read_whole` gives it."""

    path: Path
    values: dict[str, Any]


def read_bytes(path: Path) -> bytes:
    """Returns enough of a file to tell whether it is too large."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def read_text(path: Path) -> str:
    """Returns the text of a file that `load` would take."""
    try:
        content = read_bytes(path)
        text = content.decode("utf-8-sig")
        load(content)
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refused(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    except Refused as error:
        raise Refused(f"{path}: {error}") from error
    return text


def load(content: bytes, bounded_loader: type[yaml.SafeLoader] | None = None) -> Any:
    """Returns the values of a YAML file, or raises Refused.

    Aliases are taken only with a loader that itself limits what they expand to.
    """
    if len(content) > MAX_BYTES:
        raise Refused("It is larger than 1 MiB.")
    odd = _NO_BREAK_SPACE.search(content)
    if odd:
        line = content.count(b"\n", 0, odd.end()) + 1
        raise Refused(f"At line {line} is a no-break space, as from a web page. Type a plain space there.")
    try:
        _refuse_nesting_and_aliases(content, takes_aliases=bool(bounded_loader))
        return yaml.load(content, bounded_loader or _Loader)
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        problem = error.problem
        if "'\\t'" in str(problem):
            problem = "there is a tab, and YAML takes only spaces"
        raise Refused(f"At line {error.problem_mark.line + 1}, {problem}.") from error
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise Refused(f"At line {line} is a character that YAML cannot hold. Save it as UTF-8.") from error
    except ValueError as error:
        raise Refused(f"It has a value that cannot be read: {error}.") from error


def with_numbers_as_typed(values: Any, text: str, paths: Iterable[list[str]]) -> Any:
    """Puts the typed text back at these paths. YAML makes 14,400 of `4:00:00`, and 83 of `0123`."""
    all_typed = yaml.load(text, yaml.BaseLoader)
    for *sections, key in paths:
        read = values
        typed = all_typed
        with suppress(KeyError, TypeError):
            for name in sections:
                read = read[name]
                typed = typed[name]
            if type(read[key]) in (int, float):
                read[key] = typed[key]
    return values


def _refuse_nesting_and_aliases(content: bytes, *, takes_aliases: bool) -> None:
    """Guards against a small file that would take endless time or memory to load."""
    depth = 0
    for event in yaml.parse(content):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH or (isinstance(event, yaml.AliasEvent) and not takes_aliases):
            assert event.start_mark
            what = f"over {MAX_DEPTH} levels of nesting" if depth > MAX_DEPTH else "an alias"
            raise Refused(f"At line {event.start_mark.line + 1} it has {what}, which a config may not.")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Refuses a key that is set twice, where PyYAML would let the later one win in silence."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set again", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
