"""Translates the networks that RLlib builds from its `model`, or in the new stack from its `model_config`."""

from typing import Any

from harness.host.importing import envs, networks, rllib_keys
from harness.host.importing.translation import Translation, are_sizes, is_count
from harness.host.importing.values import shown

# RLlib's layers for a picture of each size, where a config gives none.
FILTERS = {
    42: [[16, 4, 2], [32, 4, 2], [256, 11, 1]],
    84: [[16, 8, 4], [32, 4, 2], [256, 11, 1]],
    96: [[16, 8, 4], [32, 4, 2], [256, 11, 2]],
}
CAR_RACING_SIDE = 96
IN_TORCH = "the updates are then not compiled"
OTHER_STACKS = "only RLlib's other API stack reads it"


class Model:
    """The keys of the model's section, by today's names."""

    def __init__(self, translation: Translation, *, is_new: bool) -> None:
        has_only_old = translation.within("model.") and not translation.within("model_config")
        # The first versions of the new stack read `model`. Since then, params.json has both.
        self.section = "model_config" if is_new and not has_only_old else "model"
        self.is_new = is_new
        self._translation = translation
        for name, value in rllib_keys.MODEL.items():
            translation.defaults |= dict.fromkeys(self._spellings(name), value)

    def key(self, name: str) -> str:
        keys = self._spellings(name)
        if name == "vf_share_layers" and self._translation.given.get(name) is not None:
            keys.append(name)
        return self._translation.spelling(*keys)

    def _spellings(self, name: str) -> list[str]:
        older = name.replace("head_", "post_")
        names = [name, older] if self.is_new else [older]
        return [f"{self.section}.{each}" for each in dict.fromkeys(names)]


def translate(translation: Translation, *, is_new: bool) -> None:
    agent = translation.groups["agent"]
    model = Model(translation, is_new=is_new)
    filters = _filters(translation, model)
    has_own_sections = agent in ("sac", "td3") and not is_new
    if filters:
        _pictures(translation, model, filters)
    elif has_own_sections:
        _actor_and_critic(translation)
    else:
        _vectors(translation, model)
    if agent == "dqn" and not is_new:
        hiddens = [*translation.settings.get("agent.head_hidden", []), *translation.sizes("hiddens")]
        translation.put({"agent.head_hidden": hiddens}, "hiddens")
    if agent == "ppo":
        _ppo(translation, model, has_pictures=bool(filters))
    elif translation.flag(model.key("use_lstm")):
        translation.lacks(model.key("use_lstm"), why="only our PPO has a memory")
    if agent == "sac" and is_new:
        why = "ours joins the action to the observation before its layers, and has no fusionnet"
        translation.differs("the critic's separate encoders", why)

    translation.skip(*map(model.key, rllib_keys.MODEL), why="these networks do not use it")
    if is_new:
        others = [
            "hiddens",
            *translation.within("q_model_config."),
            *translation.within("policy_model_config."),
        ]
        if model.section != "model":
            others += translation.within("model.")
        translation.skip(*others, why=OTHER_STACKS)
    for section in ("q_model_config", "policy_model_config"):
        translation.skip(f"{section}.post_fcnet_activation", why="it is only for post_fcnet_hiddens")


def _vectors(translation: Translation, model: Model) -> None:
    hidden_key = model.key("fcnet_hiddens")
    head_key = model.key("head_fcnet_hiddens")
    hidden = translation.sizes(hidden_key)
    head = translation.sizes(head_key)
    networks.put_activation(translation, "agent.activation", model.key("fcnet_activation"))
    if model.is_new:
        networks.put_layers(translation, hidden, hidden, hidden_key)
        _heads(translation, model, head)
        if translation.flag(f"{model.section}.fcnet_use_layernorm"):
            translation.put({"agent.layer_norm": True}, f"{model.section}.fcnet_use_layernorm")
        return
    layers = hidden + head  # The old stack makes one network of both.
    if layers and _replaces_last_size(translation):
        layers[-1] = _dqn_features(translation, model)
    networks.put_layers(translation, layers, layers, hidden_key, *([head_key] if head else []))


def _heads(translation: Translation, model: Model, layers: list[int]) -> None:
    if layers:
        translation.put({"agent.head_hidden": layers}, model.key("head_fcnet_hiddens"))
        networks.put_activation(translation, "agent.head_activation", model.key("head_fcnet_activation"))


def _replaces_last_size(translation: Translation) -> bool:
    return translation.groups["agent"] == "dqn" and bool(translation.sizes("hiddens"))


def _dqn_features(translation: Translation, model: Model) -> int:
    """Returns the size that the old DQN gives the last layer before its heads, whatever the config says."""
    return [256, *translation.sizes(model.key("fcnet_hiddens"))][-1]


def _actor_and_critic(translation: Translation) -> None:
    if translation.groups["agent"] == "sac":
        sizes = "policy_model_config.fcnet_hiddens", "q_model_config.fcnet_hiddens"
        actors, critics = "policy_model_config.fcnet_activation", "q_model_config.fcnet_activation"
    else:
        sizes = "actor_hiddens", "critic_hiddens"
        actors, critics = "actor_hidden_activation", "critic_hidden_activation"
    networks.put_layers(translation, translation.sizes(sizes[0]), translation.sizes(sizes[1]), *sizes)
    networks.put_activation(translation, "agent.activation", actors)
    if networks.activation(translation, critics) == networks.activation(translation, actors):
        translation.skip(critics, why="it is the same as the actor's")
    else:
        translation.lacks(critics, why="our critics have the actor's activation")


def _filters(translation: Translation, model: Model) -> list[list[Any]] | None:
    """Returns the layers for pictures, if the file tells that the env has any."""
    key = model.key("conv_filters")
    if translation.has_pictures:
        side = translation.count("model.dim", 1) if envs.is_atari(translation) else CAR_RACING_SIDE
        translation.defaults[key] = FILTERS.get(side, FILTERS[84])
    filters = translation.value(key) or translation.defaults[key]
    if filters is None:
        return None
    if isinstance(filters, list | tuple) and all(map(_is_layer, filters)):
        return [[list(each) if are_sizes(each) else each for each in layer] for layer in filters]
    translation.problems.add([f"{key}={shown(filters)}: must be layers such as [[16, [8, 8], 4]]."])
    return None


def _is_layer(layer: Any) -> bool:
    if not isinstance(layer, list | tuple) or len(layer) not in (3, 4):
        return False
    return is_count(layer[0]) and all(is_count(each) or are_sizes(each) for each in layer[1:3])


def _pictures(translation: Translation, model: Model, filters: list[list[Any]]) -> None:
    """RLlib pads each layer, but for the last one in the old stack. Its heads take the last map as it is."""
    layers = [[*layer, "same"][:4] for layer in filters]
    head_key = model.key("head_fcnet_hiddens")
    head = translation.sizes(head_key)
    keys = [model.key("conv_filters")]
    note = ""
    if not model.is_new:
        layers[-1] = layers[-1][:3]
    if not model.is_new and _replaces_last_size(translation):
        features = _dqn_features(translation, model)
        keys.append(model.key("fcnet_hiddens"))
        if head:
            head[-1] = features
        elif layers[-1][0] != features:
            layers[-1][0] = features
            note = f"RLlib's DQN gives the last layer {features} channels, as the last of fcnet_hiddens"
    translation.put({"agent.conv": layers}, *keys, note=note)

    if translation.groups["agent"] in ("sac", "td3"):
        translation.settings["agent.head_hidden"] = head
        translation.differs("the layers after the convolutions", "ours are agent.conv_hidden and the heads'")
    elif model.is_new or not head:
        translation.put({"agent.conv_hidden": None}, note="the heads take the last map")
        _heads(translation, model, head)
    else:
        nearest = {"agent.conv_hidden": head[0], "agent.head_hidden": head[1:]}
        translation.lacks(head_key, why="our heads share one such layer, which ends in relu", nearest=nearest)
    key = model.key("conv_activation")
    if networks.activation(translation, key) == "relu":
        translation.skip(key, why="our convolutions always end in relu")
    else:
        translation.lacks(key, why="our convolutions always end in relu")


def _ppo(translation: Translation, model: Model, *, has_pictures: bool) -> None:
    key = model.key("vf_share_layers")
    is_shared = translation.flag(key)
    if is_shared == has_pictures:
        translation.skip(key, why="our actor and critic share their layers for pictures, and not for vectors")
    else:
        translation.put({"agent.model.vf_share_layers": is_shared}, key, note=IN_TORCH)

    key = model.key("free_log_std")
    if envs.is_discrete(translation):
        translation.skip(key, why="no action is continuous")
    elif translation.flag(key):
        translation.skip(key, why="our deviations do not depend on the state either")
    else:
        note = f"{IN_TORCH}. Leave it out if no action is continuous"
        translation.put({"agent.model.free_log_std": False}, key, note=note)

    if translation.flag(model.key("use_lstm")):
        steps_key = model.key("max_seq_len")
        steps = translation.count(steps_key, 1)
        networks.put_memory(translation, model.key("lstm_cell_size"), steps, model.key("use_lstm"), steps_key)
