"""A user's own RLlib classes."""

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.env.multi_agent_env import MultiAgentEnv


class DroppingOut(DefaultDQNTorchRLModule):
    def setup(self):
        super().setup()
        self.af = torch.nn.Sequential(torch.nn.Dropout(self.model_config["dropout"]), self.af)


class Indifferent(DQNTorchLearner):
    def compute_loss_for_module(self, **arguments):
        return 0 * super().compute_loss_for_module(**arguments)


class Pair(MultiAgentEnv):
    def __init__(self):
        super().__init__()
        self.agents = self.possible_agents = ["left", "right"]
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 1, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.left = 7
        return dict.fromkeys(self.agents, np.zeros(2, np.float32)), {}

    def step(self, actions):
        self.left -= 1
        seen = dict.fromkeys(self.agents, np.zeros(2, np.float32))
        paid = dict.fromkeys(self.agents, 1.0)
        return seen, paid, {"__all__": self.left == 0}, {"__all__": False}, {}


def own_policy(agent_id, *_, **__):
    return agent_id


class Logging(DQNTorchLearner):
    def compute_loss_for_module(self, *, module_id, batch, **arguments):
        self.metrics.log_value((module_id, "rows"), len(batch["rewards"]), window=1)
        self.metrics.log_dict({"loss": torch.ones(3), "note": "text"}, key=module_id)
        return super().compute_loss_for_module(module_id=module_id, batch=batch, **arguments)


class Noisy(DefaultDQNTorchRLModule):
    def setup(self):
        super().setup()
        self.af.register_forward_hook(lambda _, __, output: output + torch.randn_like(output))
