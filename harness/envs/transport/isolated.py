"""A host that gives each env a process of its own, for envs that would share one simulator in one process."""

from typing import Any

import numpy as np

from harness.config.schema import Config
from harness.envs.host import EnvHost
from harness.envs.outcomes import Outcome, Outcomes
from harness.envs.transport.children import Child


class IsolatedHost(EnvHost):
    """A run's only training env has this very process, which spares each of its steps a round trip.

    Under a script it gets a child too, since the script may make a copy of its own.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._children: dict[int, Child] = {}
        self._single = config.but(env={"isolate": False})
        is_alone = config.train.total_envs == 1 and not config.agent.own_loop
        self._first = EnvHost(self._single) if is_alone else None

    def describe(self, slot: int, host: int = 0) -> Any:
        return self._call("describe", slot, host)

    def judge_goals(self, slot: int, achieved: np.ndarray, desired: np.ndarray) -> Any:
        return self._call("judge_goals", slot, achieved, desired)

    def find_mask(self, slot: int, host: int = 0) -> None:
        self._call("find_mask", slot, host)

    def restore_found(self, slot: int, found: bytes) -> Any:
        return self._call("restore_found", slot, found)

    def end_episode(self, slot: int) -> Any:
        return self._call("end_episode", slot)

    def save_episode(self, slot: int, max_bytes: int) -> Any:
        return self._call("save_episode", slot, max_bytes)

    def load_episode(self, slot: int, content: bytes) -> Any:
        return self._call("load_episode", slot, content)

    def call(self, slot: int, packed: bytes) -> Any:
        return self._call("call", slot, packed)

    def send_whole_info(self, slot: int) -> None:
        self._call("send_whole_info", slot)

    def open_camera(self, slot: int) -> Any:
        return self._call("open_camera", slot)

    def render(self, slot: int) -> Any:
        return self._call("render", slot)

    def reset(self, slot: int, seed: int, carry: Any) -> Any:
        return self._call("reset", slot, seed, carry)

    def step(self, slot: int, action: np.ndarray) -> Outcome:
        return Outcome(*self._call("step", slot, action))

    def step_many(self, slots: np.ndarray, actions: np.ndarray) -> Outcomes:
        if self._first and slots.tolist() == [0]:
            return self._first.step_many(slots, actions)
        for slot, action in zip(slots.tolist(), actions, strict=True):
            self._children[slot].request("step", slot, action)
        return Outcomes.of([Outcome(*self._children[slot].result()) for slot in slots.tolist()])

    def holder_of_only_env(self) -> EnvHost:
        assert self._first
        return self._first

    def drop(self, slot: int) -> None:
        if self._first and slot == 0:
            self._first.drop(slot)
        elif slot in self._children:
            self._children.pop(slot).close()

    def close(self) -> None:
        for slot in list(self._children):
            self.drop(slot)
        if self._first:
            self._first.close()

    def _call(self, method: str, slot: int, *arguments: Any) -> Any:
        if self._first and slot == 0:
            return getattr(self._first, method)(slot, *arguments)
        if slot not in self._children:
            self._children[slot] = Child(self._single)
        self._children[slot].request(method, slot, *arguments)
        return self._children[slot].result()
