"""Reads a server's command, its addresses and `{port}` as people type them, which Hydra's grammar cannot."""

import re

from hydra.core.override_parser.types import Quote, QuotedString

from harness.config.servers import PLACEHOLDER

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_WORD = re.compile(rf"(?P<quoted>{_QUOTED})|(?:\[[0-9A-Fa-f:]+\](?=:)|[^\s,\[\]])(?:[^,\[\]]*[^\s,\[\]])?")
# A text with a placeholder, as a whole value or inside a list or a mapping.
_ALONE = re.compile(rf"(?:[^\[\]{{}}(),'\"$]|{PLACEHOLDER.pattern})+")
_INSIDE = re.compile(rf"(?P<quoted>{_QUOTED})|(?<!\$){PLACEHOLDER.pattern}(?::{PLACEHOLDER.pattern})?")


def is_for(key: str, value: str) -> bool:
    """Says whether `in_hydras_grammar` should read this override."""
    if key == "env.server.address":
        return value.startswith("[") and value.endswith("]")
    return key == "env.server.command" and not (value.startswith("choice(") or re.fullmatch(_QUOTED, value))


def in_hydras_grammar(value: str) -> str:
    """Quotes each word of a list, or else the whole value. So each reaches the server as it was typed."""
    if value.startswith("["):
        return _WORD.sub(_quote, value)
    return _quoted(value)


def with_quoted_placeholders(value: str) -> str:
    """Quotes `{port}` and the like in an env's argument, where Hydra would take it for a mapping."""
    if not PLACEHOLDER.search(value):
        return value
    if _ALONE.fullmatch(value):
        return _quoted(value)
    return _INSIDE.sub(_quote, value)


def _quote(found: re.Match[str]) -> str:
    return found["quoted"] or _quoted(found[0])


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
