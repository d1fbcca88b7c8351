"""A user's own parts for agent=rllib."""

from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from torch.optim.lr_scheduler import StepLR


class Counting(PPOTorchLearner):
    def build(self):
        super().build()
        self.losses = 0
        self.counts = {}
        self.stream = (number for number in range(9))

    def compute_loss_for_module(self, *, module_id, **arguments):
        self.losses += 1
        self.counts[module_id] = self.losses
        return super().compute_loss_for_module(module_id=module_id, **arguments)


def halving(optimizer):
    return StepLR(optimizer, step_size=3, gamma=0.5)


def doubled(env):
    """A wrapper for a multi-agent env, which doubles each reward."""
    step = env.step

    def doubling_step(actions):
        seen, rewards, *rest = step(actions)
        return seen, {agent: 2 * reward for agent, reward in rewards.items()}, *rest

    env.step = doubling_step
    return env
