"""env.server: a simulator that is a program of its own, as CARLA is."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator

from harness.config.facts import Fact
from harness.config.values import Count, Section, Size, Text


def _address(text: str) -> str:
    if not re.fullmatch(r"\S+:\d{1,5}", text):
        raise ValueError("must be HOST:PORT")
    return text


class ServerConfig(Section):
    address: Annotated[Annotated[str, AfterValidator(_address)] | None, Fact.TEXT]
    image: Annotated[Text | None, Fact.TEXT]
    command: Annotated[list[str], Fact.LIST]
    memory: Annotated[Size, Fact.RESUMABLE, Fact.TEXT]
    gpus: Count

    def problems(self, *, agent: str, hosts: int, envs: int, sidecar: bool, vector: bool) -> Iterator[str]:
        """Yields each way in which the server does not fit the rest of a config."""
        if agent == "rllib" and not self.address:
            yield "agent=rllib takes a server only by env.server.address"
        if hosts * envs > 1:
            yield "a server holds one world, so train.envs and train.runners may be at most 1"
        if not (self.address or (self.image and sidecar)):
            yield "env.server needs an address, or else an image and env.sidecar=true"

    def is_for_evaluation(self, hosts: int) -> bool:
        """Says whether evaluation during training has a server of its own."""
        return False

    def allows_evaluation(self, hosts: int) -> bool:
        """Says whether evaluation during training has a server to play on."""
        return False
