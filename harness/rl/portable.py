"""A policy with all of its preprocessing, as one torch module: from an env's observations to its actions."""

import torch

from harness.envs.spec import Interface, Part, Spec
from harness.rl.agent import Agent
from harness.rl.features import VECTOR
from harness.rl.moments import CLIP


class Portable(torch.nn.Module):
    """Takes each part of the observation with a batch axis, and then a stack axis if frames are stacked."""

    def __init__(self, agent: Agent, spec: Spec, interface: Interface, frame_stack: int) -> None:
        super().__init__()
        self.networks, self._greedy = torch.nn.ModuleList(agent.modules()), agent.greedy
        self._spec, self._interface, self._frame_stack = spec, interface, frame_stack
        self._moments = (
            [torch.tensor(each) for each in agent.features.moments.as_affine()]
            if agent.features.moments
            else []
        )
        self.input_names = [".".join(["observation", *map(str, path)]) for path in interface.paths.values()]
        self.eval()

    def examples(self) -> tuple[torch.Tensor, ...]:
        lead = (2, self._frame_stack) if self._frame_stack > 1 else (2,)
        parts = self._spec.observation.values()
        return tuple(torch.zeros(*lead, *part.shape, dtype=getattr(torch, part.dtype)) for part in parts)

    def forward(self, *parts: torch.Tensor) -> torch.Tensor:
        inputs: dict[str, torch.Tensor] = {}
        columns = []
        for (name, part), given in zip(self._spec.observation.items(), parts, strict=True):
            if part.image:
                planes = given.float().reshape(given.shape[0], -1, *part.image[1:])
                inputs[f"image{len(inputs)}"] = planes.permute(0, 2, 3, 1, 4).flatten(3) * part.scale
            else:
                columns.append(self._columns(given, part, self._interface.starts[name]))
        if columns:
            vector = torch.cat(columns, dim=1)
            if self._moments:
                vector = ((vector - self._moments[0]) * self._moments[1]).clamp(-CLIP, CLIP)
            inputs[VECTOR] = vector
        return self._to_env(self._greedy(inputs if len(inputs) > 1 else next(iter(inputs.values()))))

    def _columns(self, given: torch.Tensor, part: Part, starts: list[int]) -> torch.Tensor:
        if not part.categories:
            return given.float().reshape(given.shape[0], -1) * part.scale
        entries = given.reshape(given.shape[0], self._frame_stack, -1)
        one_hots = [
            entries[:, :, place, None] == torch.arange(start, start + count)
            for place, (start, count) in enumerate(zip(starts, part.categories, strict=True))
        ]
        return torch.cat([each.float() for each in one_hots], dim=2).flatten(1)

    def _to_env(self, actions: torch.Tensor) -> torch.Tensor:
        wanted, dtype = self._interface, getattr(torch, self._interface.action_dtype)
        flat = actions.reshape(actions.shape[0], -1)
        flat = flat * torch.tensor(wanted.scale).to(flat.dtype) + torch.tensor(wanted.offset).to(flat.dtype)
        if self._spec.actions.kind == "continuous":
            flat = flat if dtype.is_floating_point else flat.round()
            flat = flat.maximum(torch.tensor(wanted.low)).minimum(torch.tensor(wanted.high))
        return flat.to(dtype).reshape(actions.shape[0], *wanted.action_shape)
