"""One trainer process and its sidecars, from start to end. It reports failures and decides nothing."""

import math
import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from harness.config import scripts, variables
from harness.config.schema import Config
from harness.host.claims.claims import Claim
from harness.host.runtimes.base import Runtime, WorkerSpec, in_container
from harness.host.supervise import excerpts
from harness.host.supervise.failure import NAMES, Cause, Failure, Role, cause_of
from harness.host.supervise.policy import Caps
from harness.host.supervise.standby import Standby
from harness.host.supervise.worker import Work, Worker
from harness.storage.folder import RunFolder
from harness.worker.keeper.process_tree import describe_exit
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.messages import Report, Task

TICK_S = 0.1
# A longer gap between two ticks is the machine asleep or the supervisor suspended, and no hang.
MAX_TICK_S = 0.5
IMPORT_TIMEOUT_S = 300.0
LONG_TIMEOUT_FACTOR = 10
STOP_GRACE_S, TURN_GRACE_S = 30.0, 600.0
SIM_EXIT_WAIT_S = 2.0


@dataclass(frozen=True)
class Workload:
    module: str
    config: Config
    folder: RunFolder
    task: Task  # The group adds the config, the paths and a script's command.
    role: str | None = None  # the label of every container, where they are not a run's trainer and sim
    sample_s: float = 0.05


class WorkerGroup:
    def __init__(
        self,
        runtime: Runtime,
        load: Workload,
        caps: Caps,
        claim: Claim,
        log: Callable[[str, str], None],
        standby: Standby | None = None,
    ) -> None:
        """`log` is given each line of output with its worker's role, from another thread.

        With a `standby`, the trainer is the spare of the one before, where there is one, and leaves its own.
        """
        self.caps, self._claim, self._standby = caps, claim, standby
        self.sims: dict[int, Worker] = {}
        self.server: Worker | None = None
        self._runtime, self._load, self._log = runtime, load, log
        self._inbox: queue.SimpleQueue[tuple[Worker, Report]] = queue.SimpleQueue()
        self._tokens: dict[Worker, str] = {}
        self._peaks: dict[str, int] = {}
        self._stopping = False
        self._hung_s: float | None = None
        config, inside = load.config, runtime.inside(load.folder)
        seen = config if runtime.kind == "local" else _with_paths_inside(config)
        self._shared: dict[str, Any] = {
            "config": seen.for_workers(),
            "folder": inside.path.as_posix(),
            "code": inside.code.as_posix() if config.env.code else None,
        }
        self._spec = WorkerSpec(
            role=load.role or "trainer",
            folder=load.folder,
            access="write",
            cap_bytes=caps.trainer_bytes,
            cpus=config.budget.cpus,
            threads=config.train.threads,
            is_portable=config.is_portable,
            network=config.env.opens_network,
            data=tuple(config.env.data),
            gpus=claim.gpus[: config.budget.gpus],
        )

    def __enter__(self) -> Self:
        load = self._load
        task = replace(load.task, command=scripts.command(load.config))
        # A script's checkpoint can only come at the end of its turn.
        grace_s = TURN_GRACE_S if getattr(load.config.agent, "uses_job", False) else STOP_GRACE_S
        self.trainer = self._start(self._spec, load.module, task, grace_s, self._standby)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._standby:
            self._standby.keep(self.trainer)
        else:
            self.trainer.end()
        closes_itself = not error and isinstance(self.trainer.last_word, messages.Finished | messages.Halted)
        for sim in self.sims.values():
            sim.end(patience_s=SIM_EXIT_WAIT_S if closes_itself else 0)
        if self.server:
            self.server.end()
        self._claim.note_use(0)

    def events(self) -> Iterator[Report | Failure | None]:
        """The trainer's messages, each sidecar's failure, and None as time passes, until the trainer is gone.

        A failed sidecar is replaced when the caller comes back for the next event, unless it called `stop`.
        """
        quiet_s, beats, last_tick = 0.0, -1, time.monotonic()
        while True:
            try:
                worker, message = self._inbox.get(timeout=TICK_S)
            except queue.Empty:
                pass
            else:
                if worker is not self.trainer:
                    if isinstance(message, messages.Gone) and (token := self._tokens.get(worker)):
                        self.trainer.tell(messages.SimGone(subject=token))
                elif isinstance(message, messages.Gone):
                    return
                elif isinstance(message, messages.SimWanted):
                    yield from self._replace_sim(message)
                else:
                    yield message
            if (now := time.monotonic()) - last_tick >= TICK_S:
                vitals = self.trainer.vitals
                quiet_s = quiet_s + min(now - last_tick, MAX_TICK_S) if vitals.beats == beats else 0.0
                beats, last_tick = vitals.beats, now
                if quiet_s > self._timeout_s(vitals.phase) + MAX_TICK_S and not self._hung_s:
                    self._hung_s = self._timeout_s(vitals.phase)
                    self.trainer.end(hung=True)
                self._claim.note_use(sum(each.vitals.used_bytes for each in self.workers().values()))
                yield None

    def stop(self) -> None:
        """Asks the trainer to checkpoint and end."""
        if not self._stopping:
            self._stopping = True
            self.trainer.tell(messages.Stop())

    def set_caps(self, caps: Caps) -> None:
        """The trainer gives memory up before a sidecar gets it."""
        self.trainer.resize(caps.trainer_bytes)
        self.caps = caps

    def workers(self) -> dict[str, Worker]:
        sims = {f"sim{index or ''}": sim for index, sim in self.sims.items()}
        return {"trainer": self.trainer, **sims, **({"server": self.server} if self.server else {})}

    def peaks(self) -> dict[str, int]:
        for name, worker in self.workers().items():
            self._peaks[name] = max(self._peaks.get(name, 0), worker.vitals.peak_bytes)
        return self._peaks

    def trainer_failure(self) -> Failure:
        return self._failure("trainer", self.trainer, self.trainer.vitals, self._hung_s)

    def explain(self, text: str) -> str:
        """A worker's words, with each path as the user knows it."""
        load, inside = self._load, self._shared["folder"]
        if code := load.config.env.code:
            copies = [f"{each.process.scratch}/code" for each in self.workers().values() if each.process]
            for copy in (*copies, f"{inside}/work/.", f"{inside}/work"):
                text = text.replace(f'File "{copy}/', f'File "{code}/')
        return text.replace(inside, str(load.folder.path))

    def _replace_sim(self, wanted: messages.SimWanted) -> Iterator[Failure]:
        if old := self.sims.get(wanted.index):
            yield self._retire(old, wanted)
        if self._stopping:
            return
        spec = replace(self._spec, role=self._load.role or "sim", beside=self.trainer.process, gpus=())
        if server := self._load.config.env.own_server:
            own = replace(spec, access="none", cap_bytes=self.caps.server_bytes, server=server)
            self.server = self._start(replace(own, gpus=self._claim.gpus[: server.gpus]), "", Task(), 0)
            self._tokens[self.server] = wanted.token
        spec = replace(spec, access="code" if self._shared["code"] else "none", cap_bytes=self.caps.sim_bytes)
        sim = self._start(
            spec, "harness.envs.transport.sidecar", Task(port=wanted.port, token=wanted.token), 0
        )
        self.sims[wanted.index], self._tokens[sim] = sim, wanted.token

    def _retire(self, sim: Worker, wanted: messages.SimWanted) -> Failure:
        """A server and its sidecar end together. If the server went first, it is the cause."""
        server, patience_s = self.server, 0 if wanted.hung_s else SIM_EXIT_WAIT_S
        server_went_first = server and server.ends_within(patience_s)
        sim.end(patience_s=0 if server else patience_s, hung=bool(wanted.hung_s))
        failure = self._failure("sim", sim, wanted, wanted.hung_s)
        if server:
            failure = self._failure("server", server, wanted, None) if server_went_first else failure
            server.end()
        self.peaks()
        self._tokens = {
            worker: token for worker, token in self._tokens.items() if worker not in (sim, server)
        }
        return failure

    def _start(
        self, spec: WorkerSpec, module: str, task: Task, grace_s: float, standby: Standby | None = None
    ) -> Worker:
        def deliver(worker: Worker, report: Report) -> None:
            if isinstance(report, messages.Output):
                self._log(spec.role, report.text)
            else:
                self._inbox.put((worker, report))

        has_turns = grace_s and not task.command and not self._load.role
        env = self._load.config.env
        is_ours = not spec.server  # A simulator's own image keeps its own environment.
        work = Work(
            module,
            replace(task, **self._shared),
            grace_s,
            self._load.sample_s,
            TURN_GRACE_S * bool(has_turns),
            wants_spare=bool(standby),
            variables=variables.for_worker(env.variables, env.secrets) if is_ours else {},
            secrets=tuple(env.secrets) if is_ours else (),
        )
        return Worker(self._runtime, spec, work, deliver, standby.take(spec.cap_bytes) if standby else None)

    def _timeout_s(self, phase: int) -> float:
        config = self._load.config
        limits: dict[int, float] = {
            Phase.STARTING: max(IMPORT_TIMEOUT_S, config.train.timeout_s),
            Phase.WORKING: config.train.timeout_s,
            Phase.ENV_START: config.env.start_timeout_s,
            Phase.ENV: config.env.batch_timeout_s(config.train.envs),
            Phase.SAVING: config.train.timeout_s * LONG_TIMEOUT_FACTOR,
            Phase.ITERATING: config.train.timeout_s * LONG_TIMEOUT_FACTOR,
            Phase.CLOSING: math.inf,
        }
        return limits[phase]

    def _failure(self, role: Role, worker: Worker, where: messages.Position, hung_s: float | None) -> Failure:
        cause: Cause
        if worker.ran_out_of_memory or (hung_s and worker.near_cap):
            cause, detail = "oom", ""
        elif hung_s:
            cause, detail = "hang", f"no sign of life for {hung_s:g} s"
        else:
            cause = cause_of(worker.crash)
            detail = (
                worker.crash.message
                if worker.crash
                else describe_exit(worker.exit.code if worker.exit else None)
            )
        is_explained = isinstance(worker.last_word, messages.Failed)
        own = excerpts.of(list(worker.tail), ended_by_error=cause != "oom", only_own_frames=is_explained)
        is_exit_code = worker.crash and not worker.crash.error  # of a script
        if cause == "crash" and own.error and is_exit_code:
            detail = f"{detail}, after {own.error:.600}"
        texts = [own.text(NAMES[role])]
        for sim in self.sims.values() if role == "trainer" else ():
            theirs = excerpts.of(list(sim.tail), ended_by_error=is_explained, only_own_frames=True)
            texts.append(theirs.text(NAMES["sim"]))
        return Failure(
            role,
            cause,
            where.step,
            worker.cap_bytes,
            self.explain(detail),
            raised=bool(cause == "crash" and worker.crash and (worker.crash.error or own.error)),
            in_env=role != "trainer" or where.phase == Phase.ENV,
            rebuilding=bool(where.rebuilding),
            rebuilt_steps=where.rebuilt_steps,
            eval_episode=where.evaluating - 1 if where.evaluating else None,
            excerpt=self.explain("\n".join(list(filter(None, dict.fromkeys(texts)))[:3])),
        )


def _with_paths_inside(config: Config) -> Config:
    code = config.env.code and in_container(config.env.code)
    return config.but(env={"code": code, "data": list(map(in_container, config.env.data))})
