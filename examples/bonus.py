"""PPO with a learned exploration bonus: the error of a network that learns to imitate a random one.

python -m harness agent=custom agent.target=bonus:CuriousPpo env.code=examples env=cartpole
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from harness import rl
from harness.agents import Ppo


def embedding(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 16))


class CuriousPpo(Ppo):
    class Settings(Ppo.Settings):
        bonus: float = 1.0
        predictor_lr: float = 1e-3

    settings: Settings
    columns = {"bonus": rl.Column()}  # noqa: RUF012

    def __init__(self, setup: rl.Setup) -> None:
        super().__init__(setup)
        size = int(np.prod(self.features.shape))
        self.fixed = embedding(size).to(self.device)
        self.predictor = embedding(size).to(self.device)
        self.predictor_optimizer = torch.optim.Adam(self.predictor.parameters(), self.settings.predictor_lr)

    def novelty(self, observations: rl.Observation) -> torch.Tensor:
        inputs = self.features(observations)
        return (self.predictor(inputs) - self.fixed(inputs).detach()).square().mean(dim=1)

    def rewards(self, transition: rl.Transition) -> np.ndarray:
        """Adds the bonus, which only learning sees. Reported returns stay the env's own."""
        with torch.no_grad():
            bonus = self.settings.bonus * self.novelty(transition.next_observations).numpy(force=True)
        transition.columns["bonus"] = bonus
        return transition.rewards + bonus

    def learn(self, replay: rl.Replay, steps: range) -> Iterator[rl.Metrics]:
        for metrics in super().learn(replay, steps):
            if metrics:  # After each of PPO's updates. An empty dict is only a sign of life.
                batch = replay.sample(self.settings.batch_size)
                loss = self.novelty(batch.next_observations).mean()
                self.predictor_optimizer.zero_grad()
                loss.backward()
                self.predictor_optimizer.step()
                metrics |= {"predictor_loss": loss.item(), "bonus": batch.columns["bonus"].mean()}
            yield metrics
