"""Acting from a module's own action distribution. The agents draw from RLlib's usual ones by themselves."""

from typing import Any

import torch
from ray.rllib.core.distribution.torch.torch_distribution import TorchDeterministic, TorchSquashedGaussian

from harness.config.agents import BuiltInConfig
from harness.errors import Refused
from harness.worker import provenance

FORBIDDEN = -1e30  # for a masked choice. An infinity would make the entropy NaN.


def masked(scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Gives each choice that the mask forbids the lowest score. Any columns after the choices' stay."""
    if mask is None:
        return scores
    choices = scores[:, : mask.shape[1]].where(mask, FORBIDDEN)
    rest = scores[:, mask.shape[1] :]
    if not rest.shape[1]:
        return choices
    return torch.cat([choices, rest], dim=1)


class OwnDistribution:
    def __init__(self, module: Any) -> None:
        self._module = module

    @classmethod
    def of(cls, module: Any, usual: tuple[type, ...], settings: BuiltInConfig) -> "OwnDistribution | None":
        """Returns None if the module acts from a `usual` class, and explores with its one forward pass."""
        classes = {module.get_exploration_action_dist_cls(), module.get_inference_action_dist_cls()}
        if classes <= set(usual) and type(module)._forward_exploration.__module__.startswith("ray."):
            return None
        if settings.noise_correlation:
            raise Refused("agent.module draws its own actions, so agent.noise_correlation would do nothing.")
        provenance.ARITHMETIC_CHANGES.add("own distribution")
        return cls(module)

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """Draws actions from torch's global stream, which checkpoints hold."""
        return self._module.get_exploration_action_dist_cls().from_logits(logits).sample()

    def greedy(self, logits: torch.Tensor) -> torch.Tensor:
        distribution = self._module.get_inference_action_dist_cls().from_logits(logits)
        if type(distribution).to_deterministic is TorchSquashedGaussian.to_deterministic:
            return distribution._squash(distribution.loc)  # RLlib's own leaves the tanh out.
        best = distribution.to_deterministic()
        # Its own `sample` would tie an export to one batch size.
        return best.loc if type(best) is TorchDeterministic else best.sample()
