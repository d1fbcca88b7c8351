"""A convolution's kernel and stride may each be a height and a width, as in RLlib."""

import numpy as np
import pytest
import torch

from harness.config.compose import compose
from harness.errors import Refused
from tests.inprocess import Trainer

DRIVING = ["agent=dqn", "env=carla_stub", "env.kwargs.size=20", "agent.conv_hidden=24"]
DRIVING += ["agent.learning_starts=20", "agent.batch_size=4", "train.steps=32"]


def convolutions(trainer):
    return [each for each in trainer.parts.agent.module.modules() if isinstance(each, torch.nn.Conv2d)]


@pytest.mark.parametrize(
    ("layers", "kernel", "stride"),
    [
        ("[[16,[5,5],4]]", (5, 5), (4, 4)),
        ("[[4,[3,7],[2,4]]]", (3, 7), (2, 4)),
        ("[[4,[30,2],[1,3],valid]]", (20, 2), (1, 3)),
        ("[[4,[3,5],3,same]]", (3, 5), (3, 3)),
    ],
)
def test_rllibs_forms_of_a_layer_train(tmp_path, layers, kernel, stride):
    first = convolutions(Trainer(tmp_path, *DRIVING, f"agent.model.conv_filters={layers}").train())[0]
    assert first.kernel_size == kernel
    assert first.stride == stride


def test_compiled_updates_of_uneven_layers_agree_with_torchs(tmp_path):
    uneven = [
        *DRIVING,
        "agent.conv=[[8,[3,5],[1,2]],[9,[5,2],[3,1]],[12,[2,3],[1,2]]]",
        "agent.adam_eps=0.001",
    ]
    untrained = Trainer(tmp_path / "untrained", *uneven).parts.agent.weights()
    compiled = Trainer(tmp_path / "compiled", *uneven, "agent.compiled=true").train().parts.agent.weights()
    in_torch = Trainer(tmp_path / "torch", *uneven, "agent.compiled=false").train().parts.agent.weights()
    for name in (name for name in compiled if "cnn" in name):
        moved = np.abs(in_torch[name] - untrained[name]).max()
        assert moved > 0
        np.testing.assert_allclose(compiled[name], in_torch[name], atol=moved / 100, err_msg=name)


@pytest.mark.parametrize(
    "layers", ["[]", "[16,5,4]", "[[16,5]]", "[[16,[5,5,5],4]]", "[[16,0,4]]", "[[16,5,4,full]]"]
)
def test_a_malformed_layer_is_refused_with_an_example(layers):
    with pytest.raises(Refused, match="must be a list of layers such as"):
        compose([*DRIVING, f"agent.model.conv_filters={layers}"])
