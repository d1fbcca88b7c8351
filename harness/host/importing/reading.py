"""Reads another library's YAML, JSON or Python file as plain values."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from harness.config import files
from harness.errors import Refused
from harness.host.importing import scripts
from harness.host.importing.values import MOST_VALUES, TOO_LARGE, Code, require_small

TAG = "tag:yaml.org,2002:"
ORDERED_DICT = f"{TAG}python/object/apply:collections.OrderedDict"  # as RL Zoo saves a run's config.yml
# YAML 1.1 takes `1e-4` for a text. The libraries' own examples mean a number by it.
EXPONENT = re.compile(r"[-+]?\d[\d_]*(\.\d*)?[eE][-+]?\d+$")


def read(path: Path) -> dict[str, Any]:
    """Returns the file's values, or raises Refused."""
    try:
        content = files.read_bytes(path)
        if len(content) > files.MAX_BYTES:
            raise Refused("It is larger than 1 MiB.")
        values = _values(content.decode("utf-8-sig"), path)
        require_small(values)
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise Refused(f"{path} is not text in UTF-8. A pickle is never read: import params.json.") from error
    except RecursionError as error:
        raise Refused(f"{path}: {TOO_LARGE}") from error
    except json.JSONDecodeError as error:
        raise Refused(f"{path}: At line {error.lineno}, it is not valid JSON: {error.msg}.") from error
    except ValueError as error:
        raise Refused(f"{path}: It has a value that cannot be read: {error!s:.200}.") from error
    except Refused as error:
        raise Refused(f"{path}: {error}") from error
    if isinstance(values, dict) and values:
        return values
    if path.suffix.lower() == ".py":
        raise Refused(
            f"{path} builds no config that can be read without running it, such as PPOConfig().training(...) "
            "or tune.run('PPO', config={...}). Import the params.json of one of its runs."
        )
    raise Refused(f"{path} has no `key: value` lines.")


def _values(text: str, path: Path) -> Any:
    if path.suffix.lower() == ".py":
        return scripts.read(text, path.stem)
    if path.suffix.lower() == ".json":
        return json.loads(text)
    return files.load(text.encode(), _Loader)


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Counts the nodes first, since aliases and merges can make a few lines take endless time."""
        waiting = [node]
        count = 0
        while waiting:
            inner = waiting.pop().value
            if isinstance(inner, list):
                count += len(inner)
                for each in inner:
                    waiting += each if isinstance(each, tuple) else [each]
            if count > MOST_VALUES:
                raise Refused(TOO_LARGE)
        return super().construct_document(node)

    def construct_other(self, node: Any) -> Any:
        """Reads a tag of Python's as data, and makes no object."""
        if node.tag == f"{TAG}python/tuple":
            return tuple(self.construct_sequence(node, deep=True))
        if node.tag == ORDERED_DICT:
            with suppress(IndexError, TypeError, ValueError):
                return dict(self.construct_sequence(node, deep=True)[0])
        return Code(node.tag.removeprefix(TAG))


_Loader.add_implicit_resolver(f"{TAG}float", EXPONENT, list("-+0123456789"))
_Loader.add_constructor(f"{TAG}timestamp", lambda _, node: node.value)
for _tag in (None, f"{TAG}binary", f"{TAG}set"):
    _Loader.add_constructor(_tag, _Loader.construct_other)
