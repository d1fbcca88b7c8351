"""Each agent's settings. The defaults and their meanings are in conf/agent/."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from harness.config.values import Amount, Capacity, Count, Positive, Schedule, Section, Share, Text, Weight

BatchSize = Annotated[Positive, Field(le=2**20)]


class OwnAgentConfig(Section):
    """For the agents that the harness's own loop trains."""

    lr: Schedule[Amount]
    gamma: Share
    batch_size: BatchSize
    grad_clip: Amount
    normalize_observations: bool
    normalize_rewards: bool
    hidden: Annotated[list[Positive], Field(min_length=1)]
    activation: Literal["relu", "tanh", "elu", "silu"]
    conv: Annotated[list[tuple[Positive, Positive, Positive]], Field(min_length=1)]
    conv_hidden: Positive
    module: Text | None
    learner: Text | None
    model: dict[str, JsonValue]


class OffPolicyConfig(OwnAgentConfig):
    learning_starts: Count
    update_every_steps: Positive
    n_step: Annotated[Positive, Field(le=100)]
    prioritized: bool
    priority_alpha: Share
    priority_beta: Share
    max_capacity: Capacity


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


class Td3Config(OffPolicyConfig):
    name: Literal["td3"]
    tau: Share
    policy_delay: Positive
    exploration_noise: Schedule[Weight]
    target_noise: Weight
    target_noise_clip: Weight


class PpoConfig(OwnAgentConfig):
    name: Literal["ppo"]
    rollout_steps: Capacity
    epochs: Positive
    gae_lambda: Share
    clip: Amount
    value_coeff: Weight
    entropy_coeff: Schedule[Weight]


class StockConfig(Section):
    name: Literal["rllib"]
    algorithm: Text
    lr: Amount | None
    config: dict[str, JsonValue]
    max_capacity: Capacity


AgentConfig = DqnConfig | PpoConfig | SacConfig | Td3Config | StockConfig
