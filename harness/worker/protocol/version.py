"""Tells whether the workers in an image can take the orders of this supervisor."""

import dataclasses
import json
from collections.abc import Iterator
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel

from harness.config.schema import Config
from harness.util import assets
from harness.worker.protocol import messages, tasks

# Raise it when a field or a role changes its meaning, or when the keeper's module moves.
PROTOCOL = 4
IMAGE_LABEL = "harness.protocol"


@cache
def label() -> str:
    """Returns the value of IMAGE_LABEL in an image that speaks today's protocol.

    It holds a digest of the names that cross to a worker, which gets the whole config and reads it strictly.
    So a new config key, message or field changes the label by itself.
    """
    names = {*_config_keys(Config), *_message_fields()}
    digest = assets.digest({"names": json.dumps(sorted(names)).encode()})
    return f"{PROTOCOL}-{digest[:8]}"


def is_spoken_by(image_labels: dict[str, str]) -> bool:
    return image_labels.get(IMAGE_LABEL) == label()


def _config_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted key of each field in the sections that a type holds."""
    arguments = get_args(annotation)
    for argument in arguments:
        yield from _config_keys(argument, prefix)
    if not arguments and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _config_keys(field.annotation, f"{prefix}{name}.")


def _message_fields() -> Iterator[str]:
    for module in (messages, tasks):
        for name, value in vars(module).items():
            if isinstance(value, type) and dataclasses.is_dataclass(value):
                yield name
                for field in dataclasses.fields(value):
                    yield f"{name}.{field.name}"
