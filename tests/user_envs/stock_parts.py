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
