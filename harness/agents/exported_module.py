"""The class of an exported RLModule. Its code goes into the checkpoint, so it needs no harness."""

import io
from typing import Any

import torch
from ray.rllib.core.rl_module.torch import TorchRLModule


class ExportedPolicy(TorchRLModule):
    """`obs` is a tensor, or a dict of them by the names in `model_config["inputs"]`."""

    def setup(self) -> None:
        self.policy = torch.export.load(io.BytesIO(self.model_config["program"])).module()
        for mode in ("train", "eval"):  # An exported graph refuses these, and RLlib calls them.
            vars(self.policy).pop(mode, None)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        observation = batch["obs"]
        if isinstance(observation, dict):
            found = self.policy(*(observation[name] for name in self.model_config["inputs"]))
        else:
            found = self.policy(observation)
        if not isinstance(found, tuple):
            found = (found,)
        outputs = dict(zip(self.model_config["outputs"], found, strict=True))
        state = {"next_state": outputs.pop("next_state")} if "next_state" in outputs else {}
        return {"actions": outputs.get("action", outputs), **state}
