"""Stores each traced program, and finds it again in a later process whose code and state are the same.

A program's file names the code that had run by the time of its trace. A later process looks for that code in
what its own function reaches, searches the state by the same names, and compares the digests.
"""

import json
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any

from harness.compiler import encoding, fingerprints, places, store
from harness.compiler.encoding import NotStored
from harness.compiler.places import Search
from harness.compiler.programs import Blueprint
from harness.compiler.sources import Code, NotCompiled
from harness.compiler.store import Store

Roots = dict[str, Any]
Pieces = dict[str, tuple[CodeType, dict[str, Any]]]  # code with its globals, by its digest


@dataclass(frozen=True)
class Header:
    """When a stored program holds."""

    code: list[str]
    paths: list[str]  # of each piece of code, as the program's messages have them
    followed: list[str]
    files: dict[str, str]
    state: str


@dataclass
class Match:
    """A stored program that was traced in the present state. Its guards may still fail."""

    header: Header
    body: bytes
    run: Code
    search: Search
    description: tuple[tuple[str, Hashable], ...]

    @property
    def followed(self) -> set[str]:
        return set(self.header.followed)

    def blueprint(self) -> Blueprint | None:
        try:
            blueprint = encoding.decode(self.body)
        except NotStored:
            return None
        if not blueprint.fits(self.search):
            return None
        paths = dict(zip(self.header.paths, [code.co_filename for code in self.run], strict=True))
        for old, new in paths.items():
            faults = [(error, text.replace(f" {old}:", f" {new}:")) for error, text in blueprint.faults]
            blueprint = replace(blueprint, faults=faults)
        return blueprint


@dataclass
class Draft:
    """A program's file, which is written once the program has passed its check."""

    store: Store
    topic: str
    content: bytes

    def write(self) -> None:
        self.store.write(self.topic, self.content)


class Programs:
    """The stored programs of one function."""

    def __init__(self) -> None:
        self._read: dict[tuple[Store, str], list[tuple[Header, bytes]]] = {}
        self._has_explained = False

    def matching(
        self, function: Callable[..., Any], signature: Hashable, roots: Roots, wide: Search
    ) -> Iterator[Match]:
        """Yields the programs that earlier processes have traced in this state, with the newest first."""
        current = store.current()
        if not current:
            return
        try:
            topic = _topic(function, signature)
        except NotStored:
            return
        if (current, topic) not in self._read:
            self._read[current, topic] = list(_for_these_files(current.read(topic)))
        states: dict[Hashable, Any] = {}  # Most programs of a function were traced with the same code.
        for header, body in self._read[current, topic]:
            key = tuple(header.code), tuple(header.followed)
            if key not in states:
                states[key] = _present_state(header, roots, wide)
            if states[key] and states[key][0] == header.state:
                yield Match(header, body, *states[key][1:])

    def draft(
        self,
        function: Callable[..., Any],
        signature: Hashable,
        roots: Roots,
        run: Code,
        followed: set[str],
        blueprint: Blueprint,
    ) -> Draft | None:
        """Returns the file for a program that was just traced and has not yet run, if it can have one."""
        current = store.current()
        if not current:
            return None
        try:
            search = places.search(roots, run)
            header = Header(
                code=[fingerprints.of_code(*each) for each in run.items()],
                paths=[code.co_filename for code in run],
                followed=sorted(followed),
                files=fingerprints.of_users_files(),
                state=fingerprints.of_state(search, search.describe(followed)),
            )
            reached = _pieces_in(search)
            for name, code in zip(header.code, run, strict=True):
                if name not in reached:
                    raise NotStored(f"no attribute, closure or global leads to {code.co_qualname}")
            content = json.dumps(vars(header)).encode() + b"\n" + encoding.encode(blueprint)
            return Draft(current, _topic(function, signature), content)
        except NotStored as error:
            if not self._has_explained:
                print(f"{blueprint.name} is traced again at each start: {error}.", file=sys.stderr)
            self._has_explained = True
            return None


def _topic(function: Callable[..., Any], signature: Hashable) -> str:
    names = [str(getattr(function, name, type(function).__name__)) for name in ("__module__", "__qualname__")]
    return fingerprints.digest([fingerprints.of_software(), names, signature])


def _for_these_files(contents: list[bytes]) -> Iterator[tuple[Header, bytes]]:
    """Yields the header and the body of each program that was traced with the user's present files."""
    files = fingerprints.of_users_files() if contents else {}
    for content in contents:
        line, _, body = content.partition(b"\n")
        header = Header(**json.loads(line))
        if all(files.get(name, digest) == digest for name, digest in header.files.items()):
            yield header, body


def _present_state(header: Header, roots: Roots, wide: Search) -> tuple[str, Code, Search, Any] | None:
    """Searches the state as the trace's process did, and returns its digest with what that took."""
    try:
        run = _find_code(header.code, roots, wide)
        search = places.search(roots, run)
        description = search.describe(set(header.followed))
        return fingerprints.of_state(search, description), run, search, description
    except (NotStored, NotCompiled):
        return None


def _find_code(names: list[str], roots: Roots, wide: Search) -> Code:
    """Returns the code with these digests. One piece may lead to the next by a name that it works out."""
    pieces = _pieces_in(wide)
    while True:
        run = dict(pieces[name] for name in names if name in pieces)
        if len(run) == len(names):
            return run
        known = len(pieces)
        pieces |= _pieces_in(places.search(roots, run, is_wide=True))
        if len(pieces) == known:
            raise NotStored("its code has changed")


def _pieces_in(search: Search) -> Pieces:
    """Returns the code of each function that a search has reached, with all the code inside that."""
    waiting = [(each.__code__, each.__globals__) for _, each in search.objects if type(each) is FunctionType]
    pieces = {}
    while waiting:
        code, namespace = waiting.pop()
        pieces[fingerprints.of_code(code, namespace)] = code, namespace
        waiting += [(each, namespace) for each in code.co_consts if type(each) is CodeType]
    return pieces
