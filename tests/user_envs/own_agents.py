"""A user's own agents and callbacks."""

import numpy as np
import torch
from torch import nn

from harness import rl
from harness.agents import Dqn


class Reinforce(rl.Agent):
    """It draws on the global streams, keeps a counter, and stores a column."""

    class Settings(rl.Settings):
        lr: float = 0.03
        rollout: int = 40

    ACTION_KINDS = ("discrete",)
    columns = {"log_prob": rl.Column()}

    def __init__(self, setup):
        super().__init__(setup)
        size = int(np.prod(self.features.shape))
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(size, 8), nn.Dropout(0.1), nn.Linear(8, self.actions.choices[0])
        )
        self.bias = nn.Parameter(torch.zeros(self.actions.choices[0]))
        self.optimizer = torch.optim.Adam([*self.net.parameters(), self.bias], self.settings.lr)
        self.capacity = self.settings.rollout
        self.updates = 0

    def policy(self, observations):
        return torch.distributions.Categorical(logits=self.net(self.features(observations)) + self.bias)

    def explore(self, observations, step):
        policy = self.policy(observations)
        actions = policy.sample()
        return actions, {"log_prob": policy.log_prob(actions)}

    def greedy(self, inputs):
        return (self.net(inputs) + self.bias).argmax(dim=1)

    def learn(self, replay, steps):
        if steps[-1] % self.capacity == 0:
            batch = replay.latest(self.capacity)
            self.updates += 1
            log_prob = self.policy(batch.observations).log_prob(torch.tensor(batch.actions))
            ratio = (log_prob - torch.tensor(batch.columns["log_prob"])).exp()
            loss = -(ratio * torch.tensor(batch.rewards - 0.5)).mean() * (
                1 + np.random.random() / self.updates
            )
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            yield {"loss": loss, "updates": self.updates}


class KeepsItsPolicyElsewhere(Reinforce):
    def __init__(self, setup):
        super().__init__(setup)
        self.shifts = {"all": torch.zeros(2)}
        self.leave_out("shifts")

    def learn(self, replay, steps):
        self.shifts["all"] += torch.tensor([100.0, 0.0])
        return super().learn(replay, steps)

    def greedy(self, inputs):
        return (self.net(inputs) * 0 + self.shifts["all"] + torch.tensor([0.0, 1.0])).argmax(dim=1)


class Shifted(Reinforce):
    def __init__(self, setup):
        super().__init__(setup)
        self.shift = torch.zeros(2)
        self.scratch = torch.zeros(9)

    def scores(self, inputs):
        return self.net(inputs) + self.shift

    def greedy(self, inputs):
        return self.scores(inputs).argmax(dim=1)


class Misnamed(rl.Callback):
    def on_episode_end(self, episode):
        pass


class BadGreedy(Reinforce):
    def greedy(self, inputs):
        print("about to act")
        return self.net(inputs[:, :0])


class Counting(rl.Callback):
    def __init__(self, until=None):
        self.until = until
        self.calls = dict.fromkeys(["step", "episode", "update", "evaluation"], 0)

    def on_step(self, transition):
        self.calls["step"] += len(transition.rewards)

    def on_episode(self, episode):
        self.calls["episode"] += 1
        if self.calls["episode"] == self.until:
            self.run.finish("Enough episodes.")

    def on_update(self, metrics):
        self.calls["update"] += 1

    def on_evaluation(self, evaluation):
        self.calls["evaluation"] += 1
        self.run.log(longest=max(evaluation.lengths))

    def on_end(self):
        self.run.log({f"{name}s": count for name, count in self.calls.items()})


class HookedDqn(Dqn):
    def __init__(self, setup):
        super().__init__(setup)
        self.module.af.register_forward_hook(lambda *seen: 2 * seen[-1])


def first_layer(agent):
    """Returns the first layer's weights. For SAC they are a critic's, which RLlib's pass unfreezes."""
    return next(each for name, each in agent.module.named_parameters() if not name.startswith("pi"))


class Meddling(rl.Callback):
    """It freezes a layer for steps 20 to 40, and halves all weights at step 30."""

    def __init__(self, in_place):
        self.in_place = in_place

    def on_step(self, transition):
        if self.run.step in (20, 40):
            first_layer(self.agent).requires_grad_(self.run.step == 40)
        if self.run.step == 30:
            for each in self.agent.module.parameters():
                each.data = each.data.mul_(0.5) if self.in_place else each.data * 0.5
        self.run.log(layer=first_layer(self.agent).double().sum())


class Hooking(rl.Callback):
    def on_start(self):
        self.agent.module.af.register_forward_hook(lambda *seen: 2 * seen[-1])


class Branching(rl.Callback):
    """From step 16 on, the network branches on a value, which no program can."""

    def on_start(self):
        self.is_on = getattr(self, "is_on", False)
        self.agent.module.af.register_forward_hook(self.hook)

    def hook(self, _, __, output):
        return output / 2 if self.is_on and output.sum() > 0 else output

    def on_step(self, transition):
        self.is_on = self.run.step >= 16


class FrozenDqn(Dqn):
    def __init__(self, setup):
        super().__init__(setup)
        self.module.requires_grad_(False)


class Counter(rl.Agent):
    """Its state counts an episode's steps."""

    recurrent_size = 1
    columns = {"age": rl.Column()}

    def greedy(self, inputs, mask, state):
        return mask.float().argmax(dim=1), state + 1

    def explore(self, observations, step):
        age = self.recurrent_state[:, 0]
        actions, self.recurrent_state = self.greedy(
            None, self.features.mask(observations), self.recurrent_state
        )
        return actions, {"age": age}

    def learn(self, replay, steps):
        return ()
