"""Padding, heads and critics with layers of their own: their shapes, both updates, exports and restarts."""

import numpy as np
import onnxruntime
import pytest
import torch

from harness.agents import exports
from harness.config.compose import compose
from harness.envs.spec import Interface
from harness.errors import Refused
from harness.rl.policy import portable
from harness.storage import policies
from tests.agents.batches import random_batch, spaced
from tests.inprocess import Trainer
from tests.restarts import restarted, unbroken

# The third layer's kernel is narrower than its stride, and the last two have padded inputs of one shape.
PADDED = ["agent.conv=[[4,[5,4],[2,1],same],[4,1,3,same],[4,3,1,same],[4,3,1,same]]"]
PICTURES = ["env=carla_stub", "env.kwargs.size=20", "env.sidecar=false"]
FLAT = ["agent=dqn", *PICTURES, *PADDED, "agent.conv_hidden=null", "agent.head_hidden=[9,6]"]
OWN_LAYERS = ["agent.hidden=[7]", "agent.critic_hidden=[11,5]", "agent.head_hidden=[6]"]
CASES = {
    "dqn": FLAT,
    "ppo": ["agent=ppo", "env=pendulum", *OWN_LAYERS, "agent.head_activation=tanh"],
    "ppo on parts": ["agent=ppo", *spaced("nested", "box"), *OWN_LAYERS, *PADDED, "agent.conv_hidden=8"],
    "sac": ["agent=sac", "env=pendulum", *OWN_LAYERS, "agent.grad_clip=null"],
    "td3": ["agent=td3", "env=pendulum", *OWN_LAYERS, "agent.grad_clip=null"],
}
SOON = ["agent.learning_starts=100", "agent.batch_size=4", "eval.every_steps=0", "checkpoint.every_steps=50"]


def sizes(*networks):
    layers = [each for network in networks for each in network.modules() if isinstance(each, torch.nn.Linear)]
    return [layer.out_features for layer in layers]


@pytest.mark.parametrize("case", CASES)
def test_compiled_updates_agree_with_torchs(tmp_path, case):
    compiled = Trainer(tmp_path / "compiled", *CASES[case], "agent.compiled=true").parts.agent
    in_torch = Trainer(tmp_path / "torch", *CASES[case], "agent.compiled=false").parts.agent
    for seed, size in enumerate([8, 8, 3]):
        for agent in (compiled, in_torch):
            torch.manual_seed(seed)
            agent.fit(random_batch(agent, size, seed), 0)
    torch.testing.assert_close(compiled.module.state_dict(), in_torch.module.state_dict(), atol=2e-5, rtol=0)
    for name, optimizer in compiled.optimizers.items():
        torch.testing.assert_close(optimizer.means, in_torch.optimizers[name].means, atol=1e-6, rtol=1e-3)


def test_padded_layers_bring_a_large_picture_down_to_one_pixel(tmp_path):
    layers = ",".join(f"[2,[5,5],{stride},same]" for stride in (4, 2, 2, 1, 2, 2))
    overrides = [*FLAT, "env.kwargs.size=300", f"agent.conv=[{layers},[3,[5,5],1]]"]
    module = Trainer(tmp_path, *overrides).parts.agent.module
    sides = []
    for layer in module.encoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, __, output: sides.append(output.shape[-1]))
    encoded = module.encoder({"obs": torch.zeros(1, 300, 300, 12)})["encoder_out"]
    assert sides == [75, 38, 19, 19, 10, 5, 1]
    assert encoded.shape == (1, 3)
    assert sizes(module.vf) == [9, 6, 1]


@pytest.mark.parametrize(
    ("case", "more", "actor", "critic"),
    [
        ("ppo", [], "encoder.actor_encoder pi", "encoder.critic_encoder vf"),
        ("ppo", ["agent.recurrent=gru"], "encoder.encoders.0 pi", "encoder.encoders.1 vf"),
        ("sac", [], "pi_encoder pi", "qf_twin_encoder qf_twin"),
        ("td3", [], "actor", "critics.1"),
    ],
)
def test_the_actor_and_the_critic_have_their_own_sizes(tmp_path, case, more, actor, critic):
    agent = Trainer(tmp_path, *CASES[case], *more).parts.agent
    assert sizes(*map(agent.module.get_submodule, actor.split()))[:-1] == [7, 6]
    assert sizes(*map(agent.module.get_submodule, critic.split())) == [11, 5, 6, 1]


@pytest.mark.parametrize(("name", "kind"), [("gelu", torch.nn.GELU), ("leaky_relu", torch.nn.LeakyReLU)])
def test_an_activation_reaches_the_encoder_and_the_heads(tmp_path, name, kind):
    overrides = [*CASES["td3"], f"agent.activation={name}", f"agent.head_activation={name}"]
    actor = Trainer(tmp_path, *overrides).parts.agent.module.actor
    assert sum(isinstance(each, kind) for each in actor.modules()) == 2


def test_softmax_play_with_padded_layers_restarts_exactly_and_exports(tmp_path):
    overrides = [*FLAT, *SOON, "agent.temperature=0.1", "agent.noise_correlation=0.3"]
    trainer = unbroken(tmp_path / "unbroken", overrides)
    assert restarted(tmp_path / "killed", overrides, 170, "kill").result == trainer.result

    interface = Interface(**trainer.pool.description["interface"])
    parts = trainer.config, trainer.spec, interface, policies.latest(trainer.folder)
    policy = portable(*parts)
    exports.write_onnx(policy, tmp_path / "policy.onnx", {})
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    shape = policy.examples()[0].shape[1:]
    pictures = np.random.default_rng(0).integers(0, 256, (8, *shape), np.uint8)
    (actions,) = session.run(None, {policy.input_names[0]: pictures})
    assert actions.tolist() == policy(torch.from_numpy(pictures)).tolist()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["agent.head_activation=tanh"], "since agent.head_hidden has no layers"),
        (["agent=sac", "agent.conv_hidden=null"], "agent.conv_hidden needs a size"),
        (["agent=ppo", "agent.critic_hidden=[8]", "agent.model.vf_share_layers=true"], "would do nothing"),
        (["agent.conv=[[8,3,1,full]]"], "'valid' or 'same'"),
    ],
)
def test_layers_that_cannot_be_had_are_refused(overrides, words):
    with pytest.raises(Refused, match=words):
        compose(overrides)


def test_several_parts_need_the_layer_that_joins_them(tmp_path):
    with pytest.raises(Refused, match="since that layer joins the"):
        Trainer(tmp_path, "agent=dqn", *spaced("nested", "discrete"), "agent.conv_hidden=null")
