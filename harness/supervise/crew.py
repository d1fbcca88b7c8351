"""One trainer process and its sidecars, from start to end. It reports failures and decides nothing."""

import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from harness.config.schema import Config
from harness.runs.folder import RunFolder
from harness.supervise.caps import Caps
from harness.supervise.claims import Claim
from harness.supervise.failure import Cause, Failure, Role, cause_of, describe_exit
from harness.supervise.member import Member, Message
from harness.supervise.runtimes.base import Box, Runtime
from harness.worker.pulse import Phase

TICK_S = 0.1
# A longer gap between two ticks is the machine asleep or the supervisor suspended, and no hang.
MAX_TICK_S = 0.5
IMPORT_TIMEOUT_S = 300.0
LONG_TIMEOUT_FACTOR = 10
STOP_GRACE_S = 30.0
SIM_EXIT_WAIT_S = 2.0


@dataclass(frozen=True)
class Task:
    module: str
    config: Config
    folder: RunFolder
    arguments: dict[str, Any]
    role: str | None = None  # the label of every container, where they are not a run's trainer and sim
    sample_s: float = 0.05


class Crew:
    def __init__(
        self, runtime: Runtime, task: Task, caps: Caps, claim: Claim, log: Callable[[str], None]
    ) -> None:
        self.caps, self._claim = caps, claim
        self.sims: dict[int, Member] = {}
        self.server: Member | None = None
        self._runtime, self._task, self._log = runtime, task, log
        self._inbox: queue.SimpleQueue[tuple[Member, Message]] = queue.SimpleQueue()
        self._tokens: dict[Member, str] = {}
        self._peaks: dict[str, int] = {}
        self._stopping = False
        self._hung_s: float | None = None
        config, inside = task.config, runtime.inside(task.folder)
        code = inside.code.as_posix() if config.env.code else None
        # A key that a later release added has a default, and a run's older image may not know it.
        settings = config.model_dump(mode="json", exclude_defaults=True)
        self._job = {"config": settings, "folder": inside.path.as_posix(), "code": code}
        self._box = Box(
            role=task.role or "trainer",
            folder=task.folder,
            access="write",
            cap_bytes=caps.trainer_bytes,
            cpus=config.budget.cpus,
            threads=config.train.threads,
            network=config.env.opens_network,
            data=tuple(config.env.data),
            gpus=claim.gpus[: config.budget.gpus],
        )

    def __enter__(self) -> Self:
        self.trainer = self._start(self._box, self._task.module, self._task.arguments, STOP_GRACE_S)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.trainer.end()
        closes_itself = not error and self.trainer.last_word["kind"] in ("finished", "stopped")
        for sim in self.sims.values():
            sim.end(patience_s=SIM_EXIT_WAIT_S if closes_itself else 0)
        if self.server:
            self.server.end()
        self._claim.note_use(0)

    def events(self) -> Iterator[Message | Failure | None]:
        """The trainer's messages, each sidecar's failure, and None as time passes, until the trainer is gone.

        A failed sidecar is replaced when the caller comes back for the next event, unless it called `stop`.
        """
        quiet_s, beats, last_tick = 0.0, -1, time.monotonic()
        while True:
            try:
                member, message = self._inbox.get(timeout=TICK_S)
            except queue.Empty:
                pass
            else:
                if member is not self.trainer:
                    if token := self._tokens.get(member):
                        self.trainer.tell(kind="sim_gone", subject=token)
                elif message["kind"] == "gone":
                    return
                elif message["kind"] == "sim_wanted":
                    yield from self._replace_sim(message)
                else:
                    yield message
            if (now := time.monotonic()) - last_tick >= TICK_S:
                pulse = self.trainer.pulse
                quiet_s = quiet_s + min(now - last_tick, MAX_TICK_S) if pulse["beats"] == beats else 0.0
                beats, last_tick = pulse["beats"], now
                if quiet_s > self._timeout_s(pulse["phase"]) + MAX_TICK_S and not self._hung_s:
                    self._hung_s = self._timeout_s(pulse["phase"])
                    self.trainer.end()
                self._claim.note_use(sum(each.pulse["used_bytes"] for each in self.members().values()))
                yield None

    def stop(self) -> None:
        """Asks the trainer to checkpoint and end."""
        if not self._stopping:
            self._stopping = True
            self.trainer.tell(kind="stop")

    def set_caps(self, caps: Caps) -> None:
        """The trainer gives memory up before a sidecar gets it."""
        self.trainer.resize(caps.trainer_bytes)
        self.caps = caps

    def members(self) -> dict[str, Member]:
        sims = {f"sim{index or ''}": sim for index, sim in self.sims.items()}
        return {"trainer": self.trainer, **sims, **({"server": self.server} if self.server else {})}

    def peaks(self) -> dict[str, int]:
        for name, member in self.members().items():
            self._peaks[name] = max(self._peaks.get(name, 0), member.pulse["peak_bytes"])
        return self._peaks

    def trainer_failure(self) -> Failure:
        return self._failure("trainer", self.trainer, self.trainer.pulse, self._hung_s)

    def explain(self, message: str) -> str:
        """A worker's message, with the run's paths as the user knows them."""
        return message.replace(str(self._job["folder"]), str(self._task.folder.path))

    def _replace_sim(self, wanted: Message) -> Iterator[Failure]:
        if old := self.sims.get(wanted["index"]):
            yield self._retire(old, wanted)
        if self._stopping:
            return
        box = replace(self._box, role=self._task.role or "sim", beside=self.trainer.process, gpus=())
        if server := self._task.config.env.own_server:
            own = replace(box, access="none", cap_bytes=self.caps.server_bytes, server=server)
            self.server = self._start(replace(own, gpus=self._claim.gpus[: server.gpus]), "", {}, 0)
            self._tokens[self.server] = wanted["token"]
        box = replace(box, access="code" if self._job["code"] else "none", cap_bytes=self.caps.sim_bytes)
        sim = self._start(box, "harness.envs.sidecar", {key: wanted[key] for key in ("port", "token")}, 0)
        self.sims[wanted["index"]], self._tokens[sim] = sim, wanted["token"]

    def _retire(self, sim: Member, wanted: Message) -> Failure:
        """A server and its sidecar end together. If the server went first, it is the cause."""
        server, patience_s = self.server, 0 if wanted["hung_s"] else SIM_EXIT_WAIT_S
        server_went_first = server and server.ends_within(patience_s)
        sim.end(patience_s=0 if server else patience_s)
        failure = self._failure("sim", sim, wanted, wanted["hung_s"])
        if server:
            failure = self._failure("server", server, wanted, None) if server_went_first else failure
            server.end()
        self.peaks()
        self._tokens = {
            member: token for member, token in self._tokens.items() if member not in (sim, server)
        }
        return failure

    def _start(self, box: Box, module: str, arguments: Message, grace_s: float) -> Member:
        def deliver(member: Member, message: Message) -> None:
            if message["kind"] == "log":
                self._log(f"[{box.role}] {message['text']}")
            elif message["kind"] != "stopping":
                self._inbox.put((member, message))

        launch = {"module": module, "job": self._job | arguments, "grace_s": grace_s}
        return Member(self._runtime, box, launch | {"sample_s": self._task.sample_s}, deliver)

    def _timeout_s(self, phase: int) -> float:
        config = self._task.config
        limits: dict[int, float] = {
            Phase.STARTING: max(IMPORT_TIMEOUT_S, config.train.timeout_s),
            Phase.WORKING: config.train.timeout_s,
            Phase.ENV_START: config.env.start_timeout_s,
            Phase.ENV: config.env.timeout_s * config.train.envs,
            Phase.SAVING: config.train.timeout_s * LONG_TIMEOUT_FACTOR,
            Phase.ITERATING: config.train.timeout_s * LONG_TIMEOUT_FACTOR,
        }
        return limits[phase]

    def _failure(self, role: Role, member: Member, where: Message, hung_s: float | None) -> Failure:
        cause: Cause
        if member.ran_out_of_memory or (hung_s and member.near_cap):
            cause, detail = "oom", ""
        elif hung_s:
            cause, detail = "hang", f"no sign of life for {hung_s:g} s"
        else:
            cause = cause_of(member.last_word)
            detail = member.last_word.get("message") or describe_exit((member.exit or {}).get("code"))
        rebuilt = {"rebuilding": bool(where["rebuilding"]), "rebuilt_steps": where["rebuilt_steps"]}
        rebuilt["eval_episode"] = where["evaluating"] - 1 if where["evaluating"] else None
        return Failure(role, cause, where["step"], member.cap_bytes, self.explain(detail), **rebuilt)
