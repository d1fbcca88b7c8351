"""All of a model's state but its policy's weights, with that of its wrappers and callbacks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from stable_baselines3.common.callbacks import EvalCallback

from harness.job import foreign
from harness.job.packing import Packer
from harness.job.status import Status
from harness.sb3 import buffers, older_state
from harness.sb3.evaluation_envs import EvaluationEnv, is_env
from harness.sb3.log_files import LogFiles
from harness.sb3.parts import LAST_OBSERVATIONS, Part, callbacks_in, wrappers_of
from harness.sb3.vec_env import RunEnvs
from harness.util import seeds
from harness.util.trees import State
from harness.worker.protocol.heartbeat import Heartbeat

OTHER_PARTS = (
    "After a restart, sb3.learn() was given other callbacks or wrappers than before, so those begin anew."
)


class SavedModel:
    """The model's state, as one object that may be tracked once `find_parts` has been called."""

    def __init__(
        self, model: Any, callbacks: list[Any], status: Status, seed: int, heartbeat: Heartbeat
    ) -> None:
        self.model = model
        self.callbacks = callbacks
        self._status = status
        self._seed = seed
        self._heartbeat = heartbeat
        self._has_history = True
        self._parts: dict[str, Part] = {}
        self._envs: list[EvaluationEnv] = []

    def find_parts(self) -> None:
        """Finds the objects with state. The callbacks must have started, since they may make some then."""
        model = self.model
        parts = [Part(model, self._saved_elsewhere()), *map(Part, wrappers_of(model.get_env()))]
        if buffers.buffer_of(model) is not None:
            self._buffer_part = Part(model.replay_buffer, (*buffers.ROWS, buffers.INFOS))
        training = {id(each) for each in (*wrappers_of(model.get_env()), model.get_env().unwrapped)}
        for callback in callbacks_in(self.callbacks):
            parts.append(Part(callback))
            for name, value in vars(callback).items():
                is_evaluated_on = isinstance(callback, EvalCallback) and name == "eval_env"
                is_trained_on = id(value) in training
                if is_env(value) and (not is_trained_on or (is_evaluated_on and self._has_the_runs_envs)):
                    path = f"{type(callback).__name__}.{name}"
                    seed = seeds.derive(self._seed, seeds.Stream.EVALUATION, len(self._envs))
                    self._envs.append(EvaluationEnv(value, path, seed, self._status, self._heartbeat))
        parts += [part for env in self._envs for part in env.parts]
        self._parts = _by_name(parts)
        self._files = LogFiles(model.logger, [part.owner for part in parts])

    def before_turn(self) -> None:
        for env in self._envs:
            env.before_turn()

    @contextmanager
    def without_history(self) -> Iterator[None]:
        """Leaves out of the state what grows with training: the replay buffer and the log files."""
        self._has_history = False
        try:
            yield
        finally:
            self._has_history = True

    def state_dict(self) -> State:
        state: State = {"torch": self._torch_objects(), "actions": self.model.action_space.np_random}
        state["attributes"] = {name: self._captured(part) for name, part in self._parts.items()}
        state["simulators"] = [env.simulator_states() for env in self._envs]
        if not self._has_history:
            return state
        state["files"] = self._files.save()
        if buffers.buffer_of(self.model) is not None:
            packer = Packer()
            state["buffer"] = buffers.filled_rows(self.model.replay_buffer, packer)
            state["buffer's attributes"] = self._captured(self._buffer_part)
            self._report([f"each {name} in the replay buffer's infos" for name in sorted(packer.lost)])
        return state

    def load_state_dict(self, state: State) -> None:
        """Restores all but the optimizers and the generator, which were restored in place."""
        if "buffer" in state:
            buffers.refill(self.model.replay_buffer, state["buffer"])
        if "parts" in state:
            older_state.load(self.model, self.callbacks, state["parts"])
            return
        if state["attributes"].keys() != self._parts.keys():
            self._status.inexact(OTHER_PARTS)
        for name, part in self._parts.items():
            if name in state["attributes"]:
                self._report(part.restore(state["attributes"][name]))
        for env, states in zip(self._envs, state["simulators"], strict=False):
            env.set_simulator_states(states)
        if "buffer" in state:
            self._report(self._buffer_part.restore(state["buffer's attributes"]))
        if "files" in state:
            self._files.load(state["files"])

    @property
    def _has_the_runs_envs(self) -> bool:
        return isinstance(self.model.get_env().unwrapped, RunEnvs)

    def _torch_objects(self) -> dict[str, Any]:
        objects, tensors = self.model._get_torch_save_params()
        names = (name for name in (*objects, *tensors) if name != "policy")
        return {name: reduce(getattr, name.split("."), self.model) for name in names}

    def _saved_elsewhere(self) -> list[str]:
        """Returns the model's attributes that are in its policy or among its torch objects."""
        policy = self.model.policy
        held: list[Any] = [*policy.modules(), *self._torch_objects().values()]
        identities = {id(each) for each in held if each is not None}
        names = [name for name, value in vars(self.model).items() if id(value) in identities]
        # The lists of batch norms' statistics have tensors of the policy.
        names += [name for name in vars(self.model) if name.startswith("batch_norm_stats")]
        if not self._has_the_runs_envs:
            names += LAST_OBSERVATIONS
        return names

    def _captured(self, part: Part) -> State:
        state, lost = part.capture()
        self._report(lost)
        return state

    def _report(self, lost: list[str]) -> None:
        for path in lost:
            self._status.inexact(foreign.loss_of(path))


def _by_name(parts: list[Part]) -> dict[str, Part]:
    """Names each part by its class and its place among those of that class. One object is one part."""
    named: dict[str, Part] = {}
    counts: Counter[str] = Counter()
    for part in {id(part.owner): part for part in parts}.values():
        kind = type(part.owner).__name__
        named[f"{kind} {counts[kind]}"] = part
        counts[kind] += 1
    return named
