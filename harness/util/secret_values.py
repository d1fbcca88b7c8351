"""Keeps the values of secrets out of text that is logged, shown or saved."""

import os
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

HIDDEN = "<hidden>"
# Tells a worker's processes which of their variables are secrets. It holds names, with commas between them.
NAMES_VARIABLE = "HARNESS_SECRETS"
# A shorter value is found in too much ordinary text.
MIN_CHARACTERS = 4
# A message may be cut inside a secret. From this length on, the piece that is left is hidden too.
MIN_PIECE_CHARACTERS = 8


class Hider:
    """Replaces some secrets by a placeholder, wherever they stand in a text."""

    def __init__(self, secrets: Iterable[str]) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        forms = lines | {quote(line, safe="") for line in lines}
        self._forms = sorted((form for form in forms if len(form) >= MIN_CHARACTERS), key=len, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._forms)

    def is_in(self, content: bytes) -> bool:
        """Says whether a file holds one of the secrets."""
        return any(form.encode(errors="replace") in content for form in self._forms)

    def hide(self, text: str) -> str:
        """Returns the text without any whole secret."""
        for form in self._forms:
            text = text.replace(form, HIDDEN)
        return text

    def hide_in_output(self, text: str) -> str:
        """Returns the text without any secret, also one that the text's start or end has cut in two."""
        text = self.hide(text)
        for form in self._forms:
            text = _without_cut_end(text, form)
            text = _without_cut_start(text, form)
        return text

    def hide_in_tree(self, tree: Any) -> Any:
        """Returns a copy of nested lists and dicts in which no value holds a secret."""
        return _each_text(tree, self.hide)


def sealed(text: str) -> str:
    """Returns the text with each of this worker's secrets replaced by its name, for storing it."""
    for name, value in _of_this_worker():
        text = text.replace(value, _seal(name))
    return text


def unsealed(text: str) -> str:
    """Undoes `sealed`, with the values that the secrets have at this start."""
    for name, value in _of_this_worker():
        text = text.replace(_seal(name), value)
    return text


def sealed_tree(tree: Any) -> Any:
    """Does what `sealed` does, for each text in nested lists and dicts."""
    return _each_text(tree, sealed) if _of_this_worker() else tree


def unsealed_tree(tree: Any) -> Any:
    return _each_text(tree, unsealed) if _of_this_worker() else tree


def _each_text(tree: Any, change: Callable[[str], str]) -> Any:
    if isinstance(tree, dict):
        return {key: _each_text(value, change) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_each_text(item, change) for item in tree]
    return change(tree) if isinstance(tree, str) else tree


def _of_this_worker() -> list[tuple[str, str]]:
    """Returns each secret's name and value, the longest value first."""
    names = os.environ.get(NAMES_VARIABLE)
    if not names:
        return []
    secrets = [(name, os.environ.get(name, "")) for name in names.split(",")]
    long_enough = [(name, value) for name, value in secrets if len(value) >= MIN_CHARACTERS]
    return sorted(long_enough, key=lambda secret: len(secret[1]), reverse=True)


def _seal(name: str) -> str:
    return f"<env.secrets:{name}>"


def _without_cut_end(text: str, secret: str) -> str:
    start = text.rfind(secret[:MIN_PIECE_CHARACTERS])
    if start >= 0 and secret.startswith(text[start:]):
        return text[:start] + HIDDEN
    return text


def _without_cut_start(text: str, secret: str) -> str:
    start = text.find(secret[-MIN_PIECE_CHARACTERS:])
    end = start + MIN_PIECE_CHARACTERS
    if start >= 0 and secret.endswith(text[:end]):
        return HIDDEN + text[end:]
    return text
