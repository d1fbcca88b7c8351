"""An LSTM or a GRU after each of PPO's encoders. The heads see both its output and its input.

A batch has plain rows, each with the state that it was played in. Rows that have the same number in
`sequences` follow one another in an episode, and then only the first one's state is used.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from ray.rllib.core.models.base import ACTOR, CRITIC, ENCODER_OUT
from torch.nn.functional import linear

from harness.compiler.primitives import is_tracing


class Lanes(NamedTuple):
    """A batch's sequences, laid end to end in lanes of one length, since a program needs fixed shapes."""

    rows: torch.Tensor  # by time and lane, the batch's row. What a lane does after its last is not used.
    begins: torch.Tensor  # by time and lane, whether a sequence begins there
    places: torch.Tensor  # for each of the batch's rows, its place among all those


def pack(sequences: torch.Tensor, most_steps: int) -> Lanes:
    """Puts each sequence into the first lane that has room, the longest first.

    No two lanes are then half empty, so twice the fewest lanes always do. Mostly a few more than those do.
    """
    numbers = sequences.numpy(force=True)
    is_first = np.concatenate([[True], numbers[1:] != numbers[:-1]])
    first_rows = np.flatnonzero(is_first)
    lengths = np.diff(first_rows, append=len(numbers))
    steps = max(min(most_steps, len(numbers)), int(lengths.max()))
    fewest = -(-len(numbers) // steps)
    filled = np.zeros(2 * fewest, np.int64)
    lanes = np.empty_like(lengths)
    starts = np.empty_like(lengths)
    for sequence in np.argsort(-lengths, kind="stable"):
        lane = (filled <= steps - lengths[sequence]).argmax()
        lanes[sequence] = lane
        starts[sequence] = filled[lane]
        filled[lane] += lengths[sequence]
    usual = fewest + 1 + fewest // 8
    count = usual if lanes.max() < usual else 2 * fewest
    times = np.arange(len(numbers)) + np.repeat(starts - first_rows, lengths)
    places = times * count + np.repeat(lanes, lengths)
    rows = np.zeros((steps, count), np.int64)
    begins = np.ones((steps, count), bool)
    rows.flat[places] = np.arange(len(numbers))
    begins.flat[places] = is_first
    return Lanes(*map(torch.from_numpy, (rows, begins, places)))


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

    def unroll_lanes(self, inputs: torch.Tensor, states: torch.Tensor, lanes: Lanes) -> torch.Tensor:
        """Gives what `unroll` does. Torch's own layers cannot take a new state in the middle of a lane."""
        cells: Any = self.cells
        from_inputs = linear(inputs[lanes.rows], cells.weight_ih_l0, cells.bias_ih_l0)
        stored = states[lanes.rows].split(cells.hidden_size, dim=2)
        state = [each[0] for each in stored]
        outputs = []
        for time, gates in enumerate(from_inputs):
            begins = lanes.begins[time, :, None]
            state = [new[time].where(begins, old) for new, old in zip(stored, state, strict=True)]
            from_state = linear(state[0], cells.weight_hh_l0, cells.bias_hh_l0)
            state = _lstm(gates + from_state, state[1]) if self.is_lstm else _gru(gates, from_state, state[0])
            outputs.append(state[0])
        return torch.cat(outputs)[lanes.places]


def _lstm(gates: torch.Tensor, cell: torch.Tensor) -> list[torch.Tensor]:
    """Returns the output and the next cell."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _gru(from_inputs: torch.Tensor, from_state: torch.Tensor, state: torch.Tensor) -> list[torch.Tensor]:
    """Returns the next state, which is also the output."""
    reset_gate, update_gate, candidate = from_inputs.chunk(3, dim=1)
    state_reset, state_update, state_candidate = from_state.chunk(3, dim=1)
    candidate = (candidate + (reset_gate + state_reset).sigmoid() * state_candidate).tanh()
    return [candidate + (update_gate + state_update).sigmoid() * (state - candidate)]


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
            if "lanes" in batch and is_tracing():
                remembered = memory.unroll_lanes(encoded, state, batch["lanes"])
            elif "sequences" in batch:
                remembered = memory.unroll(encoded, state, batch["sequences"])
            else:
                remembered, state = memory.step(encoded, state)
                next_states.append(state)
            outputs.append(torch.cat([encoded, remembered], dim=1))
        found: dict[str, Any] = {ENCODER_OUT: {ACTOR: outputs[0], CRITIC: outputs[-1]}}
        if next_states:
            found["state_out"] = torch.cat(next_states, dim=1)
        return found
