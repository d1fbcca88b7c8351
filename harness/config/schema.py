"""What a config may hold. The defaults and their meanings are in conf/."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from harness.config import literals
from harness.config.agents import AgentConfig, BuiltInConfig, ScriptConfig, StockConfig
from harness.config.checking import validate_as
from harness.config.values import (
    Amount,
    Auto,
    Capacity,
    Count,
    Duration,
    Number,
    Option,
    Positive,
    Section,
    Several,
    Size,
    Text,
    Weight,
)
from harness.config.variables import Name, Variables


def _like(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {what}")
        return text

    return AfterValidator(check)


def _wrapper(value: Any) -> Any:
    value = {"_target_": value} if isinstance(value, str) else value
    if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError("must be a class's full name, or {_target_: that name, and its arguments}")
    return value


def _dotted(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    inner = {str(name): _dotted(each) for name, each in value.items()}
    return {
        f"{name}.{rest}" if rest else name: limit
        for name, each in inner.items()
        for rest, limit in (each if isinstance(each, dict) else {"": each}).items()
    }


def _ordered(given: Any) -> Any:
    pairs = given.values() if isinstance(given, dict) else [given]
    if any(isinstance(pair, tuple) and pair[0] >= pair[1] for pair in pairs):
        raise ValueError("must be a number, or [low, high] with the lower first")
    return given


def _from_flag(value: Any) -> Any:
    return None if value is True else [] if value is False else value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_texts(value: Any) -> Any:
    return list(map(_as_text, value if isinstance(value, list) else [value]))


def _server(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@?]+", url):
        raise ValueError(
            "must be a server's URL, such as http://127.0.0.1:5000. Containers can read the config, so a "
            "password goes in MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
        )
    return url


def _sbatch_option(text: str) -> str:
    if not (found := re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", text)):
        raise ValueError("must be a long option of sbatch in one word, such as --qos=long")
    if remedy := OWN_SBATCH_OPTIONS.get(found[1]):
        raise ValueError(remedy)
    return text


Arguments = Annotated[dict[str, JsonValue], BeforeValidator(literals.encoded)]
Targets = Several[Annotated[dict[str, JsonValue], BeforeValidator(_wrapper)]]
Limits = Amount | tuple[Number, Number]
NO_ENV = "none"
PIP_OPTIONS = ("--index-url", "--extra-index-url", "--find-links", "--no-binary", "--only-binary")
REQUIREMENT = rf"(-[re] +|({'|'.join(PIP_OPTIONS)})[ =]+[$:]?\{{?)?[\w./~][^\r\n]*(?<!\\)"
OWN_SBATCH_OPTIONS = {
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "a job's memory comes from budget.memory"),
    **{name: f"set launcher.{name}" for name in ("partition", "account", "time")},
    "cpus-per-task": "set budget.cpus",
    "error": "a job's errors go to slurm.log in its folder",
    **dict.fromkeys(
        ("array", "job-name", "output", "chdir", "nodes", "ntasks", "wrap", "wait", "test-only", "clusters"),
        "the harness could not follow a job with that option",
    ),
}
# These stay with the supervisor. A run's older image may not know them.
HOST_KEYS: dict[str, Any] = {
    "agent": {"label"},
    "launcher": True,
    "track": True,
    "env": {"include", "not_secret"},
    "train": {"time_limit"},
    "run": {"if_exists"},
    "runtime": {"torch", "image"},
}
MAX_ENVS = 4096
MAX_TIMED_ENVS = 128  # or a hang among thousands would go unseen for days
# The envs and wrappers of our presets, whose restarts our own tests cover.
PRESET_ENVS = re.compile(r"harness\.envs\..*|CartPole-v1|Pendulum-v1|ale_py:ALE/.*")
ATARI = "ale_py:ALE/"
PRESET_WRAPPER = "gymnasium.wrappers.AtariPreprocessing"


class ServerConfig(Section):
    """A simulator that is a program of its own, as CARLA is."""

    address: Annotated[str, _like(r"\S+:\d{1,5}", "HOST:PORT")] | None
    image: Text | None
    command: list[str]
    memory: Size
    gpus: Count


class EnvConfig(Section):
    id: Text
    kwargs: Arguments
    wrappers: Annotated[Targets, BeforeValidator(literals.encoded)]
    frame_stack: Annotated[Positive, Field(le=64)]
    clip_reward: bool
    info_keys: Several[Text]
    code: Text | None
    data: Several[Text]
    pip: Several[Annotated[str, _like(REQUIREMENT, "a requirement such as mujoco==3.3.0, or a path")]]
    apt: Several[Annotated[str, _like(r"[a-z0-9][A-Za-z0-9+.:~=-]*", "a Debian package's name")]]
    sidecar: bool
    server: ServerConfig | None
    network: bool
    timeout_s: Amount
    start_timeout_s: Amount
    max_rebuild_steps: Count
    carry_state: bool
    isolate: Auto[bool] = None
    skip_failing_episodes: bool = False
    ignore_state: Several[Text] = Field(default_factory=list)
    vector: bool = False
    score: Literal["own", "wrapped"] | None = None  # A run from before this key has None.
    action_mask: Auto[bool] = False
    reset_options: Arguments = Field(default_factory=dict)
    leave_out: Annotated[list[Text], BeforeValidator(_as_texts)] = Field(default_factory=list)
    clip_observations: Annotated[
        Limits | dict[str, Limits] | None, BeforeValidator(_dotted), AfterValidator(_ordered)
    ] = None
    one_hot: Auto[bool] = None
    # A run from before these two keys has None, and reads and scales its pictures as it began to.
    channels: Literal["auto", "first", "last"] | None = None
    picture_scale: Literal["auto", "bounds"] | None = None
    # Those of the project in `code`, which the plan fills in. A run from before this key has none.
    requirements: Annotated[
        Auto[list[Annotated[str, _like(REQUIREMENT, "a requirement")]]], BeforeValidator(_from_flag)
    ] = Field(default_factory=list)
    definitions: str | None = None  # the source of classes that were given from Python
    include: Several[Text] = Field(default_factory=list)
    variables: Variables = Field(default_factory=dict)
    secrets: Several[Name] = Field(default_factory=list)
    not_secret: Several[Text] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_each_variable_once(self) -> Self:
        for name in self.secrets:
            if name in self.variables:
                raise ValueError(f"{name} is in both env.variables and env.secrets. Keep one of them")
        return self

    @property
    def own_server(self) -> ServerConfig | None:
        """The server, if it is the harness that starts it."""
        return self.server if self.server and not self.server.address else None

    @property
    def is_preset(self) -> bool:
        return bool(PRESET_ENVS.fullmatch(self.id)) and all(
            each["_target_"] == PRESET_WRAPPER for each in self.wrappers
        )

    @property
    def seeds_each_episode(self) -> bool:
        """Of vector envs, only ale-py's is known to begin one env's episode from that env's seed alone."""
        is_atari = self.is_preset and self.id.startswith(ATARI)
        return not self.vector or (is_atari and not self.kwargs.get("episodic_life"))

    def has_own_score(self, *, in_evaluation: bool) -> bool:
        """Says whether returns come from under the wrappers. A stored table goes on as it was begun."""
        return self.score == "own" or (self.score is None and in_evaluation)

    def batch_timeout_s(self, envs: int) -> float:
        """For a step or a reset of so many."""
        return self.timeout_s * min(envs, MAX_TIMED_ENVS)

    @property
    def opens_network(self) -> bool:
        return self.network or bool(self.server and self.server.address)


class BudgetConfig(Section):
    memory: Auto[Size]
    sim_memory: Auto[Size]
    disk: Auto[Size]
    cpus: Auto[Annotated[Amount, Field(ge=0.01)]]
    gpus: Annotated[Count, Field(le=1)]


class RuntimeConfig(Section):
    kind: Literal["auto", "docker", "podman", "apptainer", "local"]
    base_image: Text
    cpu_torch: bool | Annotated[str, _like(r"https?://\S+", "true, false or a package index's URL")] = False
    # A run from before this key has None, which is the lock's own build.
    torch: Literal["auto", "cpu", "cuda13", "cuda12.8", "cuda12.6"] | None = None
    image: Text | None = None

    @model_validator(mode="after")
    def _is_obeyed(self) -> Self:
        if self.image and self.kind not in ("auto", "apptainer"):
            raise ValueError("runtime.image is a file for runtime=apptainer")
        if self.cpu_torch and self.torch not in (None, "auto", "cpu"):
            raise ValueError(f"runtime.torch={self.torch} needs runtime.cpu_torch=false")
        return self


class LauncherConfig(Section):
    kind: Literal["here", "slurm"] = "here"
    partition: Annotated[Text | None, BeforeValidator(_as_text)] = None
    account: Annotated[Text | None, BeforeValidator(_as_text)] = None
    time: Duration | None = None
    at_once: Auto[Positive] = None
    options: Several[Annotated[str, AfterValidator(_sbatch_option)]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_obeyed(self) -> Self:
        if self.kind == "here" and any(value for name, value in self if name != "kind"):
            raise ValueError(
                "these settings are for Slurm. Add launcher=slurm, or in a launcher file of your own, "
                "`defaults: [slurm, _self_]`"
            )
        return self

    @property
    def is_slurm(self) -> bool:
        return self.kind == "slurm"


class TrainConfig(Section):
    steps: Positive
    envs: Annotated[Positive, Field(le=MAX_ENVS)]
    runners: Annotated[Count, Field(le=64)]
    threads: Annotated[Positive, Field(le=1024)]
    init_from: Text | None
    log_every_steps: Positive
    timeout_s: Annotated[Amount, Field(ge=1)]
    retries: Positive
    overlap: bool = False
    portable: Auto[bool] = False
    time_limit: Duration | None = None
    mix_seeds: bool = False

    @property
    def hosts(self) -> int:
        """How many processes hold envs."""
        return max(1, self.runners)

    @property
    def total_envs(self) -> int:
        return self.envs * self.hosts


class EvalConfig(Section):
    every_steps: Count
    episodes: Annotated[Positive, Field(le=100_000)]
    max_steps: Auto[Positive]
    seed: Annotated[Count, Field(lt=2**32)] = 0
    env_state: Literal["trained", "latest", "initial"] = "trained"
    best_episodes: Auto[Annotated[Positive, Field(le=100_000)]] = None

    @model_validator(mode="after")
    def _is_obeyed(self) -> Self:
        if self.best_episodes and self.best_episodes < self.episodes:
            raise ValueError(f"eval.best_episodes must be at least eval.episodes, which is {self.episodes}")
        return self


class ReplayConfig(Section):
    capacity: Auto[Capacity]


class CheckpointConfig(Section):
    every_steps: Positive
    every_s: Weight = 600
    keep: Positive
    snapshot_every_steps: Count = 0


class RecordConfig(Section):
    every_episodes: Count = 0
    above_return: float | None = None
    disk: Auto[Size] = None

    @property
    def is_on(self) -> bool:
        return bool(self.every_episodes) or self.above_return is not None


class TrackConfig(Section):
    mlflow: Option[Annotated[str, AfterValidator(_server)]] = None
    wandb: Option[Literal["online", "offline"]] = None
    project: Annotated[Text, Field(max_length=128), BeforeValidator(_as_text)] = "harness"

    @model_validator(mode="after")
    def _is_obeyed(self) -> Self:
        if self.wandb and (odd := re.search(r"[/\\#?%:]", self.project)):
            raise ValueError(f"W&B takes no {odd[0]} in track.project")
        return self

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ("mlflow", "wandb") if getattr(self, kind)]


class RunConfig(Section):
    root: Auto[Text]
    name: Auto[Text]
    path_limit: Auto[Positive]
    if_exists: Literal["refuse", "resume"] = "refuse"


class Config(Section):
    agent: Annotated[AgentConfig, Field(discriminator="name")]
    env: EnvConfig
    budget: BudgetConfig
    runtime: RuntimeConfig
    launcher: LauncherConfig = Field(default_factory=LauncherConfig)
    seed: Count
    train: TrainConfig
    eval: EvalConfig
    replay: ReplayConfig
    checkpoint: CheckpointConfig
    record: RecordConfig = Field(default_factory=RecordConfig)
    track: TrackConfig = Field(default_factory=TrackConfig)
    callbacks: Targets = Field(default_factory=list)
    run: RunConfig

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.train.total_envs > MAX_ENVS:
            raise ValueError(f"train.envs times train.runners may be at most {MAX_ENVS:,}")
        if isinstance(self.agent, StockConfig) and self.env.own_server:
            raise ValueError("agent=rllib takes a server only by env.server.address")
        if isinstance(self.agent, StockConfig) and self.record.is_on:
            raise ValueError("agent=rllib plays its own episodes, which cannot be recorded")
        if isinstance(self.agent, StockConfig) and self.checkpoint.snapshot_every_steps:
            raise ValueError(
                "agent=rllib plays only from whole checkpoints. For snapshots, raise checkpoint.keep"
            )
        if self.agent.own_loop and self.callbacks:
            raise ValueError(f"{self.agent.own_loop}, so it takes no callbacks")
        if isinstance(self.agent, ScriptConfig):
            if self.train.init_from:
                raise ValueError(f"{self.agent.own_loop}, so it takes no train.init_from")
            if not (self.agent.path or self.agent.args):
                raise ValueError("agent=script needs agent.path=FILE, or use `harness run -- COMMAND`")
        elif self.env.id == NO_ENV:
            raise ValueError(f"agent={self.agent.name} needs an env, such as env=cartpole")
        if self.agent.own_loop and self.train.overlap:
            raise ValueError(f"{self.agent.own_loop}, so it takes no train.overlap")
        if self.train.overlap and not (self.is_compiled or self.env.sidecar or self.train.runners):
            raise ValueError(
                "train.overlap=true needs the envs in another process, unless the agent is dqn, ppo, sac or "
                "td3 itself, with compiled updates. Set env.sidecar=true or train.runners=1"
            )
        if self.env.action_mask and isinstance(self.agent, StockConfig):
            raise ValueError(self.agent.no_masks)
        if self.env.one_hot is not None and self.agent.uses_env_spaces:
            raise ValueError(
                "a script gets observations as the env gives them, so env.one_hot would do nothing"
            )
        if self.budget.gpus and self.train.portable:
            raise ValueError("train.portable=true is for CPUs, so it needs budget.gpus=0")
        if self.env.vector and (self.env.isolate or self.env.skip_failing_episodes):
            raise ValueError(
                "the envs of env.vector=true share one process and fail together, so it takes neither "
                "env.isolate=true nor env.skip_failing_episodes=true"
            )
        if self.budget.gpus and self.runtime.cpu_torch:
            raise ValueError("budget.gpus=1 needs runtime.cpu_torch=false")
        if self.budget.gpus and self.runtime.torch == "cpu":
            raise ValueError("budget.gpus=1 needs a CUDA build of torch. Set runtime.torch=auto")
        if self.env.server and self.train.total_envs > 1:
            raise ValueError("a server holds one world, so train.envs and train.runners may be at most 1")
        if (server := self.env.own_server) and not (server.image and self.env.sidecar):
            raise ValueError("env.server needs an address, or else an image and env.sidecar=true")
        return self

    @property
    def capacity(self) -> int:
        assert self.replay.capacity, "The planner has not yet chosen a capacity."
        return self.replay.capacity

    @property
    def gpus(self) -> int:
        """A trainer and a server share theirs."""
        return max(self.budget.gpus, self.env.own_server.gpus if self.env.own_server else 0)

    @property
    def cpus(self) -> float:
        """That it keeps busy."""
        return self.budget.cpus or self.train.threads + max(0, self.train.runners - 1)

    @property
    def is_compiled(self) -> bool:
        """Whether one of our four agents, as it is, updates in our own kernels."""
        agent = self.agent
        is_asked = isinstance(agent, BuiltInConfig) and agent.compiled and not agent.why_not_compiled
        return bool(is_asked) and not self.budget.gpus

    @property
    def is_portable(self) -> bool:
        """`auto` is true where that costs next to nothing."""
        return self.is_compiled if self.train.portable is None else self.train.portable

    @property
    def eval_every_steps(self) -> int:
        """Evaluation needs a second env, and a server has no room for one."""
        return 0 if self.env.server else self.eval.every_steps

    @property
    def subject(self) -> str:
        """What is trained on, for names and titles: the env, or else the script."""
        if self.env.id != NO_ENV or not isinstance(self.agent, ScriptConfig):
            return self.env.id
        return self.agent.path or next((word for word in self.agent.args if "." in word), self.agent.args[0])

    @property
    def logs_own_names(self) -> bool:
        """Whether a user's code may add columns to metrics.csv that the probe has not seen."""
        is_built_in = isinstance(self.agent, BuiltInConfig) and not self.agent.learner
        return bool(self.callbacks) or not (is_built_in or isinstance(self.agent, StockConfig))

    @property
    def has_foreign_code(self) -> bool:
        """Whether training runs code that is not ours, which may have state that a checkpoint misses."""
        is_built_in = isinstance(self.agent, BuiltInConfig) and not (self.agent.module or self.agent.learner)
        are_ours = all(str(each["_target_"]).startswith("harness.") for each in self.callbacks)
        return not (is_built_in and are_ours and self.env.is_preset)

    def for_workers(self) -> dict[str, Any]:
        """A key that a later release added has a default, and a run's older image may not know it."""
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=HOST_KEYS)
        return (
            values | {"runtime": values["runtime"] | {"kind": "docker"}}
            if self.runtime.kind == "podman"
            else values
        )

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def here(self) -> "Config":
        """For work on this machine, wherever the run is sent to train."""
        return self.model_copy(update={"launcher": LauncherConfig()})

    def but(self, **sections: dict[str, Any]) -> "Config":
        """A copy with some values replaced, as in `config.but(train={"steps": 10})`."""
        changed = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=changed)


def validate(values: Any) -> Config:
    return validate_as(Config, values)
