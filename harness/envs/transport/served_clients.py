"""The clients for hosts whose envs each have a server: see env.server."""

import os
import time
from collections.abc import Callable
from typing import Any

from harness.config import servers
from harness.config.schema import Config
from harness.envs.outcomes import Outcome, Outcomes
from harness.envs.transport.clients import HostClient, LocalClient, Lost, RunnerClient, SidecarClient
from harness.errors import EnvFault
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.rendezvous import TICK_S
from harness.worker.protocol.tasks import Task

# A server's end reaches the trainer by way of its keeper and the supervisor, within so many ticks.
NEWS_TICKS = 20


def open_host(config: Config, link: Link[Task], index: int) -> HostClient:
    """Returns the client for one runner's envs, or for evaluation's, whose index comes after theirs."""
    assert config.env.server
    address = config.env.server.address_of(index)
    if not address:
        return _WithOwnServer(config, link, index)
    if link.is_supervised and config.env.sidecar:
        return SidecarClient(config, link, index)
    if link.is_supervised and (config.train.runners or index):
        return RunnerClient(config, link, {servers.VARIABLE: address})
    return _InThisProcess(config, link, address)


class OnDemand:
    """A client that is opened at its first call, so that no server starts before it is needed."""

    def __init__(self, open_client: Callable[[], HostClient]) -> None:
        self._open = open_client
        self._client: HostClient | None = None

    def request(self, method: str, *arguments: Any) -> None:
        self._client = self._client or self._open()
        self._client.request(method, *arguments)

    def result(self) -> Any:
        assert self._client
        return self._client.result()

    def replace(self, loss: Lost) -> None:
        assert self._client
        self._client.replace(loss)

    def close(self) -> None:
        if self._client:
            self._client.close()


class _InThisProcess(LocalClient):
    """One of several hosts in one process, each of which finds its own server in the variable."""

    def __init__(self, config: Config, link: Link[Task], address: str) -> None:
        super().__init__(config, link)
        self._address = address

    def result(self) -> Any:
        os.environ[servers.VARIABLE] = self._address
        return super().result()


class _WithOwnServer(SidecarClient):
    """A sidecar whose server the supervisor watches. What it says once that has ended is not believed."""

    def request(self, method: str, *arguments: Any) -> None:
        self._method = method
        super().request(method, *arguments)

    def result(self) -> Any:
        try:
            result = super().result()
        except EnvFault:  # Half an answer from a dying server looks like a fault of the env.
            self._wait_for_news()
            raise
        if self._env.skip_failing_episodes and self._has_failure(result):  # So does no answer.
            self._wait_for_news()
        self._require_server()
        return result

    def _has_failure(self, result: Any) -> bool:
        """Says whether a result has a failure for which the pool may skip an episode."""
        if self._method == "step_many":
            return bool(Outcomes(*result).failures)
        if self._method == "step":
            return bool(Outcome(*result).failure)
        return self._method == "reset_many" and bool(result[1])

    def _wait_for_news(self) -> None:
        for _ in range(NEWS_TICKS):
            self._require_server()
            self._link.heartbeat.beat(Phase.WORKING)
            time.sleep(TICK_S)

    def _require_server(self) -> None:
        if self._link.take(self._gone):
            raise Lost
