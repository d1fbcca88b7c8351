"""A host of envs as the pool reaches it: in its own process, in a runner's, or in a sidecar.

A call is made in two halves, so that several hosts can work at once.
"""

from typing import Any, Protocol

from harness.config.schema import Config
from harness.envs.transport.children import Child, ChildEnded, unwrap
from harness.envs.transport.wire import Channel
from harness.errors import Corrupt
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link, Stopped
from harness.worker.protocol.messages import SimGone, SimWanted
from harness.worker.protocol.rendezvous import TICK_S, Listener
from harness.worker.protocol.tasks import Task

STARTS = ("describe", "open_camera", "find_mask", "find_harmless", "restore_found", "send_whole_info")
RESETS = ("reset", "reset_many", "reset_all", "restore")


class RunnerDied(BaseException):
    """A runner's process has died. No handler of an env's own errors should catch this."""


class Lost(Exception):
    """A host's process is gone, with every episode in it. One that `is_meant` to go has not failed."""

    def __init__(self, hung_s: float | None = None, *, is_meant: bool = False) -> None:
        super().__init__("the simulator hung" if hung_s else "the simulator was lost")
        self.hung_s = hung_s
        self.is_meant = is_meant


class HostClient(Protocol):
    def request(self, method: str, *arguments: Any) -> None:
        """Begins a call of one of the host's methods."""

    def result(self) -> Any:
        """Waits for that call. Raises Lost, or EnvFault."""

    def replace(self, loss: Lost) -> None:
        """Asks for a new process, whose slots are all empty."""

    def close(self) -> None: ...


def call(client: HostClient, method: str, *arguments: Any) -> Any:
    client.request(method, *arguments)
    return client.result()


class Patience:
    """Tells which calls get the time for a start, and not for a step: making an env, and its first reset."""

    def __init__(self) -> None:
        self._starting = True

    def is_start(self, method: str) -> bool:
        is_start = method in STARTS or (self._starting and method in RESETS)
        self._starting = is_start
        return is_start

    def phase(self, method: str) -> Phase:
        return Phase.ENV_START if self.is_start(method) else Phase.ENV


class LocalClient:
    """A host in the trainer's own process. A failure here is the trainer's, so the supervisor sees it."""

    def __init__(self, config: Config, link: Link[Task]) -> None:
        # A trainer with a sidecar never needs the env's imports.
        from harness.envs.transport.serving import make_host

        self.host = make_host(config)
        self._heartbeat = link.heartbeat
        self._patience = Patience()

    def request(self, method: str, *arguments: Any) -> None:
        self._call = method, arguments

    def result(self) -> Any:
        method, arguments = self._call
        self._heartbeat.beat(self._patience.phase(method))
        result = getattr(self.host, method)(*arguments)
        self._heartbeat.beat(Phase.WORKING)
        return result

    def replace(self, loss: Lost) -> None:
        raise loss

    def close(self) -> None:
        self._heartbeat.beat(Phase.ENV)
        self.host.close()


class RunnerClient:
    """A child of the trainer, which shares its cap and its fate: if it dies or hangs, both start again."""

    def __init__(self, config: Config, link: Link[Task], variables: dict[str, str] | None = None) -> None:
        self._child = Child(config, variables)
        self._heartbeat = link.heartbeat
        self._patience = Patience()

    def request(self, method: str, *arguments: Any) -> None:
        self._phase = self._patience.phase(method)
        self._heartbeat.beat(self._phase)
        self._child.request(method, *arguments)
        self._heartbeat.beat(Phase.WORKING)

    def result(self) -> Any:
        self._heartbeat.beat(self._phase)
        try:
            result = self._child.result()
        except ChildEnded as error:
            raise RunnerDied(f"a runner's process died ({error.how})") from None
        self._heartbeat.beat(Phase.WORKING)
        return result

    def replace(self, loss: Lost) -> None:
        raise loss

    def close(self) -> None:
        self._heartbeat.beat(Phase.ENV)
        self._child.close(patience_s=None)


class SidecarClient:
    """Listens, and asks the supervisor for a sidecar that will call with a secret token."""

    def __init__(self, config: Config, link: Link[Task], index: int) -> None:
        self._env = config.env
        self._link = link
        self._index = index
        self._envs = config.train.envs
        self._listener = Listener()
        self._channel: Channel | None = None
        self._ask_for_sidecar(None)

    def request(self, method: str, *arguments: Any) -> None:
        if self._patience.is_start(method):
            self._limit_s = self._env.start_timeout_s
        elif method.endswith("_many"):
            self._limit_s = self._env.batch_timeout_s(len(arguments[0]))
        else:
            self._limit_s = self._env.batch_timeout_s(self._envs if self._env.vector else 1)
        self._waited_s = 0.0
        self._loss: Lost | None = None
        try:
            self._channel = self._channel or self._accept()
            self._channel.send([method, *arguments])
        except Lost as loss:
            self._loss = loss
        except OSError:
            self._loss = Lost()

    def result(self) -> Any:
        if self._loss or not self._channel:
            raise self._loss or Lost()
        try:
            reply = self._channel.receive()
        except (Corrupt, OSError) as error:
            print(f"The sidecar's connection failed: {error}")
            raise Lost from error
        self._link.heartbeat.beat(Phase.WORKING)
        return unwrap(reply)

    def replace(self, loss: Lost) -> None:
        if self._link.stop_asked:  # No other would be started.
            raise Stopped
        if self._channel:
            self._channel.close()
        self._channel = None
        self._ask_for_sidecar(loss.hung_s, is_meant=loss.is_meant)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._listener.close()

    def _ask_for_sidecar(self, hung_s: float | None, *, is_meant: bool = False) -> None:
        token = self._listener.new_token()
        port = self._listener.port
        self._patience = Patience()
        self._gone = SimGone(subject=token)
        where = self._link.heartbeat.read()
        self._link.send(
            SimWanted(index=self._index, port=port, token=token, hung_s=hung_s, is_meant=is_meant, **where)
        )

    def _accept(self) -> Channel:
        connection = self._listener.accept(self._waiting)
        connection.settimeout(TICK_S)
        return Channel(connection, self._waiting)

    def _waiting(self) -> None:
        """Counts one tick of a wait for the sidecar. Raises Lost if that has gone or hung, or Stopped."""
        self._link.heartbeat.beat(Phase.WORKING)
        self._link.check_stop()
        if self._link.take(self._gone):
            raise Lost
        self._waited_s += TICK_S
        if self._waited_s >= self._limit_s:
            raise Lost(self._limit_s)
