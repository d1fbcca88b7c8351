"""A program that takes observations all the way to the actor's outputs or to choices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.agents.updates.graph import Graph, ObservationNodes
from harness.envs.spec import MASK, Actions
from harness.kernels import draws
from harness.kernels.program import Memory
from harness.kernels.threads import Pool
from harness.replay.observations import Observation
from harness.rl.features import CLIP, Features


class Actor:
    """Acts in one call of C, for observations that are one vector. Its result holds until the next call."""

    def __init__(
        self,
        features: Features,
        envs: int,
        build_outputs: Callable[[Graph, ObservationNodes], np.ndarray],
        pool: Pool,
    ) -> None:
        graph = Graph(envs, Memory())
        observation = graph.observation("obs", features.shapes)
        (node,) = observation.values()
        if features.moments:
            graph.add("standardize", node.values, *features.moments.as_affine(), *node.values.shape, CLIP)
        self._result = build_outputs(graph, observation)
        self._graph = graph
        self._pool = pool
        self._features = features
        self._part = features.unscaled_part
        self._vector = node.values
        if self._part:
            self._vector = node.values.reshape(envs, *features.stack_shape(self._part))
        self._mask: Any = None

    def choose(self, actions: Actions, rng: np.random.Generator | None, *, has_masks: bool) -> None:
        """Makes the result the choices with the highest outputs, or with `rng` draws from their softmax."""
        graph = self._graph
        scores = self._result
        if has_masks:
            graph.forbid(scores, MASK)
            _, _, self._mask = graph.inputs[-1]
        self._result = graph.empty(graph.rows, *actions.shape, dtype=np.int64)
        noise = (draws.gumbel_address(), draws.address_of(rng)) if rng else (None, None)
        choices = np.array(actions.choices, np.int64)
        graph.add("choose", scores, choices, graph.rows, len(choices), *noise, self._result)

    def __call__(self, observations: Observation) -> np.ndarray:
        if self._part:
            self._vector[...] = observations[self._part]
        else:
            self._vector[...] = self._features.measured_vector(observations)
        if self._mask is not None:
            self._mask[...] = observations[MASK][:, -1]
        self._pool.run(self._graph)
        return self._result
