"""What each role of worker is asked to do. Paths are as the worker sees them."""

from dataclasses import field
from typing import Any

from harness.worker.protocol.messages import Frozen


class Task(Frozen):
    folder: str = ""

    @property
    def role(self) -> str:
        """Returns the name under which `harness.worker.main` finds the code for this task."""
        raise NotImplementedError


class RunTask(Task):
    """A task that is about one run. A `WorkerGroup` fills in the folder and these two fields."""

    config: dict[str, Any] = field(default_factory=dict)
    code: str | None = None  # the archive of the user's code, or the folder that holds it

    @property
    def agent_name(self) -> str:
        return self.config["agent"]["name"]


class PoolTask(RunTask):
    """A task whose worker steps envs through a pool."""

    spec: dict[str, Any] | None = None  # the env's spaces, if the probe has found them
    probe: bool = False
    cut_episodes: bool = False  # in place of playing the unfinished ones again
    evaluated: dict[str, Any] = field(default_factory=dict)  # the episodes that earlier processes played


class TrainerTask(PoolTask):
    """A task to train a run, or to probe it."""

    command: list[str] = field(default_factory=list)  # a script's
    rehearsal: str = ""  # of a restart, in the probe: "before" it or "after" it
    only_begins: bool = False  # and leaves its untrained state as checkpoint 0, for a fork
    stop_at: int = 0  # a step
    expects_checkpoint: bool = False
    checkpoints_at: list[int] = field(default_factory=list)  # steps that the restart policy asks for
    check_replay: bool = False  # all of it
    is_mended: bool = False  # the code is newer than the checkpoint
    programs_key: str = ""  # seals the run's compiled programs. With none, they are not stored.

    @property
    def role(self) -> str:
        if self.agent_name in ("script", "rllib"):  # Each is its own probe.
            return self.agent_name
        return "probe" if self.probe else "trainer"


class EvaluateTask(PoolTask):
    """A task to play and score a stored policy."""

    video: bool = False
    longest_episode: int = 0  # that training has played to its end

    @property
    def role(self) -> str:
        return "rllib_evaluate" if self.agent_name == "rllib" else "evaluate"


class ExportTask(PoolTask):
    """A task to write a stored policy in another format, and to check what was written."""

    format: str = ""  # With none, nothing is written, and the policy of `load_policy` is checked.
    interface: dict[str, Any] | None = None  # With one, the policy is for that, and no env is made.

    @property
    def role(self) -> str:
        return "rllib_export" if self.agent_name == "rllib" else "export"


class DatasetTask(PoolTask):
    """A task to survey the data at `source`. With a `dataset_id`, it is to write that run's replay."""

    source: str = ""
    footprint: dict[str, Any] = field(default_factory=dict)  # what the probe has found of the env's spaces
    dataset_id: str = ""
    step: int = 0  # of the run's checkpoint
    is_wrapped: bool = False  # whether values that are not the env's own will do

    @property
    def role(self) -> str:
        return "dataset"


class SidecarTask(RunTask):
    """A task to serve envs to the worker that waits at this rendezvous."""

    port: int
    token: str

    @property
    def role(self) -> str:
        return "sidecar"


class ServerTask(RunTask):
    """A task to run a simulator's server, which has no image of its own."""

    command: list[str]
    port: int

    @property
    def role(self) -> str:
        return "server"


class DispatcherTask(Task):
    """A task to start or join Ray, and to run a sweep's jobs on it."""

    sweep_kind: str
    address: str | None  # of a cluster to join
    memory_bytes: int | None
    cpus: float
    gpus: int

    @property
    def role(self) -> str:
        return "dispatcher"
