"""One trainer process and its sidecars, from start to end. It reports failures and decides nothing."""

import math
import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from harness.config import scripts, servers, variables
from harness.config.schema import Config
from harness.data import sources
from harness.errors import Refused
from harness.host.claims.claims import Claim
from harness.host.runtimes.base import Runtime, ServerProgram, WorkerSpec, in_container
from harness.host.supervise import excerpts
from harness.host.supervise.failure import NAMES, Cause, Failure, Role, cause_of
from harness.host.supervise.policy import Caps
from harness.host.supervise.server import Server
from harness.host.supervise.worker import Standby, Worker
from harness.storage.folder import RunFolder
from harness.worker.keeper.process_tree import describe_exit
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.messages import Launch, Report
from harness.worker.protocol.tasks import PoolTask, RunTask, ServerTask, SidecarTask, TrainerTask

TICK_S = 0.1
# A longer gap between two ticks is the machine asleep or the supervisor suspended, and no hang.
MAX_TICK_S = 0.5
IMPORT_TIMEOUT_S = 300.0
LONG_TIMEOUT_FACTOR = 10
STOP_GRACE_S = 30.0
TURN_GRACE_S = 600.0
SIM_EXIT_WAIT_S = 2.0
# The time between two readings of a worker's memory.
SAMPLE_S = 0.05
PROBE_SAMPLE_S = 0.005
MOST_EXCERPTS = 3


class WorkerGroup:
    def __init__(
        self,
        runtime: Runtime,
        config: Config,
        folder: RunFolder,
        task: PoolTask,
        *,
        caps: Caps,
        claim: Claim,
        log: Callable[[str, str], None],
        standby: Standby | None = None,
        is_one_off: bool = False,
    ) -> None:
        """Prepares to do a task. The group adds the config, the paths and a script's command to it.

        `log` is given each line of output with its worker's role, from another thread. With a `standby`, the
        trainer is the spare of the one before, where there is one, and leaves a spare of its own. The workers
        of a one-off are all labelled "probe", so that nobody takes them for a run's trainer and sidecar.
        """
        self.caps = caps
        self.sims: dict[int, Worker] = {}
        self.servers: dict[int, Server] = {}  # each by its sidecar's index
        self._runtime = runtime
        self._config = config
        self._folder = folder
        self._task = task
        self._claim = claim
        self._log = log
        self._standby = standby
        self._is_one_off = is_one_off
        self._inbox: queue.SimpleQueue[tuple[Worker, Report]] = queue.SimpleQueue()
        self._tokens: dict[Worker, str] = {}
        self._peaks: dict[str, int] = {}
        self._stopping = False
        self._hung_s: float | None = None
        self._sample_s = PROBE_SAMPLE_S if task.probe else SAMPLE_S

        inside = runtime.inside(folder)
        config_inside = config if runtime.kind == "local" else _with_paths_inside(config)
        self._of_every_task: dict[str, Any] = {
            "config": config_inside.for_workers(),
            "folder": inside.path.as_posix(),
            "code": inside.code.as_posix() if config.env.code else None,
        }
        self._trainer_spec = WorkerSpec(
            role="probe" if is_one_off else "trainer",
            folder=folder,
            access="write",
            cap_bytes=caps.trainer_bytes,
            cpus=config.budget.cpus,
            threads=config.train.threads,
            is_portable=config.is_portable,
            network=config.env.opens_network,
            data=tuple(dict.fromkeys([*config.env.data, *_given_data(config, task)])),
            gpus=claim.gpus[: config.budget.gpus],
        )

    def __enter__(self) -> Self:
        self.trainer = self._start_trainer()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._standby:
            self._standby.keep(self.trainer)
        else:
            self.trainer.end()
        closes_itself = not error and isinstance(self.trainer.last_word, messages.Finished | messages.Halted)
        for sim in self.sims.values():
            sim.end(patience_s=SIM_EXIT_WAIT_S if closes_itself else 0)
        for server in self.servers.values():
            server.end()
        self._claim.note_use(0)

    def events(self) -> Iterator[Report | Failure | None]:
        """Yields the trainer's messages, each sidecar's failure, and None as time passes.

        It ends when the trainer is gone. A failed sidecar is replaced when the caller comes back for the next
        event, unless it called `stop`.
        """
        quiet_s = 0.0
        last_beats = -1
        last_tick = time.monotonic()
        while True:
            try:
                worker, message = self._inbox.get(timeout=TICK_S)
            except queue.Empty:
                pass
            else:
                if worker is not self.trainer:
                    self._hear_from_sim(worker, message)
                elif isinstance(message, messages.Gone):
                    return
                elif isinstance(message, messages.SimWanted):
                    yield from self._replace_sim(message)
                else:
                    yield message

            now = time.monotonic()
            if now - last_tick < TICK_S:
                continue
            vitals = self.trainer.vitals
            if vitals.beats == last_beats:
                quiet_s += min(now - last_tick, MAX_TICK_S)
            else:
                quiet_s = 0.0
            last_beats = vitals.beats
            last_tick = now
            timeout_s = self._timeout_s(vitals.phase)
            if quiet_s > timeout_s + MAX_TICK_S and not self._hung_s:
                self._hung_s = timeout_s
                self.trainer.end(hung=True)
            self._claim.note_use(sum(each.vitals.used_bytes for each in self.workers().values()))
            yield None

    def stop(self) -> None:
        """Asks the trainer to checkpoint and end."""
        if not self._stopping:
            self._stopping = True
            self.trainer.tell(messages.Stop())

    def set_caps(self, caps: Caps) -> None:
        """Changes the trainer's cap now, and a sidecar's at its next start, so that the total holds."""
        self.trainer.resize(caps.trainer_bytes)
        self.caps = caps

    def workers(self) -> dict[str, Worker]:
        workers = {"trainer": self.trainer}
        for index, sim in self.sims.items():
            workers[f"sim{index or ''}"] = sim
        for index, server in self.servers.items():
            workers[f"server{index or ''}"] = server.worker
        return workers

    def peaks(self) -> dict[str, int]:
        """Returns the most memory that each worker, or one that it replaced, has used."""
        for name, worker in self.workers().items():
            self._peaks[name] = max(self._peaks.get(name, 0), worker.vitals.peak_bytes)
        return self._peaks

    def trainer_failure(self) -> Failure:
        return self._failure("trainer", self.trainer, self.trainer.vitals, self._hung_s)

    def explain(self, text: str) -> str:
        """Returns a worker's words, with each path as the user knows it."""
        inside = self._of_every_task["folder"]
        code = self._config.env.code
        if code:
            copies = [f"{each.process.scratch}/code" for each in self.workers().values() if each.process]
            for copy in (*copies, f"{inside}/work/.", f"{inside}/work"):
                text = text.replace(f'File "{copy}/', f'File "{code}/')
        return text.replace(inside, str(self._folder.path))

    def _start_trainer(self) -> Worker:
        task = self._task
        command = scripts.command(self._config)
        if isinstance(task, TrainerTask):
            task = replace(task, command=command)
        # A script's checkpoint can only come at the end of its turn.
        uses_job = getattr(self._config.agent, "uses_job", False)
        has_turns = not command and not self._is_one_off
        launch = replace(
            self._launch(task, self._users_server(0)),
            grace_s=TURN_GRACE_S if uses_job else STOP_GRACE_S,
            turn_grace_s=TURN_GRACE_S if has_turns else 0,
            wants_spare=bool(self._standby),
        )
        predecessor = self._standby.take(self._trainer_spec, launch) if self._standby else None
        return self._start(self._trainer_spec, launch, predecessor)

    def _hear_from_sim(self, worker: Worker, message: Report) -> None:
        """Takes in a report of a sidecar or a server."""
        if isinstance(message, messages.Gone) and worker in self._tokens:
            self.trainer.tell(messages.SimGone(subject=self._tokens[worker]))
        elif isinstance(message, messages.ServerUp):
            for index, server in self.servers.items():
                if self.sims[index] is worker:
                    server.is_up = True

    def _replace_sim(self, wanted: messages.SimWanted) -> Iterator[Failure]:
        """Yields the failure of the sidecar that had this place, if one had, and then starts another."""
        if wanted.index in self.sims:
            failure = None if wanted.is_meant else self._sim_failure(wanted)
            self._retire(wanted.index)
            if failure:
                yield failure
        if self._stopping:
            return
        env = self._config.env
        spec = replace(
            self._trainer_spec,
            role="probe" if self._is_one_off else "sim",
            access="code" if env.code else "none",
            cap_bytes=self.caps.sim_bytes,
            beside=self.trainer.process,
            gpus=(),
            trainers_gpus=self._trainer_spec.gpus,
        )
        address = self._users_server(wanted.index)
        obstacle = ""
        if env.own_server:
            if self._runtime.kind == "apptainer":  # Its containers can share no network but the machine's.
                spec = replace(spec, network=True)
            shares_network = spec.network or self._runtime.kind == "local"
            server = Server(env.own_server, partial(self._start_server, spec), shares_network=shares_network)
            self.servers[wanted.index] = server
            self._tokens[server.worker] = wanted.token
            address = server.variables
            obstacle = server.obstacle
        launch = self._launch(SidecarTask(port=wanted.port, token=wanted.token), address)
        sim = self._start(spec, launch, obstacle=obstacle)
        self.sims[wanted.index] = sim
        self._tokens[sim] = wanted.token

    def _start_server(self, sim_spec: WorkerSpec, program: ServerProgram, obstacle: str) -> Worker:
        """Starts a server beside its sidecar. An image of its own keeps its environment, and gets no task."""
        assert self._config.env.server
        spec = replace(
            sim_spec,
            role="probe" if self._is_one_off else "server",
            cap_bytes=self.caps.server_bytes,
            server=program,
            gpus=self._claim.gpus[: self._config.env.server.gpus],
        )
        if program.image:
            spec = replace(spec, access="none")
            launch = Launch(role="server", task={}, sample_s=self._sample_s)
            return Worker(self._runtime, spec, launch, partial(self._deliver, spec.role), obstacle=obstacle)
        task = ServerTask(command=list(program.command), port=program.port)
        return self._start(spec, self._launch(task, program.variables), obstacle=obstacle)

    def _users_server(self, index: int) -> dict[str, str]:
        """Returns the variable that leads a host of envs to its server, if the user runs that."""
        server = self._config.env.server
        address = server.address_of(index) if server else None
        return {servers.VARIABLE: address} if address else {}

    def _sim_failure(self, wanted: messages.SimWanted) -> Failure:
        """Returns the failure of a sidecar that its trainer has lost, or its server's if that came first."""
        sim = self.sims[wanted.index]
        server = self.servers.get(wanted.index)
        has_hung = bool(wanted.hung_s)
        if not server:
            sim.end(patience_s=0 if has_hung else SIM_EXIT_WAIT_S, hung=has_hung)
            return self._failure("sim", sim, wanted, wanted.hung_s)

        if server.is_to_blame(sim, has_hung=has_hung):
            hung_s = None if server.worker.ends_within(0) else wanted.hung_s
            failure = server.explained(self._failure("server", server.worker, wanted, hung_s), hung_s)
        else:
            sim.end(hung=has_hung)
            failure = self._failure("sim", sim, wanted, wanted.hung_s)
            theirs = excerpts.of(list(server.worker.tail)).text(NAMES["server"])
            failure = replace(
                failure, excerpt="\n".join(filter(None, [failure.excerpt, self.explain(theirs)]))
            )
        return replace(failure, place=self._place(wanted.index))

    def _place(self, index: int) -> str:
        if index == self._config.train.hosts:
            return "evaluation"
        return f"runner {index + 1}" if self._config.train.hosts > 1 else ""

    def _retire(self, index: int) -> None:
        """Ends a sidecar and its server."""
        self.sims[index].end()
        self._tokens.pop(self.sims[index], None)
        server = self.servers.get(index)
        if server:
            server.end()
            self._tokens.pop(server.worker, None)
        self.peaks()  # Notes theirs before they are replaced.

    def _launch(self, task: RunTask, address: dict[str, str]) -> Launch:
        """Returns the launch of a task. `address` has the variable that leads to its server, if any."""
        env = self._config.env
        task = replace(task, **self._of_every_task)
        return Launch(
            role=task.role,
            task=asdict(task),
            sample_s=self._sample_s,
            variables=variables.for_worker(env.variables, env.secrets) | address,
        )

    def _start(
        self, spec: WorkerSpec, launch: Launch, after: Worker | None = None, obstacle: str = ""
    ) -> Worker:
        deliver = partial(self._deliver, spec.role)
        secrets = self._config.env.secrets
        return Worker(self._runtime, spec, launch, deliver, secrets=secrets, after=after, obstacle=obstacle)

    def _deliver(self, role: str, worker: Worker, report: Report) -> None:
        if isinstance(report, messages.Output):
            self._log(role, report.text)
        else:
            self._inbox.put((worker, report))

    def _timeout_s(self, phase: int) -> float:
        """Returns how long the trainer may give no sign of life in this phase."""
        config = self._config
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
        cause, detail = _cause_and_detail(worker, hung_s)
        is_explained = isinstance(worker.last_word, messages.Failed)
        own = excerpts.of(list(worker.tail), ended_by_error=cause != "oom", only_own_frames=is_explained)
        raised = False
        if cause == "crash" and worker.crash:
            raised = bool(worker.crash.error or own.error)
            if own.error and not worker.crash.error:  # A script's crash is only its exit code.
                detail = f"{detail}, after {own.error:.600}"

        texts = [own.text(NAMES[role])]
        if role == "trainer":
            for sim in self.sims.values():
                theirs = excerpts.of(list(sim.tail), ended_by_error=is_explained, only_own_frames=True)
                texts.append(theirs.text(NAMES["sim"]))
        distinct_texts = [text for text in dict.fromkeys(texts) if text]

        return Failure(
            role=role,
            cause=cause,
            step=where.step,
            cap_bytes=worker.cap_bytes,
            detail=self.explain(detail),
            raised=raised,
            in_env=role != "trainer" or where.phase == Phase.ENV,
            rebuilding=bool(where.rebuilding),
            rebuilt_steps=where.rebuilt_steps,
            eval_episode=where.evaluating - 1 if where.evaluating else None,
            excerpt=self.explain("\n".join(distinct_texts[:MOST_EXCERPTS])),
        )


def _cause_and_detail(worker: Worker, hung_s: float | None) -> tuple[Cause, str]:
    if worker.ran_out_of_memory or (hung_s and worker.near_cap):
        return "oom", ""
    if hung_s:
        return "hang", f"no sign of life for {hung_s:g} s"
    if worker.crash:
        return cause_of(worker.crash), worker.crash.message
    return "crash", describe_exit(worker.exit.code if worker.exit else None)


def _given_data(config: Config, task: PoolTask) -> list[str]:
    """Returns what a trainer must see of replay.start_from. After its first checkpoint, that may be gone."""
    if not config.replay.start_from or not isinstance(task, TrainerTask) or task.probe:
        return []
    try:
        return [str(sources.find(Path(config.replay.start_from)).root)]
    except Refused:
        return []


def _with_paths_inside(config: Config) -> Config:
    start_from = config.replay.start_from and in_container(config.replay.start_from)
    config = config.but(replay={"start_from": start_from})
    code = config.env.code and in_container(config.env.code)
    data = [in_container(path) for path in config.env.data]
    kwargs = config.env.kwargs_with_files(in_container)
    return config.but(env={"code": code, "data": data, "kwargs": kwargs})
