"""Acting from a module's own action distribution. The agents draw from RLlib's usual ones by themselves."""

from typing import Any

import torch
from ray.rllib.core.distribution.torch.torch_distribution import TorchDeterministic, TorchSquashedGaussian

from harness.rl.features import Inputs
from harness.worker import provenance


class OwnDistribution:
    def __init__(self, module: Any) -> None:
        self._module = module

    @classmethod
    def of(cls, module: Any, usual: tuple[type, ...]) -> "OwnDistribution | None":
        """None if the module acts from one of the `usual` classes, and explores with its one forward pass."""
        classes = {module.get_exploration_action_dist_cls(), module.get_inference_action_dist_cls()}
        if classes <= set(usual) and type(module)._forward_exploration.__module__.startswith("ray."):
            return None
        provenance.ARITHMETIC_CHANGES.add("own distribution")
        return cls(module)

    def draw(self, inputs: Inputs) -> torch.Tensor:
        """From torch's global stream, which checkpoints hold."""
        logits = self._module._forward_exploration({"obs": inputs})["action_dist_inputs"]
        return self._module.get_exploration_action_dist_cls().from_logits(logits).sample()

    def greedy(self, inputs: Inputs) -> torch.Tensor:
        logits = self._module._forward_inference({"obs": inputs})["action_dist_inputs"]
        chances = self._module.get_inference_action_dist_cls().from_logits(logits)
        if type(chances).to_deterministic is TorchSquashedGaussian.to_deterministic:
            return chances._squash(chances.loc)  # RLlib's own leaves the squashing out.
        best = chances.to_deterministic()
        # Its own `sample` would tie an export to one batch size.
        return best.loc if type(best) is TorchDeterministic else best.sample()
