"""Each agent's settings. The defaults and their meanings are in conf/agent/."""

import json
import shlex
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field, JsonValue

from harness.config import literals
from harness.config.facts import Fact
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
MaxCapacity = Annotated[Capacity, Fact.SAME_FOOTPRINT]
OwnSettings = Annotated[dict[str, JsonValue], Fact.OPEN]
Sides = Positive | tuple[Positive, Positive]  # of a kernel or a stride: both alike, or a height and a width
ConvLayer = tuple[Positive, Sides, Sides] | tuple[Positive, Sides, Sides, Literal["valid", "same"]]
Activation = Literal["relu", "tanh", "elu", "silu", "gelu", "leaky_relu"]
CriticLayers = Annotated[Annotated[list[Positive], Field(min_length=1)] | None, Fact.LIST]


class Trainee(Section):
    """What the host must know of a kind of agent before it can probe it. The probe tells the rest."""

    # Why the harness's own loop, and so its evaluation, callbacks and policy files, are not for this kind.
    own_loop: ClassVar[str | None] = None
    no_policy: ClassVar[str | None] = None
    inexact_reason: ClassVar[str | None] = None
    uses_env_spaces: ClassVar[bool] = False  # in place of the flat, scaled form that agents see

    # Its name in tables and figures. Every agent has this key, so no file in conf/ does.
    label: Annotated[Text | None, Fact.RESUMABLE, Fact.HOST_ONLY, Fact.SAME_FOOTPRINT, Fact.TEXT] = None

    @property
    def is_all_ours(self) -> bool:
        """Says whether the agent has none of the user's code."""
        return False


class ShippedConfig(Trainee):
    """The settings of an agent in harness/agents/NAME.py, which `agent=NAME` chooses."""

    name: str

    @property
    def target(self) -> str:
        return f"harness.agents:{self.name.capitalize()}"

    @property
    def is_all_ours(self) -> bool:
        return True


class PlainConfig(ShippedConfig):
    """The base for the settings of a shipped agent that is written in plain torch, on `rl.Agent`."""

    max_capacity: MaxCapacity


class BuiltInConfig(ShippedConfig):
    """The settings that DQN, PPO, SAC and TD3 share."""

    lr: Annotated[Schedule[Amount], Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    gamma: Annotated[Share, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    batch_size: Annotated[BatchSize, Fact.NOT_IN_STATE]
    grad_clip: Annotated[Option[Amount], Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    normalize_observations: bool
    normalize_rewards: bool
    hidden: Annotated[list[Positive], Field(min_length=1), Fact.LIST]
    activation: Activation
    conv: Annotated[list[ConvLayer], Field(min_length=1), Fact.LIST]
    conv_hidden: Option[Positive]
    head_hidden: Annotated[list[Positive], Fact.LIST]
    head_activation: Activation
    module: Annotated[Text | None, Fact.TEXT]
    learner: Annotated[Text | None, Fact.TEXT]
    model: OwnSettings
    # With None, a stored run is compiled only where the arithmetic that it began with is gone in any case.
    compiled: Literal["auto"] | bool | None
    adam_eps: Annotated[Amount, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    layer_norm: bool
    orthogonal_init: bool
    noise_correlation: Annotated[Share, Field(lt=1)]

    @property
    def is_all_ours(self) -> bool:
        return not (self.module or self.learner)


def why_not_compiled(settings: BuiltInConfig, gpus: int) -> str | None:
    """Returns what in the config rules out the updates that are laid out by hand, or None."""
    if settings.compiled is False:
        return "agent.compiled is false"
    if settings.module:
        return "agent.module is your own"
    if settings.learner:
        return "agent.learner is your own"
    if settings.model:
        return "agent.model changes the networks"
    for key in ("activation", "head_activation"):
        if getattr(settings, key) not in ("relu", "tanh"):
            return f"agent.{key} is {getattr(settings, key)}, and not relu or tanh"
    if getattr(settings, "quantiles", None):
        return "agent.quantiles changes the heads and the loss"
    if getattr(settings, "recurrent", None):
        return "the networks are recurrent"
    if gpus:
        return "the run is on a GPU"
    return None


class OffPolicyConfig(BuiltInConfig):
    learning_starts: Annotated[Count, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    update_every_steps: Annotated[Positive, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    n_step: Annotated[Positive, Field(le=100), Fact.NOT_IN_STATE]
    prioritized: bool
    priority_alpha: Annotated[Share, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    priority_beta: Annotated[Share, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    max_capacity: MaxCapacity
    updates_at_once: Annotated[Positive, Field(le=10**6), Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    hindsight: Option[Literal["future", "final"]]
    hindsight_share: Annotated[Share, Field(gt=0), Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]


class DqnConfig(OffPolicyConfig):
    name: Literal["dqn"]
    target_every_steps: Annotated[Positive, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    double: bool
    dueling: bool
    epsilon: Annotated[Schedule[Share], Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    temperature: Option[Schedule[Amount]]
    quantiles: Option[Annotated[Positive, Field(le=256)]]
    random_shifts: Count


class SacConfig(OffPolicyConfig):
    name: Literal["sac"]
    tau: Annotated[Share, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    initial_alpha: Annotated[Amount, Fact.SAME_FOOTPRINT]
    target_entropy: Annotated[float | None, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    learn_alpha: bool
    imitation: Auto[Schedule[Weight]]
    critic_hidden: CriticLayers


class Td3Config(OffPolicyConfig):
    name: Literal["td3"]
    tau: Annotated[Share, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    policy_delay: Annotated[Positive, Fact.NOT_IN_STATE]
    imitation: Auto[Schedule[Weight]]
    exploration_noise: Annotated[Schedule[Weight], Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    target_noise: Annotated[Weight, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    target_noise_clip: Annotated[Weight, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    critic_hidden: CriticLayers


class Td7Config(PlainConfig):
    name: Literal["td7"]
    lr: Annotated[Schedule[Amount], Fact.SAME_FOOTPRINT]
    gamma: Annotated[Share, Fact.SAME_FOOTPRINT]
    batch_size: BatchSize
    width: Annotated[Positive, Field(le=2**13)]
    embedding_size: Annotated[Positive, Field(le=2**13)]
    learning_starts: Annotated[Count, Fact.SAME_FOOTPRINT]
    update_every_steps: Annotated[Positive, Fact.SAME_FOOTPRINT]
    updates_at_once: Annotated[Positive, Field(le=10**6), Fact.SAME_FOOTPRINT]
    policy_delay: Positive
    target_every_updates: Annotated[Positive, Fact.SAME_FOOTPRINT]
    exploration_noise: Annotated[Schedule[Weight], Fact.SAME_FOOTPRINT]
    target_noise: Annotated[Weight, Fact.SAME_FOOTPRINT]
    target_noise_clip: Annotated[Weight, Fact.SAME_FOOTPRINT]
    priority_alpha: Annotated[Share, Fact.SAME_FOOTPRINT]
    huber_threshold: Annotated[Amount, Fact.SAME_FOOTPRINT]
    imitation: Auto[Schedule[Weight]]
    policy_checkpoints: Annotated[bool, Fact.SAME_FOOTPRINT]
    assessed_episodes: Annotated[Positive, Field(le=10**4), Fact.SAME_FOOTPRINT]
    assess_more_after_updates: Annotated[Count, Fact.SAME_FOOTPRINT]
    max_assessed_steps: Annotated[Positive, Fact.SAME_FOOTPRINT]


class PpoConfig(BuiltInConfig):
    name: Literal["ppo"]
    rollout_steps: Capacity
    epochs: Annotated[Positive, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    gae_lambda: Annotated[Share, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    clip: Annotated[Schedule[Amount], Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    value_coeff: Annotated[Weight, Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    entropy_coeff: Annotated[Schedule[Weight], Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    value_clip: Option[Amount]
    target_kl: Annotated[Option[Amount], Fact.SAME_FOOTPRINT, Fact.NOT_IN_STATE]
    normalize_advantages: Option[Literal["rollout", "minibatch"]]
    initial_log_std: Annotated[Number, Field(gt=-20, lt=20)]
    recurrent: Option[Literal["lstm", "gru"]]
    recurrent_size: Annotated[Positive, Field(le=2**13)]
    sequence_steps: Positive
    critic_hidden: CriticLayers

    @property
    def max_capacity(self) -> int:
        return self.rollout_steps


class CustomConfig(Trainee):
    name: Literal["custom"]
    target: Annotated[Text, Fact.TEXT]
    settings: OwnSettings
    max_capacity: MaxCapacity


def _words(given: Any) -> Any:
    if isinstance(given, str):
        return shlex.split(given)
    if isinstance(given, list):
        return [as_word(each) for each in given]
    return given


def as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class ScriptConfig(Trainee):
    own_loop = "agent=script runs a loop of its own"
    no_policy = (
        "Only the script knows how its networks act. What it saved is in the run's work/, and "
        "`harness.api.load_weights(RUN)` gives the modules that it tracked."
    )
    uses_env_spaces = True

    name: Literal["script"]
    path: Annotated[Text | None, Fact.PATH, Fact.TEXT]
    args: Annotated[list[str], BeforeValidator(_words), Fact.LIST]
    settings: OwnSettings
    uses_job: Annotated[Auto[bool], Fact.FIXED_IN_FORK]
    # The plan of a new run makes this `own`. So None, in a stored run, is `harness`.
    packages: Auto[Literal["own", "harness"]]
    python: Annotated[Auto[Text], Fact.VERBATIM]
    image: Annotated[Text | None, Fact.TEXT]
    venv: Annotated[Text | None, Fact.PATH, Fact.TEXT]
    max_capacity: MaxCapacity


class RllibConfig(Trainee):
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
    algorithm: Annotated[Text, Fact.TEXT]
    lr: Annotated[Amount | None, Fact.SAME_FOOTPRINT]
    config: Annotated[dict[str, JsonValue], BeforeValidator(literals.encoded), Fact.OPEN, Fact.ARGUMENTS]
    max_capacity: MaxCapacity


AgentConfig = (
    DqnConfig | PpoConfig | SacConfig | Td3Config | Td7Config | CustomConfig | ScriptConfig | RllibConfig
)
# Each of those by its `name`.
KINDS: dict[str, type[Trainee]] = {
    get_args(kind.model_fields["name"].annotation)[0]: kind for kind in get_args(AgentConfig)
}
