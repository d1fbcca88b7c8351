"""Finds settings that look like secrets. A new run is refused them, and an older run's are hidden."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from harness.config import keys, problems
from harness.config.facts import Fact
from harness.util.secret_values import MIN_CHARACTERS, Hider

PIP_KEYS = ("env.pip", "env.requirements")

# How the name of a secret ends, once it is in lower case with underscores.
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:secrets?|token|pwd|credentials?|auth|authorization|bearer)$"
    r"|(?:password|passwd|passphrase)$|^(?:db_|smtp_|user_)?pass$"
    r"|(?:api|access|secret|private|auth|licen[cs]e|client|app|account|subscription|signing)_?(?:key|token)$"
)
_TOKENIZER_NAME = re.compile(
    r"(?:^|_)(?:pad|eos|bos|unk|sep|cls|mask|start|stop|end|special|player|agent|empty|action)_token$"
)
# Values that only say where a secret is, or that there is none.
_NO_SECRET = re.compile(
    r"\$[{(]?[A-Z_]+[})]?|\{\w+\}|<\w+>|[/~].*/.*|\./.*|.*\.(?:json|txt|ya?ml|pem)|true|false|none|null|auto|basic|bearer|[\d.]{1,5}",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:(?!\$)([^\s/]+)@")
_URL_TOKEN = re.compile(r"https?://(?!\$)([^\s/:@]{12,}):?@")
_KNOWN_TOKEN = re.compile(
    r"(?<![\w-])(sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|hf_[A-Za-z0-9]{20,}"
    r"|xox[abprs]-[\w-]{10,}|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|pypi-[\w-]{30,})"
)
_BEARER = re.compile(r"\bBearer +(?!\$)([\w.~+/=-]{8,})")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]+)")
_VALUE = r"""(?:'([^']*)'|"([^"]*)"|([^\s&;,'"}\]]+))"""
_ASSIGNMENT = re.compile(rf"""(?<![\w.-])(?=([\w.-]+)(?:=|['"]?: ?){_VALUE})""")
_OPTION = re.compile(rf"(?<!\S)(?=--?([\w.-]+) +(?!-){_VALUE})")


def find(values: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the secrets in a plain config, by the key that holds them."""
    passed_over = (*keys.having(Fact.NO_SECRET), *values.get("env", {}).get("not_secret", ()))
    found: dict[str, list[str]] = {}
    for key, secret in _in_tree(values, ""):
        if not any(keys.is_within(key, other) for other in passed_over):
            found.setdefault(key, []).append(secret)
    return found


def refuse(values: dict[str, Any], stored: dict[str, Any] | None = None) -> None:
    """Raises Refused if a plain config holds a secret, other than one that its run has `stored` already."""
    known = find(stored) if stored else {}
    problems.refuse(
        f"{key} looks like a secret, and settings are stored, reported and shared. {_remedy(key)} "
        f"If it is no secret, add env.not_secret=[{key}]."
        for key, secrets in find(values).items()
        if secrets != known.get(key)
    )


def hider(values: dict[str, Any]) -> Hider:
    """Returns what hides the secrets of a plain config, and those that it takes from the environment."""
    stored = [secret for secrets in find(values).values() for secret in secrets]
    given = [os.environ.get(name, "") for name in values.get("env", {}).get("secrets", ())]
    return Hider([*stored, *given])


def hidden(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a plain config in which each secret is replaced by a placeholder, and nothing else is."""
    found = find(values)

    def visit(node: Any, key: str) -> Any:
        if isinstance(node, dict):
            return {name: visit(value, _joined(key, name)) for name, value in node.items()}
        if isinstance(node, list):
            return [visit(item, key) for item in node]
        if key not in found:
            return node
        text = Hider(found[key]).hide(str(node))
        return node if text == str(node) else text

    return visit(values, "")


def in_urls(text: str) -> list[str]:
    """Returns the passwords and tokens that stand before the host in the text's URLs."""
    return [*_URL_PASSWORD.findall(text), *_URL_TOKEN.findall(text)]


def in_words(words: list[str]) -> list[str]:
    """Returns the secrets in a command line."""
    found = [secret for word in words for secret in _in_text(word)]
    for option, value in pairwise(words):
        is_an_options_value = option.startswith("-") and "=" not in option and not value.startswith("-")
        if is_an_options_value and _is_named_secret(option, value):
            found.append(value)
    return found


def _in_tree(node: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yields each secret with its key. The items of a list have the key of the list."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _in_tree(value, _joined(key, name))
    elif isinstance(node, list):
        words = [item for item in node if isinstance(item, str)]
        named = [word for word in words if _is_named_secret(key, word)]
        for secret in dict.fromkeys([*named, *in_words(words)]):
            yield key, secret
        for item in node:
            if isinstance(item, dict | list):
                yield from _in_tree(item, key)
    elif isinstance(node, str) and _is_named_secret(key, node):
        yield key, node
    elif isinstance(node, str):
        for secret in _in_text(node):
            yield key, secret
    elif type(node) is int and _is_named_secret(key, str(node)):
        yield key, str(node)


def _in_text(text: str) -> list[str]:
    found = in_urls(text)
    for pattern in (_KNOWN_TOKEN, _BEARER, _PRIVATE_KEY):
        found += pattern.findall(text)
    for pattern in (_ASSIGNMENT, _OPTION):
        for name, *quoted_or_bare in pattern.findall(text):
            value = "".join(quoted_or_bare)
            is_a_version = value.startswith("=")
            if _is_named_secret(name, value) and not is_a_version:
                found.append(value)
    return found


def _is_named_secret(key: str, value: str) -> bool:
    if len(value) < MIN_CHARACTERS or _NO_SECRET.fullmatch(value):
        return False
    last_part = key.removesuffix("._tuple_").rpartition(".")[2]
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", last_part).lower()
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_NAME.search(name)


def _remedy(key: str) -> str:
    if key in PIP_KEYS:
        return (
            "Write ${NAME} in its place, and set that variable. Unlike env.secrets, only the build gets it."
        )
    return "Put it into an environment variable, name that in env.secrets=[NAME], and read it in your code."


def _joined(key: str, name: str) -> str:
    return f"{key}.{name}" if key else str(name)
