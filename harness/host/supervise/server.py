"""One server of env.server as the supervisor knows it: its ports, its worker, and whether it is to blame."""

from collections.abc import Callable
from dataclasses import replace

from harness.config import servers
from harness.config.servers import ServerConfig
from harness.errors import Refused
from harness.host.runtimes.base import ServerProgram
from harness.host.supervise.failure import Failure
from harness.host.supervise.worker import Worker
from harness.util import ports

KILLED = 128  # Above this, an exit code stands for a signal.
END_WAIT_S = 2.0
NOT_UP = {"connect": "its port accepted no connection", "listen": "nothing listened at its port"}


class Server:
    def __init__(
        self, config: ServerConfig, start: Callable[[ServerProgram, str], Worker], *, shares_network: bool
    ) -> None:
        """Reserves ports, and starts the server. `start` is also given the reason if it must not start.

        With `shares_network`, the server's ports are this machine's, and not those of a network of the run's.
        """
        self.is_up = False
        self.obstacle = ""
        self._config = config
        try:
            self._ports = _reserve(config, shares_network)
        except Refused as refusal:
            self._ports = ports.Reservation(0)
            self.obstacle = str(refusal)
        self.address = f"{ports.LOOPBACK}:{self._ports.first}"
        command = tuple(servers.filled(word, self.address) for word in config.command)
        self.worker = start(
            ServerProgram(config.image, command, self._ports.first, self.variables), self.obstacle
        )

    @property
    def variables(self) -> dict[str, str]:
        return {servers.VARIABLE: self.address}

    def end(self) -> None:
        self.worker.end()
        self._ports.release()

    def is_to_blame(self, sidecar: Worker, *, has_hung: bool) -> bool:
        """Says whether the failure of the two is the server's. The end of either often ends the other."""
        if not self.worker.ends_within(0 if has_hung else END_WAIT_S):
            return has_hung and not self.is_up
        end = self.worker.exit
        was_killed = not end or end.oom or not 0 <= end.code <= KILLED
        if was_killed or not self.is_up or not sidecar.ends_within(END_WAIT_S):
            return True
        if sidecar.crash:  # A server for one client ends well when that client has gone.
            return bool(end and end.code)
        return bool(sidecar.exit and not sidecar.exit.code)

    def explained(self, failure: Failure, hung_s: float | None) -> Failure:
        """Returns the server's failure, with what is known of a server that never came up."""
        if self.is_up or self.obstacle or failure.cause == "oom":
            return failure
        end = self.worker.exit
        if failure.cause == "hang":
            check = NOT_UP.get(self._config.ready, f"{self._config.ready} did not return true")
            return replace(failure, detail=f"it was not up within {hung_s:g} s: {check}")
        if end and not end.code:
            return replace(failure, detail="it ended before it was up, and must stay in the foreground")
        return failure


def _reserve(config: ServerConfig, shares_network: bool) -> ports.Reservation:
    if config.takes_port:
        return ports.reserve(config.ports)
    assert config.default_port
    if not shares_network:
        return ports.Reservation(config.default_port)
    reservation = ports.reserve_fixed(config.default_port)
    if not reservation:
        raise Refused(
            f"another run or program has its port, {config.default_port}. With {{port}} in "
            "env.server.command it gets a free one"
        )
    return reservation
