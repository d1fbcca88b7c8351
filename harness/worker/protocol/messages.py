"""Every message between a supervisor and its workers: JSON, one object a line, told apart by `kind`.

Both ends always speak the same protocol, since a run goes on in its own image only while `version` says so.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Frozen:
    """Makes each subclass a frozen dataclass whose fields are given by keyword."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """Makes one from its fields, and passes over other values, such as docker/server.sh sends."""
        known = fields(cls)  # type: ignore[arg-type]
        return cls(**{each.name: values[each.name] for each in known if each.name in values})


class Message(Frozen):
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
    """Tells a keeper which work to start, and how to watch it."""

    kind = "launch"
    role: str
    task: dict[str, Any]  # the fields of that role's task
    sample_s: float  # between two readings of its memory
    grace_s: float = 0  # from a stop to a kill
    turn_grace_s: float = 0  # the same, for work that goes on giving signs of life
    wants_spare: bool = False  # so that another launch may follow this one's exit
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # for the work, secrets included
    # A `Worker` fills these in, once its runtime has started the keeper.
    scratch: str = ""
    cap_bytes: int = 0
    enforced: bool = False
    is_contained: bool = False  # so that /tmp and /dev/shm are its own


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
    def decode(line: bytes) -> "Report":
        """Returns the report on this line. Any other line is taken for output."""
        try:
            values = json.loads(line)
            return _REPORTS[values["kind"]].of(values)
        except (AttributeError, KeyError, TypeError, ValueError):  # The keeper's own error output.
            return Output(text=line.decode(errors="replace"))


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
    is_meant: bool = False  # The one before it has not failed.


class ServerUp(Report):
    """From a sidecar, whose server has passed its check."""

    kind = "server_up"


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
    rewinds: int = 0  # how often a script without harness.job has begun its steps anew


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
    """Returns this class and those below it that have a kind of their own, by that kind."""
    found = {}
    if "kind" in vars(base):
        found[base.kind] = base
    for subclass in base.__subclasses__():
        found |= _by_kind(subclass)
    return found


_ORDERS: dict[str, type[Order]] = _by_kind(Order)
_REPORTS: dict[str, type[Report]] = _by_kind(Report)
