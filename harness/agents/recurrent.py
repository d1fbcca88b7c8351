"""An LSTM or a GRU after each of PPO's encoders. The heads see both its output and its input.

A batch has plain rows, each with the state that it was played in. Rows that have the same number in
`sequences` follow one another in an episode, and then only the first one's state is used.
"""

from typing import Any

import torch
from ray.rllib.core.models.base import ACTOR, CRITIC, ENCODER_OUT


class Memory(torch.nn.Module):
    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.is_lstm = kind == "lstm"
        cell_class = torch.nn.LSTM if self.is_lstm else torch.nn.GRU
        self.cells = cell_class(inputs, size)
        self.state_size = 2 * size if self.is_lstm else size  # An LSTM's has its output, and then its cell.

    def step(self, inputs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes one step in each row. Returns the output and the next state."""
        cells: Any = self.cells
        weights = cells.weight_ih_l0, cells.weight_hh_l0, cells.bias_ih_l0, cells.bias_hh_l0
        if not self.is_lstm:
            output = torch.gru_cell(inputs, state, *weights)
            return output, output
        output, cell = torch.lstm_cell(inputs, state.chunk(2, dim=1), *weights)
        return output, torch.cat([output, cell], dim=1)

    def unroll(self, inputs: torch.Tensor, states: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
        """Runs each sequence from the state of its first row. Returns the output of each row."""
        _, sequence, lengths = sequences.unique_consecutive(return_inverse=True, return_counts=True)
        first_rows = lengths.cumsum(0) - lengths
        time = torch.arange(len(inputs), device=inputs.device) - first_rows[sequence]
        padded = inputs.new_zeros(int(lengths.max()), len(lengths), inputs.shape[1])
        padded = padded.index_put((time, sequence), inputs)
        first_state: Any = states[first_rows][None]
        if self.is_lstm:
            first_state = tuple(each.contiguous() for each in first_state.chunk(2, dim=2))
        outputs, _ = self.cells(padded, first_state)
        return outputs[time, sequence]


class Recurrent(torch.nn.Module):
    """PPO's encoder with memory. A state has the actor's part, and then any of a separate critic."""

    def __init__(self, configs: list[Any], kind: str, size: int) -> None:
        """`configs` has that of the actor's encoder, and then that of any separate critic's."""
        super().__init__()
        self.encoders = torch.nn.ModuleList(config.build(framework="torch") for config in configs)
        memories = [Memory(kind, config.output_dims[0], size) for config in configs]
        self.memories = torch.nn.ModuleList(memories)
        self.actor_size = memories[0].state_size
        self.critic_size = sum(memory.state_size for memory in memories[1:])

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Encodes a batch. Given only the actor's part of a state, it runs only the actor."""
        outputs = []
        next_states = []
        memories: Any = self.memories
        states = batch["state_in"].split(self.actor_size, dim=1)
        for encoder, memory, state in zip(self.encoders, memories, states, strict=False):
            encoded = encoder({"obs": batch["obs"]})[ENCODER_OUT]
            if "sequences" in batch:
                remembered = memory.unroll(encoded, state, batch["sequences"])
            else:
                remembered, state = memory.step(encoded, state)
                next_states.append(state)
            outputs.append(torch.cat([encoded, remembered], dim=1))
        found: dict[str, Any] = {ENCODER_OUT: {ACTOR: outputs[0], CRITIC: outputs[-1]}}
        if next_states:
            found["state_out"] = torch.cat(next_states, dim=1)
        return found
