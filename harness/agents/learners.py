"""An RLlib Learner reduced to its module and its loss. `Learner.update` costs more than a whole step here."""

from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec


class Logged(dict[str, Any]):
    """Takes the place of a Learner's metrics logger, and keeps only the latest of each value."""

    def log_value(self, key: Any, value: Any, **_: Any) -> None:
        self[key[-1] if isinstance(key, tuple) else key] = value

    def log_dict(self, values: dict[str, Any], **_: Any) -> None:
        self.update(values)


class Loss:
    def __init__(self, config: Any, observation_space: Any, action_space: Any) -> None:
        class WithoutOptimizers(config.learner_class):
            def configure_optimizers(self) -> None:
                """harness.agents.adam does the stepping."""

        self.logged = Logged()
        self._config = config.copy(copy_frozen=False).learners(learner_class=WithoutOptimizers)
        self.learner = self._config.build_learner(
            spaces={DEFAULT_MODULE_ID: (observation_space, action_space)}
        )
        self.learner.metrics = self.logged
        self.module = self.learner.module[DEFAULT_MODULE_ID]

    def __call__(self, batch: dict[str, Any], outputs: dict[str, Any]) -> torch.Tensor:
        return self.learner.compute_loss_for_module(
            module_id=DEFAULT_MODULE_ID, config=self._config, batch=batch, fwd_out=outputs
        )

    def number(self, name: str) -> float:
        return self.logged[name].item()

    @torch.no_grad()
    def move_targets(self, share: float = 1.0) -> None:
        for online, target in self.module.get_target_network_pairs():
            torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), share)


def with_networks(config: Any, catalog: type, settings: Any, **model: Any) -> Any:
    """Gives an RLlib config the networks that an agent's settings describe."""
    sizes = {
        "fcnet_hiddens": settings.hidden,
        "conv_filters": settings.conv,
        "conv_hidden": settings.conv_hidden,
    }
    model = {"fcnet_activation": "relu", "head_fcnet_hiddens": [], **sizes, **model}
    return config.rl_module(rl_module_spec=RLModuleSpec(catalog_class=catalog), model_config=model)
