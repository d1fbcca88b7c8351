"""Users' modules and learners that differ from the default ones in their names, distributions or state."""

import random
import threading

import numpy as np
import torch
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.distribution.torch.torch_distribution import TorchDiagGaussian, TorchSquashedGaussian
from ray.rllib.core.learner.utils import make_target_network


class Aiming(DefaultDQNTorchRLModule):
    """`target_position` is trained, and `slow_position` is its target network."""

    def setup(self):
        super().setup()
        self.target_position = torch.nn.Linear(4, 4)
        self.slow_position = make_target_network(self.target_position)

    def get_target_network_pairs(self):
        return [*super().get_target_network_pairs(), (self.target_position, self.slow_position)]

    def compute_q_values(self, batch):
        return super().compute_q_values({"obs": self.target_position(batch["obs"])})


class Jittery(DefaultDQNTorchRLModule):
    """It starts from weights that Python's global stream gives."""

    def setup(self):
        super().setup()
        next(self.af.parameters()).detach().add_(random.random())


class Offset:
    """Its mean is 2 higher than its logits say, and its deviation is a tenth."""

    @classmethod
    def from_logits(cls, logits, **_):
        mean, log_deviation = logits.chunk(2, dim=-1)
        return cls(mean + 2, log_deviation.exp() / 10)


class OffsetPpo(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.action_dist_cls = type("Gaussian", (Offset, TorchDiagGaussian), {})


class OffsetSac(DefaultSACTorchRLModule):
    def setup(self):
        super().setup()
        self.action_dist_cls = type("Squashed", (Offset, TorchSquashedGaussian), {})


class PlainPpo(DefaultPPOTorchRLModule):
    pass


class Fading(PPOTorchLearner):
    """Its penalty fades with a counter."""

    calls = 0

    def compute_loss_for_module(self, *, fwd_out, **arguments):
        self.calls += 1
        penalty = fwd_out["action_dist_inputs"].square().mean() / self.calls
        return super().compute_loss_for_module(fwd_out=fwd_out, **arguments) + penalty


class Warming(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = [0.1]

    def forward(self, values):
        if self.training:
            self.gains.append(self.gains[-1] + 0.01)
        return values * self.gains[-1]


class Changing(DefaultDQNTorchRLModule):
    """Training changes an attribute of its own, one of its own layer's, and one of torch's."""

    def setup(self):
        super().setup()
        self.af = torch.nn.Sequential(torch.nn.Dropout(0.5), self.af, Warming())
        self.centre = torch.zeros(4)

    def compute_q_values(self, batch):
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * batch["obs"].mean(dim=0)
            self.af[0].p *= 0.99
        return super().compute_q_values({"obs": batch["obs"] - self.centre})


class Cluttered(DQNTorchLearner):
    """Beside a counter, it holds a lock, and a network that it makes during training."""

    def build(self):
        super().build()
        self.lock = threading.Lock()
        self.ones = torch.ones(1).expand(3)
        self.calls = 0
        self.first = self.latest = torch.nn.Linear(1, 1)

    def compute_loss_for_module(self, **arguments):
        self.calls += 1
        self.latest = torch.nn.Linear(1, 1)
        self.late = {"stream": np.random.default_rng(0)}
        return super().compute_loss_for_module(**arguments)


class Drawing(DQNTorchLearner):
    def compute_loss_for_module(self, **arguments):
        np.random.random()
        return super().compute_loss_for_module(**arguments)
