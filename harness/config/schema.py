"""What a config may hold: each key's type and facts. The defaults and their meanings are in conf/.

To add a key, give it a field here or in `agents`, and a line with its default and a comment in conf/. Then
run scripts/key_reference.py. A stored run gets that default, unless `storage/configs.py` says otherwise.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from harness.config import checking, defaults, literals
from harness.config.agents import (
    KINDS,
    AgentConfig,
    BuiltInConfig,
    PlainConfig,
    RllibConfig,
    ScriptConfig,
    why_not_compiled,
)
from harness.config.facts import Fact
from harness.config.problems import Problems
from harness.config.servers import ServerConfig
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
    if isinstance(value, str):
        return {"_target_": value}
    if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError("must be a class's full name, or {_target_: that name, and its arguments}")
    return value


def _dotted(value: Any) -> Any:
    """Turns `{a: {b: 1}}` into `{a.b: 1}`."""
    if not isinstance(value, dict):
        return value
    flat = {}
    for name, each in value.items():
        if not isinstance(each, dict):
            flat[str(name)] = each
            continue
        for rest, limit in _dotted(each).items():
            flat[f"{name}.{rest}" if rest else str(name)] = limit
    return flat


def _ordered(given: Any) -> Any:
    pairs = given.values() if isinstance(given, dict) else [given]
    if any(isinstance(pair, tuple) and pair[0] >= pair[1] for pair in pairs):
        raise ValueError("must be a number, or [low, high] with the lower first")
    return given


def _from_flag(value: Any) -> Any:
    """Reads true as auto, and false as an empty list."""
    if value is True:
        return None
    if value is False:
        return []
    return value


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
    found = re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", text)
    if not found:
        raise ValueError("must be a long option of sbatch in one word, such as --qos=long")
    if found[1] in OWN_SBATCH_OPTIONS:
        raise ValueError(OWN_SBATCH_OPTIONS[found[1]])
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
Requirement = Annotated[str, _like(REQUIREMENT, "a requirement such as mujoco==3.3.0, or a path")]
ProjectRequirement = Annotated[str, _like(REQUIREMENT, "a requirement")]
DebianPackage = Annotated[str, _like(r"[a-z0-9][A-Za-z0-9+.:~=-]*", "a Debian package's name")]
Checksum = Annotated[str, Field(pattern=r"^xxh3:[0-9a-f]{32}$")]
Episodes = Annotated[Positive, Field(le=100_000)]

MAX_ENVS = 4096
MAX_TIMED_ENVS = 128  # or a hang among thousands would go unseen for days
# The envs and wrappers of our presets, whose restarts our own tests cover.
# These are known to have no hidden state. The real simulators are not, since they run the user's own model.
PRESET_ENVS = re.compile(
    r"harness\.envs\.(?!simulators\.(energyplus|fmu|sumo)).*|CartPole-v1|Pendulum-v1|ale_py:ALE/.*"
)
ATARI = "ale_py:ALE/"
PRESET_WRAPPER = "gymnasium.wrappers.AtariPreprocessing"


class EnvConfig(Section):
    id: Annotated[Text, Fact.FIXED_IN_FORK, Fact.TEXT]
    kwargs: Annotated[Arguments, Fact.NOT_IN_STATE, Fact.SEARCHABLE, Fact.OPEN, Fact.ARGUMENTS]
    wrappers: Annotated[
        Targets,
        BeforeValidator(literals.encoded),
        Fact.FIXED_IN_FORK,
        Fact.SEARCHABLE,
        Fact.ARGUMENTS,
        Fact.LIST,
    ]
    frame_stack: Annotated[Positive, Field(le=64), Fact.FIXED_IN_FORK, Fact.SEARCHABLE]
    clip_reward: Annotated[bool, Fact.SEARCHABLE]
    info_keys: Annotated[Several[Text], Fact.LIST]
    code: Annotated[Text | None, Fact.SAME_FOOTPRINT, Fact.PATH, Fact.TEXT]
    data: Annotated[Several[Text], Fact.PATH, Fact.LIST]
    files: Annotated[Several[Text], Fact.NO_SECRET, Fact.LIST]
    pip: Annotated[Several[Requirement], Fact.LIST]
    apt: Annotated[Several[DebianPackage], Fact.LIST]
    sidecar: Annotated[bool, Fact.RESUMABLE]
    server: ServerConfig | None
    network: Annotated[bool, Fact.RESUMABLE]
    timeout_s: Annotated[Amount, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    start_timeout_s: Annotated[Amount, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    max_rebuild_steps: Annotated[Count, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    save_state_every_steps: Annotated[Count, Fact.FIXED_IN_FORK]
    carry_state: Annotated[bool, Fact.FIXED_IN_FORK]
    isolate: Annotated[Auto[bool], Fact.RESUMABLE]
    skip_failing_episodes: Annotated[bool, Fact.RESUMABLE]
    ignore_state: Annotated[Several[Text], Fact.RESUMABLE, Fact.LIST]
    vector: Annotated[bool, Fact.FIXED_IN_FORK]
    score: Literal["own", "wrapped"] | None  # None, in a stored run, is `own` in evaluation alone.
    units: Annotated[Literal["own", "wrapped"], Fact.FIXED_IN_FORK]
    action_mask: Annotated[Auto[bool], Fact.FIXED_IN_FORK]
    reset_options: Annotated[Arguments, Fact.NOT_IN_STATE, Fact.OPEN, Fact.ARGUMENTS]
    leave_out: Annotated[list[Text], BeforeValidator(_as_texts), Fact.FIXED_IN_FORK, Fact.LIST]
    clip_observations: Annotated[
        Limits | dict[str, Limits] | None,
        BeforeValidator(_dotted),
        AfterValidator(_ordered),
        Fact.OPEN,
        Fact.LIST,
    ]
    one_hot: Annotated[Auto[bool], Fact.FIXED_IN_FORK]
    # With None in these two, a stored run reads and scales its pictures as it began to.
    channels: Literal["auto", "first", "last"] | None
    picture_scale: Literal["auto", "bounds"] | None
    # The plan fills in those of the project in `code`.
    requirements: Annotated[Auto[list[ProjectRequirement]], BeforeValidator(_from_flag), Fact.LIST]
    # The source of classes that were given from Python. Nobody types it, so conf/ does not have it.
    definitions: Annotated[str | None, Fact.NO_SECRET] = None
    include: Annotated[
        Several[Text], Fact.RESUMABLE, Fact.HOST_ONLY, Fact.NOT_PACKED, Fact.NO_SECRET, Fact.LIST
    ]
    variables: Annotated[Variables, Fact.OPEN]
    secrets: Annotated[Several[Name], Fact.NO_SECRET, Fact.LIST]
    not_secret: Annotated[Several[Text], Fact.RESUMABLE, Fact.HOST_ONLY, Fact.NO_SECRET, Fact.LIST]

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
        if self.kwargs.get("experiment"):  # CARLA then runs the user's class.
            return False
        return bool(PRESET_ENVS.fullmatch(self.id)) and all(
            each["_target_"] == PRESET_WRAPPER for each in self.wrappers
        )

    @property
    def seeds_each_episode(self) -> bool:
        """Says whether an episode follows from its own env's seed. Of vector envs, only ale-py's do so."""
        is_atari = self.is_preset and self.id.startswith(ATARI)
        return not self.vector or (is_atari and not self.kwargs.get("episodic_life"))

    def kwargs_with_files(self, change: Callable[[str], str]) -> dict[str, Any]:
        """Returns `kwargs`, with `change` applied to each path in the arguments that `files` lists."""

        def changed(value: Any) -> Any:
            if isinstance(value, list):
                return [changed(each) for each in value]
            return change(value) if isinstance(value, str) and value else value

        return {name: changed(value) if name in self.files else value for name, value in self.kwargs.items()}

    def has_own_score(self, *, in_evaluation: bool) -> bool:
        """Says whether returns come from under the wrappers. A stored table goes on as it was begun."""
        return self.score == "own" or (self.score is None and in_evaluation)

    def batch_timeout_s(self, envs: int) -> float:
        """Returns the time that a step or a reset of so many envs may take."""
        return self.timeout_s * min(envs, MAX_TIMED_ENVS)

    @property
    def opens_network(self) -> bool:
        return self.network or bool(self.server and self.server.address)


class BudgetConfig(Section):
    memory: Annotated[Auto[Size], Fact.SAME_FOOTPRINT, Fact.TEXT]
    sim_memory: Annotated[Auto[Size], Fact.SAME_FOOTPRINT, Fact.TEXT]
    disk: Annotated[Auto[Size], Fact.SAME_FOOTPRINT, Fact.NOT_PACKED, Fact.TEXT]
    cpus: Annotated[Auto[Annotated[Amount, Field(ge=0.01)]], Fact.SAME_FOOTPRINT, Fact.NOT_PACKED]
    gpus: Annotated[Count, Field(le=1)]


class RuntimeConfig(Section):
    kind: Literal["auto", "docker", "podman", "apptainer", "local"]
    base_image: Annotated[Text, Fact.TEXT]
    # None, in a stored run, is the lock's own build.
    torch: Annotated[Literal["auto", "cpu", "cuda13", "cuda12.8", "cuda12.6"] | None, Fact.HOST_ONLY]
    image: Annotated[Text | None, Fact.HOST_ONLY, Fact.PATH, Fact.VERBATIM]

    @model_validator(mode="after")
    def _is_obeyed(self) -> Self:
        if self.image and self.kind not in ("auto", "apptainer"):
            raise ValueError("runtime.image is a file for runtime=apptainer")
        return self


class LauncherConfig(Section):
    kind: Literal["here", "slurm"]
    partition: Annotated[Text | None, BeforeValidator(_as_text), Fact.VERBATIM]
    account: Annotated[Text | None, BeforeValidator(_as_text), Fact.VERBATIM]
    time: Annotated[Duration | None, Fact.VERBATIM]
    at_once: Auto[Positive]
    options: Annotated[Several[Annotated[str, AfterValidator(_sbatch_option)]], Fact.LIST]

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
    steps: Annotated[Positive, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    envs: Annotated[Positive, Field(le=MAX_ENVS), Fact.SEARCHABLE]
    runners: Annotated[Count, Field(le=64)]
    threads: Annotated[Positive, Field(le=1024)]
    init_from: Annotated[Text | None, Fact.SAME_FOOTPRINT, Fact.FIXED_IN_FORK, Fact.PATH, Fact.TEXT]
    log_every_steps: Annotated[Positive, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    timeout_s: Annotated[Amount, Field(ge=1), Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    retries: Annotated[Positive, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    overlap: Annotated[bool, Fact.FIXED_IN_FORK]
    portable: Auto[bool]
    time_limit: Annotated[
        Duration | None, Fact.RESUMABLE, Fact.HOST_ONLY, Fact.SAME_FOOTPRINT, Fact.NOT_PACKED, Fact.VERBATIM
    ]
    mix_seeds: bool
    demonstrator: Annotated[Text | None, Fact.FIXED_IN_FORK, Fact.TEXT]
    demonstrator_steps: Annotated[Positive, Fact.SAME_FOOTPRINT, Fact.FIXED_IN_FORK, Fact.SEARCHABLE]
    offline: bool

    @property
    def hosts(self) -> int:
        """How many processes hold envs."""
        return max(1, self.runners)

    @property
    def total_envs(self) -> int:
        return self.envs * self.hosts


class EvalConfig(Section):
    every_steps: Count
    episodes: Episodes
    max_steps: Auto[Positive]
    seed: Annotated[Count, Field(lt=2**32)]
    env_state: Literal["trained", "latest", "initial"]
    best_episodes: Auto[Episodes]

    @model_validator(mode="after")
    def _is_obeyed(self) -> Self:
        if self.best_episodes and self.best_episodes < self.episodes:
            raise ValueError(f"eval.best_episodes must be at least eval.episodes, which is {self.episodes}")
        return self


class ReplayConfig(Section):
    capacity: Annotated[Auto[Capacity], Fact.SAME_FOOTPRINT, Fact.FIXED_IN_FORK, Fact.SEARCHABLE]
    start_from: Annotated[Text | None, Fact.FIXED_IN_FORK, Fact.PATH, Fact.TEXT]
    checksum: Annotated[Auto[Checksum], Fact.SAME_FOOTPRINT, Fact.FIXED_IN_FORK, Fact.NO_SECRET, Fact.TEXT]


class CheckpointConfig(Section):
    every_steps: Positive
    every_s: Weight
    keep: Positive
    snapshot_every_steps: Count


class RecordConfig(Section):
    every_episodes: Count
    above_return: float | None
    disk: Auto[Size]

    @property
    def is_on(self) -> bool:
        return bool(self.every_episodes) or self.above_return is not None


class TrackConfig(Section):
    mlflow: Annotated[Option[Annotated[str, AfterValidator(_server)]], Fact.VERBATIM]
    wandb: Option[Literal["online", "offline"]]
    project: Annotated[Text, Field(max_length=128), BeforeValidator(_as_text), Fact.VERBATIM]

    @model_validator(mode="after")
    def _is_obeyed(self) -> Self:
        odd = re.search(r"[/\\#?%:]", self.project)
        if self.wandb and odd:
            raise ValueError(f"W&B takes no {odd[0]} in track.project")
        return self

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ("mlflow", "wandb") if getattr(self, kind)]


class RunConfig(Section):
    root: Annotated[Auto[Text], Fact.PATH, Fact.VERBATIM]
    name: Annotated[Auto[Text], Fact.VERBATIM]
    path_limit: Annotated[Auto[Positive], Fact.RESUMABLE]
    if_exists: Annotated[Literal["refuse", "resume"], Fact.RESUMABLE, Fact.HOST_ONLY]


class Config(Section):
    agent: Annotated[AgentConfig, Field(discriminator="name"), Fact.SEARCHABLE]
    env: EnvConfig
    budget: Annotated[BudgetConfig, Fact.RESUMABLE]
    runtime: Annotated[RuntimeConfig, Fact.RESUMABLE, Fact.SAME_FOOTPRINT, Fact.NOT_PACKED]
    launcher: Annotated[LauncherConfig, Fact.RESUMABLE, Fact.HOST_ONLY, Fact.SAME_FOOTPRINT, Fact.NOT_PACKED]
    seed: Annotated[Count, Fact.SAME_FOOTPRINT, Fact.SEARCHABLE]
    train: TrainConfig
    # The probe's cache also notes whether evaluation, snapshots and recording are on at all.
    eval: Annotated[EvalConfig, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    replay: ReplayConfig
    checkpoint: Annotated[CheckpointConfig, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]
    record: Annotated[RecordConfig, Fact.RESUMABLE, Fact.SAME_FOOTPRINT, Fact.NOT_PACKED]
    track: Annotated[TrackConfig, Fact.RESUMABLE, Fact.HOST_ONLY, Fact.SAME_FOOTPRINT, Fact.NOT_PACKED]
    callbacks: Annotated[Targets, Fact.LIST]
    run: Annotated[RunConfig, Fact.SAME_FOOTPRINT, Fact.NOT_PACKED, Fact.NO_SECRET]

    def problems(self) -> Iterator[str]:
        """Yields each way in which keys do not fit together, with its remedy. `validate` refuses them."""
        if self.train.total_envs > MAX_ENVS:
            yield f"train.envs times train.runners may be at most {MAX_ENVS:,}"
        if isinstance(self.agent, RllibConfig):
            yield from self._rllib_problems(self.agent)
        yield from self._agent_problems()
        yield from self._gpu_problems()
        yield from self._env_problems()
        yield from self._data_problems()
        if self.train.offline:
            yield from self._offline_problems()

    def _rllib_problems(self, agent: RllibConfig) -> Iterator[str]:
        if self.record.is_on:
            yield "agent=rllib plays its own episodes, which cannot be recorded. Leave out record.*"
        if self.checkpoint.snapshot_every_steps:
            yield ("agent=rllib plays only from whole checkpoints. For snapshots, raise checkpoint.keep")
        if self.env.action_mask:
            yield agent.no_masks

    def _agent_problems(self) -> Iterator[str]:
        if self.agent.own_loop and self.callbacks:
            yield f"{self.agent.own_loop}, so it takes no callbacks"
        if isinstance(self.agent, ScriptConfig):
            if self.train.init_from:
                yield f"{self.agent.own_loop}, so it takes no train.init_from"
            if not (self.agent.path or self.agent.args):
                yield "agent=script needs agent.path=FILE, or use `harness run -- COMMAND`"
        elif self.env.id == NO_ENV:
            yield f"agent={self.agent.name} needs an env, such as env=cartpole"
        if self.agent.own_loop and self.train.overlap:
            yield f"{self.agent.own_loop}, so it takes no train.overlap"
        if self.train.overlap and not (self.is_compiled or self.env.sidecar or self.train.runners):
            reason = "the agent is not dqn, ppo, sac or td3 itself"
            if isinstance(self.agent, BuiltInConfig):
                reason = why_not_compiled(self.agent, self.budget.gpus) or "the run began in torch"
            yield (
                f"train.overlap=true needs the envs in another process, since {reason}. "
                "Set env.sidecar=true or train.runners=1"
            )
        if self.env.one_hot is not None and self.agent.uses_env_spaces:
            yield (
                "a script gets observations as the env gives them, so env.one_hot would do nothing. "
                "Leave it out"
            )

    def _data_problems(self) -> Iterator[str]:
        agent = self.agent
        train = self.train
        if train.demonstrator and agent.own_loop:
            yield f"{agent.own_loop}, so it takes no train.demonstrator"
        if self.replay.start_from and isinstance(agent, RllibConfig):
            yield "agent=rllib has RLlib's own buffer, so it takes no replay.start_from"
        has_data = train.demonstrator or self.replay.start_from
        if has_data and agent.name == "ppo":
            yield (
                "agent=ppo learns only from its own actions, so it takes neither train.demonstrator nor "
                "replay.start_from. Use agent=dqn, sac or td3"
            )
        if self.replay.checksum and not self.replay.start_from:
            yield "replay.checksum would do nothing without replay.start_from"
        if self.env.units == "wrapped" and not has_data:
            yield "env.units would do nothing without train.demonstrator or replay.start_from"

    def _offline_problems(self) -> Iterator[str]:
        train = self.train
        if self.agent.own_loop:
            yield f"{self.agent.own_loop}, so it takes no train.offline"
        if not self.replay.start_from:
            yield "train.offline=true learns from data alone, so it needs replay.start_from=PATH"
        if train.demonstrator or train.overlap or train.runners or train.envs > 1 or self.record.is_on:
            yield (
                "train.offline=true plays no training episode, so it takes none of train.demonstrator, "
                "train.envs, train.runners, train.overlap and record.*"
            )

    def _gpu_problems(self) -> Iterator[str]:
        if self.budget.gpus and self.train.portable:
            yield "train.portable=true is for CPUs, so it needs budget.gpus=0"
        if self.budget.gpus and self.runtime.torch == "cpu":
            yield "budget.gpus=1 needs a CUDA build of torch. Set runtime.torch=auto"

    def _env_problems(self) -> Iterator[str]:
        if self.env.vector and (self.env.isolate or self.env.skip_failing_episodes):
            yield (
                "the envs of env.vector=true share one process and fail together, so it takes neither "
                "env.isolate=true nor env.skip_failing_episodes=true"
            )
        yield from self._server_problems()

    def _server_problems(self) -> list[str]:
        if not self.env.server:
            return []
        found = self.env.server.problems(
            agent=self.agent.name,
            hosts=self.train.hosts,
            envs=self.train.envs,
            sidecar=self.env.sidecar,
            vector=self.env.vector,
        )
        return list(found)

    @property
    def capacity(self) -> int:
        assert self.replay.capacity, "The planner has not yet chosen a capacity."
        return self.replay.capacity

    @property
    def gpus(self) -> int:
        """The number of GPUs that the run needs. A trainer and a server share theirs."""
        return max(self.budget.gpus, self.env.own_server.gpus if self.env.own_server else 0)

    @property
    def servers_bytes(self) -> int:
        """The caps of the servers that the harness starts for training, one for each runner."""
        return self.train.hosts * self.env.own_server.memory if self.env.own_server else 0

    @property
    def cpus(self) -> float:
        """The number of CPUs that the run keeps busy."""
        return self.budget.cpus or self.train.threads + max(0, self.train.runners - 1)

    @property
    def is_compiled(self) -> bool:
        """Says whether one of our four agents, as it is, has updates that are laid out by hand."""
        agent = self.agent
        if not isinstance(agent, BuiltInConfig) or agent.compiled is None:
            return False
        return why_not_compiled(agent, self.budget.gpus) is None

    @property
    def is_portable(self) -> bool:
        """Says whether any x86-64 CPU gives the same weights. `auto` is true where that is nearly free."""
        if self.train.portable is not None:
            return self.train.portable
        return self.is_compiled or (isinstance(self.agent, PlainConfig) and not self.budget.gpus)

    @property
    def eval_every_steps(self) -> int:
        """The steps between evaluations. It is 0 if evaluation needs a server, and has none."""
        if self.env.server and not self.env.server.allows_evaluation(self.train.hosts):
            return 0
        return self.eval.every_steps

    @property
    def evaluates_apart(self) -> bool:
        """Says whether evaluation during training has a server of its own, and a process for its client."""
        if not (self.env.server and self.eval_every_steps) or self.agent.own_loop:
            return False
        return self.env.server.is_for_evaluation(self.train.hosts)

    @property
    def subject(self) -> str:
        """What is trained on, for names and titles: the env, or else the script."""
        if self.env.id != NO_ENV or not isinstance(self.agent, ScriptConfig):
            return self.env.id
        return self.agent.path or next((word for word in self.agent.args if "." in word), self.agent.args[0])

    @property
    def logs_own_names(self) -> bool:
        """Says whether a user's code may add columns to metrics.csv that the probe has not seen."""
        is_built_in = isinstance(self.agent, BuiltInConfig) and not self.agent.learner
        return bool(self.callbacks) or not (is_built_in or isinstance(self.agent, PlainConfig | RllibConfig))

    @property
    def has_foreign_code(self) -> bool:
        """Says whether training runs code that is not ours, which may have state that a checkpoint misses."""
        return self.has_foreign_code_in_trainer or not self.env.is_preset

    @property
    def has_foreign_code_in_trainer(self) -> bool:
        """Says whether any such code runs in the trainer's own process."""
        are_ours = all(str(each["_target_"]).startswith("harness.") for each in self.callbacks)
        if self.train.demonstrator and not self.train.demonstrator.startswith("harness."):
            return True
        return not (self.agent.is_all_ours and are_ours and (self.env.is_preset or self.env.sidecar))

    def plain(self) -> dict[str, Any]:
        """Returns the values as JSON holds them."""
        return self.model_dump(mode="json")

    def for_workers(self) -> dict[str, Any]:
        """Returns the whole config's plain values, with the default in each key that only the host reads."""
        return self.with_defaults(Fact.HOST_ONLY).plain()

    def for_playing(self) -> "Config":
        """Returns a copy for `eval` and `export`, whose one env needs only one host and one server."""
        server = self.env.server.for_playing(self.train.hosts) if self.env.server else None
        return self.but(train={"envs": self.train.total_envs, "runners": 0}, env={"server": server})

    def here(self) -> "Config":
        """Returns a copy for work on this machine, wherever the run is sent to train."""
        return self.with_default_section("launcher")

    def default_section(self, section: str) -> Section:
        return default_section(section, self.agent.name)

    def with_default_section(self, section: str) -> "Config":
        return self.model_copy(update={section: self.default_section(section)})

    def with_defaults(self, fact: Fact) -> "Config":
        """Returns a copy in which each key with this fact has its default."""
        config = self
        for section, field in Config.model_fields.items():
            if fact in field.metadata:
                config = config.with_default_section(section)
                continue
            inner = getattr(type(getattr(self, section)), "model_fields", {})
            names = [name for name in inner if fact in inner[name].metadata]
            if names:
                usual = self.default_section(section)
                config = config.but(**{section: {name: getattr(usual, name) for name in names}})
        return config

    def but(self, **sections: dict[str, Any]) -> "Config":
        """Returns a copy with some values replaced, as in `config.but(train={"steps": 10})`."""
        changed = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=changed)


@cache
def default_section(section: str, agent_name: str) -> Section:
    """Returns a section as conf/ has it, where a key that has no default holds `???`."""
    kind: Any = KINDS[agent_name] if section == "agent" else Config.model_fields[section].annotation
    usual: Section = kind.model_validate(defaults.of_section(section, agent_name))
    return usual


def validate(values: Any) -> Config:
    """Returns the checked config, or raises one refusal with all of its problems."""
    found = Problems()
    config = validate_the_rest(values, found)
    found.refuse()
    return config


def validate_the_rest(values: Any, found: Problems) -> Config:
    """Notes all problems, and returns a config for further checks, with a default for each bad value."""
    config = checking.validate_the_rest(Config, values, found)
    found.add(f"In this config, {problem}." for problem in config.problems())
    return config
