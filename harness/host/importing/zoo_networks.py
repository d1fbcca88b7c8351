"""Translates the `policy` and the `policy_kwargs` of an entry of RL Zoo."""

from typing import Any

from harness.host.importing import networks
from harness.host.importing.translation import Translation, are_sizes
from harness.host.importing.values import shown

NATURE_CNN = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
LAYERS = {"dqn": [64, 64], "ppo": [64, 64], "sac": [256, 256], "td3": [400, 300]}
LAYERS_AFTER_CNN = {"dqn": [], "ppo": [], "sac": [256, 256], "td3": [256, 256]}
ARCH = "policy_kwargs.net_arch"
ACTIVATION = "policy_kwargs.activation_fn"
FEATURES = "policy_kwargs.features_extractor_kwargs.features_dim"
EPSILON = "policy_kwargs.optimizer_kwargs.eps"
CRITIC_LSTM = "policy_kwargs.enable_critic_lstm"


def translate(translation: Translation, *, has_memory: bool) -> None:
    agent = translation.groups["agent"]
    policy = str(translation.value("policy")).replace("Lstm", "")
    is_cnn = policy == "CnnPolicy"
    translation.defaults |= {
        ARCH: (LAYERS_AFTER_CNN if is_cnn else LAYERS)[agent],
        ACTIVATION: "Tanh" if agent == "ppo" else "ReLU",
        FEATURES: 512,
    }
    actor, critic, keys = _layers(translation)
    if is_cnn:
        _cnn(translation, actor, critic, keys)
    else:
        networks.put_layers(translation, actor, critic, *keys)
        networks.put_activation(translation, "agent.activation", ACTIVATION)
        if policy == "MlpPolicy":
            translation.skip("policy", why="the networks follow from the observation space")
        elif policy == "MultiInputPolicy":
            translation.skip("policy", why="vectors are joined as there, and a picture gets agent.conv")
        else:
            translation.lacks("policy", why="give your own networks as agent.module")

    if translation.within("policy_kwargs.optimizer_kwargs."):
        translation.defaults[EPSILON] = 1e-8  # PPO has its own only where no such argument is given.
    translation.put({"agent.adam_eps": translation.number(EPSILON)}, EPSILON)
    if agent == "ppo":
        translation.copy(translation.flag, {"policy_kwargs.ortho_init": "agent.orthogonal_init"})
    if has_memory:
        networks.put_memory(translation, "policy_kwargs.lstm_hidden_size", translation.count("n_steps", 1))
        if translation.flag(CRITIC_LSTM):
            translation.skip(CRITIC_LSTM, why="a critic with its own layers has its own LSTM")


def _cnn(translation: Translation, actor: list[int], critic: list[int], keys: list[str]) -> None:
    ours = {"agent.conv": NATURE_CNN, "agent.conv_hidden": translation.count(FEATURES, 1)}
    translation.put(ours, "policy", FEATURES, note="a picture over 110 pixels wide gets further layers")
    if actor != critic:
        translation.lacks(*keys, why="our heads are of one size", nearest={"agent.head_hidden": actor})
    else:
        translation.put({"agent.head_hidden": actor}, *keys)
    if actor:
        networks.put_activation(translation, "agent.head_activation", ACTIVATION)
    translation.skip(ACTIVATION, why="it is for net_arch, which has no layers")


def _layers(translation: Translation) -> tuple[list[int], list[int], list[str]]:
    """Returns the actor's layers and the critic's, with the keys that give them."""
    keys = [key for key in (f"{ARCH}.pi", f"{ARCH}.vf", f"{ARCH}.qf") if key in translation.given]
    if keys:
        critic_key = f"{ARCH}.{'vf' if translation.groups['agent'] == 'ppo' else 'qf'}"
        return translation.sizes(f"{ARCH}.pi"), translation.sizes(critic_key), keys
    given: Any = translation.value(ARCH)
    if not (isinstance(given, list) and given and isinstance(given[-1], dict)):
        return translation.sizes(ARCH), translation.sizes(ARCH), [ARCH]

    # Before version 1.8, the layers that both share came first, and then a dict of their own.
    *shared, own = given
    actor = own.get("pi", [])
    critic = own.get("vf", [])
    if not all(map(are_sizes, (shared, actor, critic))):
        translation.problems.add([f"{ARCH}={shown(given)}: must have sizes, as in dict(pi=[64], vf=[64])."])
        return [], [], [ARCH]
    if shared:
        translation.differs("the shared layers of net_arch", "our actor and critic each have their own")
    return [*shared, *actor], [*shared, *critic], [ARCH]
