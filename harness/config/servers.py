"""env.server: a simulator that is a program of its own, as CARLA is."""

import re
import shlex
from collections.abc import Collection, Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from harness.config import defaults
from harness.config.facts import Fact
from harness.config.values import Auto, Count, Positive, Section, Size, Text

VARIABLE = "HARNESS_SERVER"  # has HOST:PORT, for a server and for the process that holds its env
MOST_PORTS = 30
LAST_PORT = 65535
PLACEHOLDER = re.compile(r"\{(host|address|port(?:\+(\d{1,2}))?)\}")
CHECKS = ("connect", "listen", "none")


def _address(text: str) -> str:
    found = re.fullmatch(r"[^\s/,]+:(\d{1,5})", text)
    if not (found and 0 < int(found[1]) <= LAST_PORT):
        raise ValueError("must be HOST:PORT, or a list of those")
    return text


def _addresses(given: str | list[str] | None) -> str | list[str] | None:
    if isinstance(given, str):
        return _address(given)
    for text in given or ():
        _address(text)
    return given or None


def _words(given: Any) -> Any:
    """Reads a command from one text, which is split as a shell would, or from YAML's values."""
    if isinstance(given, str):
        return shlex.split(given)
    if not isinstance(given, list):
        return given
    words = []
    for word in given:
        if isinstance(word, bool | int | float):
            word = str(word).lower()
        elif isinstance(word, str) and "\0" in word:
            raise ValueError("cannot have a zero byte")
        words.append(_as_placeholder(word))
    return words


def _as_placeholder(value: Any) -> Any:
    """Returns the text `{port}` for the mapping that YAML makes of it when it has no quotes."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        text = f"{{{next(iter(value))}}}"
        if PLACEHOLDER.fullmatch(text):
            return text
    return value


def _check(given: Any) -> str:
    text = str(given)
    if text.lower() in CHECKS:
        return text.lower()
    if not re.fullmatch(r"[\w.]+:[\w.]+", text):
        raise ValueError(f"must be {', '.join(CHECKS)}, or a function of yours as module:function")
    return text


class ServerConfig(Section):
    command: Annotated[list[str], BeforeValidator(_words), Fact.LIST]
    image: Annotated[Text | None, Fact.TEXT]
    ports: Annotated[Positive, Field(le=MOST_PORTS)]
    default_port: Annotated[Positive, Field(le=LAST_PORT - MOST_PORTS)] | None
    ready: Annotated[str, BeforeValidator(_check), Fact.RESUMABLE, Fact.TEXT]
    memory: Annotated[Size, Fact.RESUMABLE, Fact.TEXT]
    gpus: Count
    address: Annotated[str | list[str] | None, AfterValidator(_addresses), Fact.TEXT, Fact.LIST]
    shared: bool
    # The plan settles `auto` for a server that the harness starts.
    evaluation: Annotated[Auto[bool], Fact.RESUMABLE, Fact.SAME_FOOTPRINT]

    @property
    def addresses(self) -> list[str]:
        """The user's own servers. There are none if the harness starts them."""
        if isinstance(self.address, str):
            return [self.address]
        return self.address or []

    @property
    def takes_port(self) -> bool:
        """Says whether the command tells the server its port, so that several can run side by side."""
        names = [found[1] for word in self.command for found in PLACEHOLDER.finditer(word)]
        return "port" in names or "address" in names

    def address_of(self, host: int) -> str | None:
        """Returns the user's server for a host of envs. Evaluation's host comes after the runners."""
        if not self.addresses:
            return None
        return self.addresses[min(host, len(self.addresses) - 1)]

    def could_serve_evaluation(self, hosts: int) -> bool:
        """Says whether there can be one more server than the runners need."""
        if self.address:
            return len(self.addresses) > hosts
        return self.takes_port

    def allows_evaluation(self, hosts: int) -> bool:
        """Says whether evaluation during training has a server to play on."""
        return self.evaluation is not False and (self.shared or self.could_serve_evaluation(hosts))

    def is_for_evaluation(self, hosts: int) -> bool:
        """Says whether evaluation during training has a server of its own."""
        return self.allows_evaluation(hosts) and not self.shared

    def for_playing(self, hosts: int) -> "ServerConfig":
        """Returns the settings for `eval` and `export`, which make one env, on one server."""
        address = self.address_of(hosts if self.could_serve_evaluation(hosts) else 0)
        return self.model_copy(update={"address": address, "shared": True})

    def problems(self, *, agent: str, hosts: int, envs: int, sidecar: bool, vector: bool) -> Iterator[str]:
        """Yields each way in which the server does not fit the rest of a config."""
        if agent == "rllib":
            yield from self._problems_with_rllib(hosts * envs)
            return
        if envs > 1 and not (self.shared or vector):
            yield (
                f"a server holds one world, and train.envs={envs} would put several envs on it. For a server "
                f"each, set train.envs=1 train.runners={hosts * envs}. If it has a world for each "
                "connection, set env.server.shared=true"
            )
        if self.address:
            yield from self._problems_with_addresses(hosts)
        else:
            yield from self._problems_with_command(hosts, sidecar=sidecar)

    def _problems_with_rllib(self, envs: int) -> Iterator[str]:
        if len(self.addresses) != 1:
            yield "agent=rllib takes a server only by env.server.address, and only one"
        if envs > 1 and not self.shared:
            yield (
                "a server holds one world, so with agent=rllib train.envs and train.runners may be at most "
                "1. If it has a world for each connection, set env.server.shared=true"
            )

    def _problems_with_addresses(self, hosts: int) -> Iterator[str]:
        count = len(self.addresses)
        if self.shared:
            if count not in (1, hosts):
                yield "with env.server.shared, env.server.address takes one address, or one for each runner"
            return
        if count not in (hosts, hosts + 1):
            yield (
                f"a server holds one world, so env.server.address needs {hosts} for training, one for each "
                f"runner, and may have one more for evaluation. It has {count}"
            )
        elif len(set(self.addresses)) < count:
            yield "a server holds one world, and env.server.address names one twice"
        elif self.evaluation and count == hosts:
            yield "env.server.evaluation=true needs one more address in env.server.address"

    def _problems_with_command(self, hosts: int, *, sidecar: bool) -> Iterator[str]:
        if not self.command:
            yield "env.server needs env.server.command, or env.server.address for a server that you run"
            return
        if not sidecar:
            yield "a server that the harness starts is replaced with its client, so it needs env.sidecar=true"
        offsets = [int(found[2] or 0) for word in self.command for found in PLACEHOLDER.finditer(word)]
        if max(offsets, default=0) >= self.ports:
            yield f"{{port+{max(offsets)}}} in env.server.command needs env.server.ports={max(offsets) + 1}"
        if self.takes_port:
            return
        if not self.default_port:
            yield (
                "env.server.command must tell the server its port, with {port}. If it always listens at the "
                "same one, give that as env.server.default_port"
            )
        elif hosts > 1 or (self.evaluation and not self.shared):
            yield (
                f"several servers cannot all listen at port {self.default_port}, so env.server.command must "
                "tell each its own, with {port}"
            )


def with_defaults(block: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of env.server, with the default of each key that they leave out."""
    return defaults.of_server() | block


def completed(values: dict[str, Any], typed_keys: Collection[str]) -> dict[str, Any]:
    """Returns a config's values with a whole env.server, and with the sidecar that a command calls for."""
    env = values.get("env")
    if not (isinstance(env, dict) and isinstance(env.get("server"), dict)):
        return values
    env = env | {"server": with_defaults(env["server"])}
    if not env["server"]["address"] and "env.sidecar" not in typed_keys:
        env["sidecar"] = True
    return values | {"env": env}


def filled(text: str, address: str) -> str:
    """Returns a text with a server's address in place of {host}, {port}, {port+N} and {address}."""
    host, _, port = address.rpartition(":")

    def replace(found: re.Match[str]) -> str:
        if found[1] == "host":
            return host.strip("[]")
        if found[1] == "address":
            return address
        return str(int(port) + int(found[2] or 0))

    return PLACEHOLDER.sub(replace, text)


def filled_arguments(arguments: dict[str, Any], address: str) -> dict[str, Any]:
    """Returns an env's arguments with that address. A port that stands alone becomes a number."""

    def fill(value: Any) -> Any:
        value = _as_placeholder(value)
        if isinstance(value, dict):
            return filled_arguments(value, address)
        if isinstance(value, list):
            return list(map(fill, value))
        if not isinstance(value, str):
            return value
        is_port = value.startswith("{port") and PLACEHOLDER.fullmatch(value)
        return int(filled(value, address)) if is_port else filled(value, address)

    return {name: fill(value) for name, value in arguments.items()}
