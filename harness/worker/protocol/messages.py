"""Every message between a supervisor and its workers: JSON, one object a line, told apart by `kind`.

A stored Docker run goes on in its own image, so today's supervisor talks to the workers of every release.
That makes these messages, and the modules that a launch names, part of what is stored.
Give a new field a default, and never rename one. Raise PROTOCOL for any other change, and teach `decode`
the older form.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Self, dataclass_transform

PROTOCOL = 2  # A worker that sends no Hello speaks 1.


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """Passes over fields that this release does not know."""
        known = fields(cls)  # type: ignore[arg-type]
        return cls(**{each.name: values[each.name] for each in known if each.name in values})


class Task(_Frozen):
    """What a worker is to do. Paths are as the worker sees them."""

    folder: str = ""
    config: dict[str, Any] = field(default_factory=dict)  # without the keys that have their defaults
    code: str | None = None
    spec: dict[str, Any] | None = None
    probe: bool = False
    rehearsal: str = ""  # of a restart, in the probe: "before" it or "after" it
    command: list[str] = field(default_factory=list)  # a script's
    # What the restart policy asks of a trainer.
    expects_checkpoint: bool = False
    checkpoints_at: list[int] = field(default_factory=list)
    cut_episodes: bool = False
    check_replay: bool = False  # all of it
    is_mended: bool = False  # the code is newer than the checkpoint
    stop_at: int = 0
    only_begins: bool = False  # and leaves its untrained state as checkpoint 0, for a fork
    evaluated: dict[str, Any] = field(default_factory=dict)
    # Where a sidecar calls its trainer.
    port: int = 0
    token: str = ""
    # For `eval` and `export`.
    video: bool = False
    longest_episode: int = 0  # that training has played to its end
    format: str = ""
    interface: dict[str, Any] | None = None
    # For a sweep's dispatcher.
    sweep_kind: str = ""
    address: str | None = None
    memory_bytes: int | None = None
    cpus: float = 0
    gpus: int = 0


class Message(_Frozen):
    kind: ClassVar[str]

    def encode(self) -> bytes:
        return json.dumps({"kind": self.kind, **asdict(self)}).encode() + b"\n"


class Order(Message):
    """From the supervisor. The keeper obeys the first four, and passes the rest and `Stop` on."""

    @staticmethod
    def decode(line: bytes) -> "Order":
        values = json.loads(line)
        return _ORDERS[values["kind"]].of(values)


class Launch(Order):
    kind = "launch"
    module: str
    job: dict[str, Any]  # a Task
    scratch: str
    cap_bytes: int
    enforced: bool
    is_contained: bool = True  # so that /tmp and /dev/shm are its own
    grace_s: float  # from a stop to a kill
    sample_s: float
    turn_grace_s: float = 0  # the same, for work that goes on giving signs of life
    wants_spare: bool = False  # so that another launch may follow this one's exit
    variables: dict[str, str] = field(default_factory=dict)  # for the work's environment, secrets included


class Stop(Order):
    kind = "stop"


class Kill(Order):
    kind = "kill"
    show_stacks: bool = False


class SetCap(Order):
    kind = "cap"
    cap_bytes: int


class SaveNow(Order):
    kind = "checkpoint"


class CutEpisodes(Order):
    kind = "cut_episodes"


class SimGone(Order):
    kind = "sim_gone"
    subject: str  # its token


class Go(Order):
    kind = "go"


class Report(Message):
    """From a worker or its keeper."""

    @staticmethod
    def decode(line: bytes, protocol: int = PROTOCOL) -> "Report":
        try:
            values = json.loads(line)
            kind = _REPORTS[values.pop("kind")]
            return kind.of({"answer": values} if protocol == 1 and kind is Finished else values)
        except (AttributeError, KeyError, TypeError, ValueError):  # The keeper's own error output.
            return Output(text=line.decode(errors="replace"))


class Hello(Report):
    kind = "hello"
    protocol: int


class Output(Report):
    kind = "log"
    text: str


class Position(Report):
    """A reading of the worker's heartbeat."""

    step: int = 0
    beats: int = 0
    phase: int = 0
    rebuilt_steps: int = 0
    rebuilding: int = 0
    evaluating: int = 0


class Vitals(Position):
    kind = "pulse"
    used_bytes: int = 0
    peak_bytes: int = 0


class Exited(Vitals):
    kind = "exit"
    code: int
    oom: bool
    has_spare: bool = False  # The keeper stays, and waits for another launch.


class Stopping(Report):
    kind = "stopping"


class Gone(Report):
    """Never sent: the supervisor makes it when a worker's output ends."""

    kind = "gone"


class SimWanted(Position):
    kind = "sim_wanted"
    index: int
    port: int
    token: str
    hung_s: float | None


class Setting(Report):
    kind = "setting"
    setting: dict[str, str]


class Saved(Report):
    """What run.json says of a checkpoint."""

    step: int = 0
    weights_sha256: str | None = None
    recent_return: float | None = None
    end_reason: str | None = None


class Restored(Saved):
    kind = "restored"
    inexact_reasons: list[str] = field(default_factory=list)


class Checkpointed(Saved):
    kind = "checkpoint"
    reason: str
    bytes: int
    draft: bool = False  # It counts only if its script goes on to exit with 0.


class Progressed(Report):
    kind = "progress"
    recent_return: float | None


class Corrupted(Report):
    kind = "corrupt"
    step: int
    reason: str


class Repaired(Report):
    kind = "repaired"
    step: int
    files: list[str]  # each with what was wrong
    lost: int  # transitions


class Skipped(Report):
    kind = "skipped"
    step: int
    seed: int  # the episode's
    reason: str


class Inexact(Report):
    kind = "inexact"
    step: int
    reason: str


class EpisodeEvaluated(Report):
    kind = "evaluated"
    step: int
    episode: int
    played: tuple[Any, ...] | None  # an `Episode` of harness.storage.scoring, or None if the env failed


class EpisodeLeftOut(Report):
    kind = "eval_failed"
    step: int
    episode: int
    reason: str


class Evaluated(Report):
    kind = "evaluation"
    step: int
    mean_return: float | None  # None if any episode failed
    episodes: int  # that were played through
    best: bool
    failed_episodes: int = 0
    cut_at: int | None = None  # the step at which the episodes were cut, if any was


class Measured(Report):
    """A probe's answer so far."""

    kind = "measured"
    answer: dict[str, Any]


class RayReady(Report):
    kind = "ready"
    own_bytes: int
    worker_bytes: int
    nodes: list[tuple[int, float, int]]  # each one's memory, CPUs and GPUs


class LastWord(Report):
    """How the work ended. A worker that was killed has none."""


class Finished(LastWord):
    kind = "finished"
    answer: dict[str, Any] = field(default_factory=dict)


class Halted(LastWord):
    kind = "stopped"


class Crashed(LastWord):
    """A restart may help."""

    kind = "error"
    error: str = ""  # the exception's class
    message: str


class Failed(Crashed):
    """A restart would fail in the same way."""

    kind = "failed"


def _by_kind(base: type[Any]) -> dict[str, Any]:
    own = {base.kind: base} if "kind" in vars(base) else {}
    return own | {kind: each for below in base.__subclasses__() for kind, each in _by_kind(below).items()}


_ORDERS: dict[str, type[Order]] = _by_kind(Order)
_REPORTS: dict[str, type[Report]] = _by_kind(Report)
