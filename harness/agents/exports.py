"""Writes a portable policy as ONNX, or as an RLlib RLModule checkpoint. Neither needs the harness to load."""

import io
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from harness.config.schema import Config
from harness.rl.export_check import Arrays, Play
from harness.rl.portable import Portable
from harness.storage.policies import Policy


def notes(module: Portable, config: Config, policy: Policy) -> dict[str, str]:
    """Gives what an export says of itself. One for the wrapped env has the statistics that its env needs."""
    found = {
        "agent": config.agent.name,
        "env": config.env.id,
        "step": str(policy.step),
        "frame_stack": str(config.env.frame_stack),
        "wrappers": ",".join(module.wrappers.carried),
    }
    statistics = {
        name: np.asarray(each).tolist() for name, each in policy.statistics.items() if "obs_rms" in name
    }
    if statistics and not module.wrappers.carried:
        found["statistics"] = json.dumps(statistics)
    return found


def write_onnx(policy: Portable, path: Path, notes: dict[str, str]) -> None:
    program = torch.onnx.export(
        _traced(policy), input_names=policy.input_names, output_names=policy.output_names, verbose=False
    )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props.update(notes)
    program.save(path, external_data=False)


def write_rl_module(policy: Portable, path: Path, notes: dict[str, str]) -> None:
    from ray import cloudpickle

    from harness.agents import exported_module

    content = io.BytesIO()
    torch.export.save(_traced(policy), content)
    cloudpickle.register_pickle_by_value(exported_module)
    settings = {
        "program": content.getvalue(),
        "inputs": policy.input_names,
        "outputs": policy.output_names,
        **notes,
    }
    exported_module.ExportedPolicy(inference_only=True, model_config=settings).save_to_path(path)


def read_onnx(path: Path) -> Play:
    """Plays a written file with ONNX's own reference runtime."""
    from onnx.reference import ReferenceEvaluator

    runtime = ReferenceEvaluator(str(path))

    def play(inputs: Arrays) -> Arrays:
        return list(runtime.run(None, dict(zip(runtime.input_names, inputs, strict=True))))

    return play


def read_rl_module(path: Path) -> Play:
    """Plays a checkpoint that `write_rl_module` has just written. It holds pickles, so give it no other."""
    from ray.rllib.core.rl_module import RLModule

    module = RLModule.from_checkpoint(str(path.resolve()))

    def play(inputs: Arrays) -> Arrays:
        named = dict(zip(module.model_config["inputs"], map(torch.from_numpy, inputs), strict=True))
        found = module.forward_inference({"obs": named})
        actions = found["actions"]
        outputs = list(actions.values()) if isinstance(actions, dict) else [actions]
        if "next_state" in found:
            outputs.append(found["next_state"])
        return [each.numpy(force=True) for each in outputs]

    return play


def _traced(policy: Portable) -> Any:
    examples = policy.examples()
    batch = torch.export.Dim("batch")
    # RLlib's head for a free deviation takes the `len` of a batch, which would fix its size in the trace.
    heads = getattr(sys.modules.get("ray.rllib.core.models.torch.heads"), "__dict__", {})
    with torch.no_grad(), mock.patch.dict(heads, len=lambda tensor: tensor.shape[0]):
        return torch.export.export(policy, examples, dynamic_shapes=(tuple({0: batch} for _ in examples),))
