"""Each agent's settings. The defaults and their meanings are in conf/agent/."""

import json
import shlex
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, JsonValue

from harness.config import literals
from harness.config.values import (
    Amount,
    Auto,
    Capacity,
    Count,
    Number,
    Option,
    Positive,
    Schedule,
    Section,
    Share,
    Text,
    Weight,
)

BatchSize = Annotated[Positive, Field(le=2**20)]
Sides = Positive | tuple[Positive, Positive]  # of a kernel or a stride: both alike, or a height and a width


class Trainee(Section):
    """What the host must know of a kind of agent before it can probe it. The probe tells the rest."""

    trainer_module: ClassVar[str] = "harness.worker.roles.training"
    probe_module: ClassVar[str] = "harness.worker.roles.probe"
    # Why the harness's own loop, and so its evaluation, callbacks and policy files, are not for this kind.
    own_loop: ClassVar[str | None] = None
    no_policy: ClassVar[str | None] = None
    inexact_reason: ClassVar[str | None] = None
    uses_env_spaces: ClassVar[bool] = False  # in place of the flat, scaled form that agents see

    label: Text | None = None  # its name in tables and figures


class BuiltInConfig(Trainee):
    """For DQN, PPO, SAC and TD3."""

    name: str
    lr: Schedule[Amount]
    gamma: Share
    batch_size: BatchSize
    grad_clip: Amount
    normalize_observations: bool
    normalize_rewards: bool
    hidden: Annotated[list[Positive], Field(min_length=1)]
    activation: Literal["relu", "tanh", "elu", "silu"]
    conv: Annotated[list[tuple[Positive, Sides, Sides]], Field(min_length=1)]
    conv_hidden: Positive
    module: Text | None
    learner: Text | None
    model: dict[str, JsonValue]
    # A run from before this key has None. It is compiled only where its old arithmetic is gone in any case.
    compiled: Literal["auto"] | bool | None = None
    adam_eps: Amount = 1e-8
    layer_norm: bool = False
    orthogonal_init: bool = False
    noise_correlation: Annotated[Share, Field(lt=1)] = 0.0

    @property
    def why_not_compiled(self) -> str | None:
        """As far as these settings tell."""
        reasons = {
            "agent.compiled is false": self.compiled is False,
            "agent.module is your own": self.module,
            "agent.learner is your own": self.learner,
            "agent.model changes the networks": self.model,
            f"agent.activation is {self.activation}, and not relu or tanh": self.activation
            not in ("relu", "tanh"),
            "the networks are recurrent": getattr(self, "recurrent", None),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @property
    def target(self) -> str:
        return f"harness.agents:{self.name.capitalize()}"


def why_not_compiled(settings: BuiltInConfig, gpus: int) -> str | None:
    """Returns what in the config rules out compiled updates, or None."""
    if settings.compiled is False:
        return "agent.compiled is false"
    if settings.module:
        return "agent.module is your own"
    if settings.learner:
        return "agent.learner is your own"
    if settings.model:
        return "agent.model changes the networks"
    if settings.activation not in ("relu", "tanh"):
        return f"agent.activation is {settings.activation}, and not relu or tanh"
    if getattr(settings, "recurrent", None):
        return "the networks are recurrent"
    if gpus:
        return "the run is on a GPU"
    return None


class OffPolicyConfig(BuiltInConfig):
    learning_starts: Count
    update_every_steps: Positive
    n_step: Annotated[Positive, Field(le=100)]
    prioritized: bool
    priority_alpha: Share
    priority_beta: Share
    max_capacity: Capacity
    updates_at_once: Annotated[Positive, Field(le=10**6)] = 1
    hindsight: Option[Literal["future", "final"]] = None
    hindsight_share: Annotated[Share, Field(gt=0)] = 0.8


class DqnConfig(OffPolicyConfig):
    name: Literal["dqn"]
    target_every_steps: Positive
    double: bool
    dueling: bool
    epsilon: Schedule[Share]


class SacConfig(OffPolicyConfig):
    name: Literal["sac"]
    tau: Share
    initial_alpha: Amount
    target_entropy: float | None
    adam_eps: Amount = 1e-7  # as in RLlib
    learn_alpha: bool = True


class Td3Config(OffPolicyConfig):
    name: Literal["td3"]
    tau: Share
    policy_delay: Positive
    exploration_noise: Schedule[Weight]
    target_noise: Weight
    target_noise_clip: Weight


class PpoConfig(BuiltInConfig):
    name: Literal["ppo"]
    rollout_steps: Capacity
    epochs: Positive
    gae_lambda: Share
    clip: Schedule[Amount]
    value_coeff: Weight
    entropy_coeff: Schedule[Weight]
    value_clip: Option[Amount] = None
    target_kl: Option[Amount] = None
    normalize_advantages: Option[Literal["rollout", "minibatch"]] = "rollout"
    initial_log_std: Annotated[Number, Field(gt=-20, lt=20)] = 0.0
    recurrent: Option[Literal["lstm", "gru"]] = None
    recurrent_size: Annotated[Positive, Field(le=2**13)] = 64
    sequence_steps: Positive = 16

    @property
    def max_capacity(self) -> int:
        return self.rollout_steps


class CustomConfig(Trainee):
    name: Literal["custom"]
    target: Text
    settings: dict[str, JsonValue]
    max_capacity: Capacity


def _words(given: Any) -> Any:
    if isinstance(given, str):
        return shlex.split(given)
    return list(map(as_word, given)) if isinstance(given, list) else given


def as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class ScriptConfig(Trainee):
    trainer_module = probe_module = "harness.worker.roles.script"
    own_loop = "agent=script runs a loop of its own"
    no_policy = (
        "Only the script knows how its networks act. What it saved is in the run's work/, and "
        "`harness.api.load_weights(RUN)` gives the modules that it tracked."
    )
    uses_env_spaces = True

    name: Literal["script"]
    path: Text | None
    args: Annotated[list[str], BeforeValidator(_words)]
    settings: dict[str, JsonValue]
    uses_job: Auto[bool]
    max_capacity: Capacity


class StockConfig(Trainee):
    trainer_module = probe_module = "harness.worker.roles.stock"
    own_loop = "agent=rllib runs RLlib's own loop"
    no_policy = (
        "agent=rllib has only the policies of its checkpoints, in RLlib's own form. `eval RUN` plays one, "
        "with no video, and `export RUN --format rlmodule` gives one."
    )
    inexact_reason = (
        "agent=rllib runs RLlib's own loop. A restart keeps what it has learned and stored, and begins new "
        "episodes with new random streams. Its checkpoints hold RLlib's pickles, so resume only a run that "
        "you trust."
    )
    no_masks: ClassVar[str] = (
        "RLlib's default networks obey no mask. For one agent, use agent=ppo or agent=dqn with "
        "env.action_mask=true. For several, leave that setting out, and read the mask in a module of your "
        "own, in agent.config.rl_module_spec"
    )

    name: Literal["rllib"]
    algorithm: Text
    lr: Amount | None
    config: Annotated[dict[str, JsonValue], BeforeValidator(literals.encoded)]
    max_capacity: Capacity


AgentConfig = DqnConfig | PpoConfig | SacConfig | Td3Config | CustomConfig | ScriptConfig | StockConfig
