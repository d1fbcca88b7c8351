"""The keys of `agent.model` that our default networks obey. A test holds each one to that."""

import difflib
from collections.abc import Iterator
from typing import Any

from harness.config import problems
from harness.config.agents import BuiltInConfig, Trainee

ENCODER = ("fcnet_hiddens", "fcnet_activation", "conv_filters", "conv_hidden")
HEAD = ("head_fcnet_hiddens", "head_fcnet_activation")
INITIALIZERS = [f"head_fcnet_{of}_initializer{end}" for of in ("kernel", "bias") for end in ("", "_kwargs")]
OBEYED = {
    "dqn": (*ENCODER, *HEAD, *INITIALIZERS, "dueling"),
    "ppo": (
        *ENCODER,
        *HEAD,
        "head_fcnet_use_layernorm",
        "vf_share_layers",
        "free_log_std",
        "log_std_clip_param",
    ),
    "sac": (*ENCODER, *HEAD),
    "td3": (*ENCODER, "target_noise", "target_noise_clip"),
}
# These only say what holds anyway.
HARMLESS = (("use_lstm", False), ("twin_q", True), ("num_atoms", 1))
OURS = {"double_q": "double", "head_fcnet_hiddens": "head_hidden", "num_atoms": "quantiles"}
RLLIBS = ("fcnet_", "head_fcnet_", "conv_", "fusionnet_", "lstm_", "use_lstm", "use_attention", "max_seq_len")


def check(settings: Trainee, prefix: str = "agent.") -> None:
    """Raises Refused for the keys that would be ignored.

    A user's module may read any key, and a user's learner any that is not about RLlib's networks.
    """
    if isinstance(settings, BuiltInConfig) and not settings.module:
        problems.refuse(_problems(settings, prefix))


def _problems(settings: BuiltInConfig, prefix: str) -> Iterator[str]:
    obeyed = OBEYED[settings.name]
    if "conv_filters" in settings.model:
        yield from _conv_problems(settings.model["conv_filters"], f"{prefix}model.conv_filters")
    for key, value in settings.model.items():
        is_rllibs = key.startswith(RLLIBS)
        if key in obeyed or (key, value) in HARMLESS or (settings.learner and not is_rllibs):
            continue
        ours = OURS.get(key, key)
        close = difflib.get_close_matches(key, obeyed, n=1, cutoff=0.85)
        if ours in type(settings).model_fields:
            remedy = f"Use {prefix}{ours}."
        elif close:
            remedy = f"Did you mean {close[0]}?"
        elif is_rllibs:
            remedy = f"For RLlib's own networks, use agent=rllib with agent.config.model_config.{key}."
        else:
            remedy = f"They read {', '.join(obeyed)}. Your own {prefix}module may read any key."
        yield f"The default networks of {settings.name} would ignore {prefix}model.{key}. {remedy}"


def _conv_problems(layers: Any, key: str) -> Iterator[str]:
    if not (isinstance(layers, list) and layers and all(map(_is_conv_layer, layers))):
        yield (
            f"{key} is {layers!s:.100}, and must be a list of layers such as [[16,8,4],[32,[3,5],2]]. Each "
            "has its channels, kernel and stride, and may end with `valid` or `same` for its padding. A "
            "kernel or a stride is a positive whole number, or a height and a width."
        )


def _is_conv_layer(layer: Any) -> bool:
    if not isinstance(layer, list) or len(layer) < 3 or layer[3:] not in ([], ["valid"], ["same"]):
        return False
    numbers = [layer[0]]
    for sides in layer[1:3]:
        numbers += sides if isinstance(sides, list) and len(sides) == 2 else [sides]
    return all(type(number) is int and number > 0 for number in numbers)
