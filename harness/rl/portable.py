"""A trained policy as one torch module, from the raw env's observations to the raw env's actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.envs.spec import MASK, ActionPart, Interface, Spec
from harness.envs.wrapping.conversions import Node, Path, Wrappers
from harness.rl import conversions
from harness.rl.agent import Agent
from harness.rl.features import CLIP, VECTOR, Inputs

STATE = "state"


class Portable(torch.nn.Module):
    """Takes each array of the observation with a batch axis, and then a stack axis if frames are stacked.

    Then come any mask and any state. It gives each part of the action, and then any next state. The state
    holds a recurrent agent's own, followed by what the env's wrappers remember.
    """

    def __init__(
        self, agent: Agent, spec: Spec, interface: Interface, frame_stack: int, statistics: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.networks = torch.nn.ModuleList(agent.modules())
        self.spec = spec
        self.interface = interface
        self.frame_stack = frame_stack
        self.wrappers = interface.wrappers or Wrappers()
        self._decide = agent.decide
        self._recurrent_size = agent.recurrent_size
        self._scales = agent.features.scales
        moments = agent.features.moments
        self._moments = [torch.tensor(each) for each in moments.as_affine()] if moments else []
        self.converter = conversions.ObservationConverter(self._nodes(), statistics)
        self._action_steps = list(map(conversions.action_converter, self.wrappers.actions))
        self.state_size = agent.recurrent_size + self.converter.memory_size

        self.action_paths: list[Path] = [each.path for each in interface.nested] or [[]]
        self.action_names = [_dotted("action", path) for path in self.action_paths]
        self.input_names = [_dotted("observation", path) for path in self.converter.raw]
        self.output_names = list(self.action_names)
        if MASK in spec.observation:
            self.input_names.append(MASK)
        if self.state_size:
            self.input_names.append(STATE)
            self.output_names.append("next_state")
        self.eval()

    def examples(self) -> tuple[Tensor, ...]:
        """Gives inputs to trace it with."""
        lead = (2, self.frame_stack) if self.frame_stack > 1 else (2,)
        found = [
            torch.zeros(*lead, *node.shape, dtype=getattr(torch, node.dtype))
            for node in self.converter.raw.values()
        ]
        if MASK in self.spec.observation:
            found.append(torch.zeros(2, *self.spec.observation[MASK].shape, dtype=torch.bool))
        if self.state_size:
            found.append(torch.zeros(2, self.state_size))
        return tuple(found)

    def forward(self, *given: Tensor) -> Any:
        """Gives one tensor, or a tuple if there are several outputs."""
        parts, memory = self.observe(given)
        outputs = self.respond(parts, memory, given)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def respond(
        self, parts: Mapping[str, Tensor], memory: Tensor | None, given: Sequence[Tensor]
    ) -> list[Tensor]:
        """Gives all the outputs, from what `observe` made of these inputs."""
        outputs, state = self.act(self.network_inputs(parts), given)
        states = [each for each in (state, memory) if each is not None]
        if states:
            outputs.append(torch.cat(states, dim=1))
        return outputs

    def observe(self, given: Sequence[Tensor]) -> tuple[dict[str, Tensor], Tensor | None]:
        """Gives the observation in the agent's form, as floats, and the wrappers' next memory."""
        raw = dict(zip(self.converter.raw, given, strict=False))
        memory = given[-1][:, self._recurrent_size :] if self.converter.memory_size else None
        if self.frame_stack > 1 and memory is not None:
            raw = {path: stack[:, -1] for path, stack in raw.items()}
        elif self.frame_stack > 1:
            raw = {path: stack.flatten(0, 1) for path, stack in raw.items()}
        converted, memory = self.converter(raw, memory)
        parts = {}
        for name, part in self.spec.inputs.items():
            values = converted[name].reshape(-1, self.frame_stack, *part.shape).float()
            limits = self.interface.limits.get(name)
            if limits:
                values = values.clamp(*limits)
            zeroed = self.interface.zeroed.get(name)
            if zeroed:
                values = values.where(torch.tensor([at not in zeroed for at in range(part.shape[0])]), 0)
            starts = self.interface.starts[name]
            if part.categories and any(starts):
                values = values - torch.tensor(starts, dtype=torch.float32).reshape(part.shape)
            parts[name] = values
        return parts, memory

    def network_inputs(self, parts: Mapping[str, Tensor]) -> Inputs:
        """Does what the agent's `features` do."""
        inputs: dict[str, Tensor] = {}
        columns = []
        for name, part in self.spec.inputs.items():
            values = parts[name]
            if part.categories:
                entries = values.reshape(-1, self.frame_stack, len(part.categories))
                values = conversions.one_hot(entries, [0] * len(part.categories), list(part.categories))
            elif name in self._scales:
                scale = self._scales[name]
                values = (values - scale.offset) * scale.factor
            else:
                values = values * part.scale
            if part.image:
                planes = values.reshape(-1, self.frame_stack * part.image[0], *part.image[1:])
                inputs[f"image{len(inputs)}"] = planes.permute(0, 2, 3, 1, 4).flatten(3)
            else:
                columns.append(values.flatten(1))
        if columns:
            vector = torch.cat(columns, dim=1)
            if self._moments:
                vector = ((vector - self._moments[0]) * self._moments[1]).clamp(-CLIP, CLIP)
            inputs[VECTOR] = vector
        return inputs if len(inputs) > 1 else next(iter(inputs.values()))

    def act(self, inputs: Inputs, given: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Gives each part of the raw env's action, and a recurrent agent's next state."""
        mask = given[len(self.converter.raw)] if MASK in self.spec.observation else None
        state = given[-1][:, : self._recurrent_size] if self._recurrent_size else None
        actions, state = self._decide(inputs, mask, state)
        return self.for_env(actions), state

    def for_env(self, actions: Tensor) -> list[Tensor]:
        """Turns the agent's actions into each part of the raw env's."""
        flat = actions.reshape(actions.shape[0], -1)
        nested = self.interface.nested
        if nested:
            return [
                _in_env_units(flat[:, each.first : each.first + len(each.scale)], each, each.is_continuous)
                for each in nested
            ]
        actions = _in_env_units(flat, self.interface, self.spec.actions.kind == "continuous")
        for convert in self._action_steps:
            actions = convert(actions)
        return [actions]

    def _nodes(self) -> dict[str, Node]:
        """Says how each part of the agent's observation comes from the raw env's."""
        nodes = self.wrappers.observation or {
            name: Node(kind="raw", shape=part.shape, dtype=part.dtype, path=self.interface.paths[name])
            for name, part in self.spec.inputs.items()
        }
        if self.frame_stack == 1 or not conversions.remembers(nodes):
            return nodes
        # Such wrappers take one frame at a time, so the state also holds the stack of what they gave.
        return {
            name: Node(kind="stack", shape=(self.frame_stack, *node.shape), dtype=node.dtype, inputs=[node])
            for name, node in nodes.items()
        }


def _dotted(name: str, path: Sequence[Any]) -> str:
    return ".".join([name, *map(str, path)])


def _in_env_units(flat: Tensor, wanted: ActionPart, is_continuous: bool) -> Tensor:
    dtype = getattr(torch, wanted.action_dtype)
    flat = flat * torch.tensor(wanted.scale).to(flat.dtype) + torch.tensor(wanted.offset).to(flat.dtype)
    if is_continuous:
        flat = flat if dtype.is_floating_point else flat.round()
        flat = flat.maximum(torch.tensor(wanted.low)).minimum(torch.tensor(wanted.high))
    return flat.to(dtype).reshape(flat.shape[0], *wanted.action_shape)
