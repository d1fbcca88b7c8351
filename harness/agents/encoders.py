"""Encoders for any observation: RLlib's MLP for a vector, its CNN for each image, and a joining layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import CNNEncoderConfig, MLPEncoderConfig, ModelConfig
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.models.torch.misc import same_padding, valid_padding

from harness.errors import Refused

# A large image gets further halving layers, until its last feature map is no wider than this.
MAX_MAP_SIDE = 10
HALVING_LAYER = (3, 2)  # its kernel and stride


class AnyObservation:
    """Gives an RLlib catalog these encoders. Its model config comes from `learners.with_networks`."""

    observation_space: Any
    _model_config_dict: dict[str, Any]

    def critic_encoder_config(self) -> Any:
        """Returns the config of a critic's encoder, which may have other layers than the actor's."""
        model = self._model_config_dict
        layers = model.get("critic_hiddens") or model["fcnet_hiddens"]
        return self._get_encoder_config(self.observation_space, model | {"fcnet_hiddens": layers})

    @classmethod
    def _get_encoder_config(cls, observation_space: Any, model_config_dict: dict[str, Any], **_: Any) -> Any:
        is_dict = isinstance(observation_space, spaces.Dict)
        boxes = dict(observation_space) if is_dict else {"": observation_space}
        parts = {name: _part_config(box.shape, model_config_dict) for name, box in boxes.items()}
        if not is_dict and isinstance(parts[""], MLPEncoderConfig):
            return parts[""]
        if len(parts) > 1 and not model_config_dict["conv_hidden"]:
            raise Refused(
                f"agent.conv_hidden needs a size, since that layer joins the {len(parts)} parts of this "
                "env's observation."
            )
        return JoinedConfig(
            parts=parts,
            width=model_config_dict["conv_hidden"],
            layer_norm=model_config_dict.get("layer_norm", False),
        )


@dataclass
class JoinedConfig(ModelConfig):
    parts: dict[str, Any] = field(default_factory=dict)
    width: int | None = None  # With None, the one part's output is the encoder's.
    layer_norm: bool = False

    @property
    def output_dims(self) -> tuple[int]:
        return (self.width or self.parts_width,)

    @property
    def parts_width(self) -> int:
        return sum(part.output_dims[0] for part in self.parts.values())

    def build(self, framework: str = "torch") -> "Joined":
        return Joined(self)


class Joined(TorchModel, Encoder):
    """Encodes each part of an observation, and joins the results in one more layer."""

    def __init__(self, config: JoinedConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        self.parts = torch.nn.ModuleList(part.build(framework="torch") for part in config.parts.values())
        self.join = torch.nn.Linear(config.parts_width, config.width) if config.width else None
        self.norm = torch.nn.LayerNorm(config.width) if config.width and config.layer_norm else None
        self.parts.to(memory_format=torch.channels_last)  # As the images are, which saves a copy a layer.

    def _forward(self, inputs: dict[str, Any], **_: Any) -> dict[str, torch.Tensor]:
        given = inputs["obs"]
        encoded = []
        for name, part in zip(self.config.parts, self.parts, strict=True):
            encoded.append(part({"obs": given[name] if name else given})[ENCODER_OUT])
        if not self.join:
            return {ENCODER_OUT: encoded[0]}
        joined = self.join(torch.cat(encoded, dim=-1))
        if self.norm:
            joined = self.norm(joined)
        return {ENCODER_OUT: torch.relu(joined)}


class WithAction(torch.nn.Module):
    """A critic's encoder. An action joins a vector at the input, and an image after its own encoder."""

    def __init__(self, observation_config: Any, action_size: int) -> None:
        super().__init__()
        if isinstance(observation_config, MLPEncoderConfig):
            self.observation = None
            joint = replace(observation_config, input_dims=(observation_config.input_dims[0] + action_size,))
        else:
            self.observation = observation_config.build(framework="torch")
            width = observation_config.width
            layer = {
                "fcnet_hiddens": [width],
                "fcnet_activation": "relu",
                "layer_norm": observation_config.layer_norm,
            }
            joint = _part_config((width + action_size,), layer)
        self.joint = joint.build(framework="torch")

    def forward(self, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
        seen = self.observation(inputs)[ENCODER_OUT] if self.observation else inputs["obs"]
        return self.joint({"obs": torch.cat([seen, inputs["actions"]], dim=-1)})


def _part_config(shape: tuple[int, ...], model: dict[str, Any]) -> Any:
    if len(shape) == 3:
        layers = fitted_layers(model["conv_filters"], *shape[:2], halves=bool(model["conv_hidden"]))
        return CNNEncoderConfig(input_dims=shape, cnn_filter_specifiers=layers)
    *hidden, last = model["fcnet_hiddens"]
    return MLPEncoderConfig(
        input_dims=shape,
        hidden_layer_dims=hidden,
        hidden_layer_activation=model["fcnet_activation"],
        hidden_layer_use_layernorm=model.get("layer_norm", False),
        output_layer_dim=last,
        output_layer_use_layernorm=model.get("layer_norm", False),
        output_layer_activation=model["fcnet_activation"],
    )


def fitted_layers(
    layers: Sequence[Sequence[Any]], height: int, width: int, *, halves: bool = True
) -> list[list[Any]]:
    """Fits layers to an image, in RLlib's form. A kernel shrinks for a small image.

    Each layer has its channels, kernel and stride, and may have a padding. A kernel or a stride is one
    number, or a height and a width. With `halves`, a large image gets further layers.
    """
    fitted: list[list[Any]] = []
    waiting = list(layers)
    while waiting or (halves and max(height, width) > MAX_MAP_SIDE and min(height, width) >= 3):
        if waiting:
            channels, kernel, stride, *rest = waiting.pop(0)
        else:
            channels = fitted[-1][0]
            kernel, stride, *rest = HALVING_LAYER
        padding = rest[0] if rest else "valid"
        if padding == "same":
            _, (height, width) = same_padding((height, width), kernel, stride)
        else:
            if isinstance(kernel, int):
                kernel = min(kernel, height, width)
            else:
                kernel = (min(kernel[0], height), min(kernel[1], width))
            height, width = valid_padding((height, width), kernel, stride)
        fitted.append([channels, _as_torch_takes(kernel), _as_torch_takes(stride), padding])
    return fitted


def _as_torch_takes(sides: int | Sequence[int]) -> int | tuple[int, ...]:
    return sides if isinstance(sides, int) else tuple(sides)
