"""TD7's encoder, actor and critics. A state's embedding is the paper's zs, and a predicted one its zsa."""

import math

import torch
from torch import Tensor, nn

LEAST_NORM = 1e-8


class AvgL1Norm(nn.Module):
    """Divides each row by the mean of its absolute values."""

    def forward(self, rows: Tensor) -> Tensor:
        return rows / rows.abs().mean(dim=-1, keepdim=True).clamp(min=LEAST_NORM)


class Elu(nn.Module):
    """Gives what `nn.ELU` does, to within 1e-7. Its `expm1` would slow a whole update by a tenth."""

    def forward(self, rows: Tensor) -> Tensor:
        return torch.where(rows > 0, rows, rows.clamp(max=0).exp() - 1)


class JoinedLinear(nn.Module):
    """A linear layer over several inputs side by side, with initial weights like those of `nn.Linear`.

    Each input has a matrix of its own, so that an input which needs no gradient costs none.
    """

    def __init__(self, inputs: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(sum(inputs))
        self.weights = nn.ParameterList(torch.empty(outputs, size).uniform_(-bound, bound) for size in inputs)
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))

    def forward(self, *inputs: Tensor) -> Tensor:
        total: Tensor = self.bias
        for part, weight in zip(inputs, self.weights, strict=True):
            total = torch.addmm(total, part, weight.T)
        return total


class StateActionEncoder(nn.Module):
    """Predicts the next state's embedding from this state's and an action."""

    def __init__(self, actions: int, width: int, embedding: int) -> None:
        super().__init__()
        self.joined = JoinedLinear((embedding, actions), width)
        self.rest = _last_layers(Elu, width, embedding)

    def forward(self, embeddings: Tensor, actions: Tensor) -> Tensor:
        return self.rest(self.joined(embeddings, actions))


class Encoder(nn.Module):
    def __init__(self, states: int, actions: int, width: int, embedding: int) -> None:
        super().__init__()
        first = nn.Linear(states, width)
        self.state = nn.Sequential(first, *_last_layers(Elu, width, embedding), AvgL1Norm())
        self.state_action = StateActionEncoder(actions, width, embedding)


class Actor(nn.Module):
    def __init__(self, states: int, actions: int, width: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(states, width), AvgL1Norm())
        self.joined = JoinedLinear((width, embedding), width)
        self.rest = _last_layers(nn.ReLU, width, actions)

    def forward(self, states: Tensor, embeddings: Tensor) -> Tensor:
        return self.rest(self.joined(self.first(states), embeddings)).tanh()


class Critic(nn.Module):
    def __init__(self, states: int, actions: int, width: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(states + actions, width), AvgL1Norm())
        self.joined = JoinedLinear((width, embedding, embedding), width)
        self.rest = _last_layers(Elu, width, 1)

    def forward(self, pairs: Tensor, embeddings: Tensor, predicted: Tensor) -> Tensor:
        return self.rest(self.joined(self.first(pairs), embeddings, predicted))


class Critics(nn.Module):
    """Two critics, whose values are the columns of the result."""

    def __init__(self, states: int, actions: int, width: int, embedding: int) -> None:
        super().__init__()
        self.twins = nn.ModuleList(Critic(states, actions, width, embedding) for _ in range(2))

    def forward(self, states: Tensor, actions: Tensor, embeddings: Tensor, predicted: Tensor) -> Tensor:
        pairs = torch.cat([states, actions], dim=1)
        return torch.cat([critic(pairs, embeddings, predicted) for critic in self.twins], dim=1)


class Policy(nn.Module):
    """All that acting needs: a state encoder and an actor."""

    def __init__(self, encoder: nn.Module, actor: Actor) -> None:
        super().__init__()
        self.encoder = encoder
        self.actor = actor

    def forward(self, states: Tensor) -> Tensor:
        return self.actor(states, self.encoder(states))


def _last_layers(activation: type[nn.Module], width: int, outputs: int) -> nn.Sequential:
    """Returns the two last layers, which every network has."""
    return nn.Sequential(activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs))
