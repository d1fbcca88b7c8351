"""Hosts of envs in Ray actors. They speak the sidecar's wire, so no observation is pickled.

They share the trainer's container and its fate: if one dies or hangs, the trainer is restarted.
"""

from typing import Any

import ray

from harness.config import schema
from harness.config.schema import Config
from harness.envs import wire
from harness.envs.apart import make_host
from harness.envs.clients import Lost, Patience, unwrap
from harness.worker.heartbeat import Phase
from harness.worker.link import Link


class RunnerDied(BaseException):
    """No handler of an env's own errors should catch this."""


class Runner:
    def __init__(self, config: bytes) -> None:
        self._host = make_host(schema.validate(wire.decode_bytes(config)))

    def answer(self, call: bytes) -> bytes:
        return wire.encode(self._host.answer(*wire.decode_bytes(call)))

    def close(self) -> None:
        self._host.close()


class RunnerClient:
    def __init__(self, config: Config, link: Link) -> None:
        self._actor = ray.remote(Runner).options(num_cpus=0).remote(wire.encode(config.plain()))
        self._heartbeat, self._patience = link.heartbeat, Patience()

    def request(self, method: str, *arguments: Any) -> None:
        self._phase = Phase.ENV_START if self._patience.is_start(method) else Phase.ENV
        self._reply = self._actor.answer.remote(wire.encode([method, *arguments]))

    def result(self) -> Any:
        self._heartbeat.beat(self._phase)
        try:
            reply = ray.get(self._reply)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise RunnerDied("a runner's process died") from error
        self._heartbeat.beat(Phase.WORKING)
        return unwrap(wire.decode_bytes(reply))

    def replace(self, loss: Lost) -> None:
        raise loss

    def close(self) -> None:
        self._heartbeat.beat(Phase.ENV)
        ray.get(self._actor.close.remote())
