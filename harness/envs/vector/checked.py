"""One Gymnasium VectorEnv, held to its contract. Its three ways to reset come out as one form of step."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode

from harness.config.schema import MAX_ENVS, EnvConfig
from harness.envs.carrier import KEPT_OF_VECTORS
from harness.envs.carry import LAYERS, own_states
from harness.envs.checks.checked import FLOAT32_MAX, CheckedEnv, bad_value, checked_reward, explained
from harness.envs.lasting.attributes import Changes
from harness.envs.lasting.found import Record
from harness.envs.making import Place
from harness.envs.outcomes import Numbers, Outcome, Outcomes, VectorStep
from harness.envs.spec import MASK
from harness.envs.vector.curriculum import ATTRIBUTES, COUNT, fitted
from harness.envs.vector.making import autoreset_mode, make_vector
from harness.errors import EnvFault
from harness.replay.observations import Observation
from harness.util import streams, trees
from harness.util.trees import State

SPACES = ("single_action_space", "action_space", "single_observation_space", "observation_space")
NO_FINAL = (
    'With AutoresetMode.SAME_STEP, the env must give an episode\'s last observation in info["final_obs"].'
)
NOT_NEXT_STEP = (
    'The env names AutoresetMode.NEXT_STEP, but gives info["final_obs"], or ends an episode in the step that '
    'should reset it. Set metadata["autoreset_mode"] to SAME_STEP or DISABLED, whichever it does.'
)
NO_MASK = (
    'With AutoresetMode.DISABLED, the env\'s reset() must reset only the envs in options["reset_mask"], and '
    "return the others' observations as they were."
)


class CheckedVector(CheckedEnv):
    """`reset` and `step` show its first env, for evaluation and the probe's trials."""

    KEPT = KEPT_OF_VECTORS
    _count: int

    def __init__(
        self, config: EnvConfig, count: int, place: Place, *, scale_actions: bool, evaluates: bool = False
    ) -> None:
        self._count, self._seeds_each = count, config.seeds_each_episode
        super().__init__(config, place, scale_actions=scale_actions, evaluates=evaluates)
        self._mode, self._idle = autoreset_mode(self.env), np.zeros(count, bool)
        self._is_cartpole = type(self.env) is CartPoleVectorEnv
        self.idles = self._mode is AutoresetMode.NEXT_STEP and not self._is_cartpole
        base = self.env.unwrapped
        has_methods = hasattr(base, "get_state") and hasattr(base, "set_state")
        self.has_state = self.gives_state and (has_methods or type(base) is CartPoleVectorEnv)
        if self._seeds_each:
            self._reset()  # Only after this may single envs be reset.
        elif self.gives_state:
            self._may_have_mask_in_info, undecided = False, self._may_have_mask_in_info
            self.reset_all(0, None)  # Before it, there may be no state to get.
            if undecided and self._mask_source:
                self._use_masks()

    def reset(self, seed: int, carry: Any) -> Observation:
        if self.evaluates and isinstance(carry, dict) and COUNT in carry:
            carry = self._take_over(carry)
        first = np.zeros(1, int)
        seen = self.reset_some(first, first + seed) if self._seeds_each else self.reset_all(seed, carry)
        return {name: part[0, ...] for name, part in seen.items()}

    def step(self, action: np.ndarray) -> Outcome:
        return self.step_all(np.array([action] * self._count)).outcomes.row(0)

    def reset_all(self, seed: int, carry: Any) -> Observation:
        if self._carrier and carry is not None:
            self._carrier.set(carry)
        for space in () if self._is_preset else self._all_spaces():
            space.seed(seed)
        self._idle = np.zeros(self._count, bool)
        observation, info = self._reset(seed=seed % (2**31 - MAX_ENVS))  # Env i may add i to it.
        self.found.note_reset(seed)
        return self._batch(observation, info, "reset")

    def carry(self) -> Any:
        """Only what the env gives. What is found in its wrappers is part of `save`."""
        return self._carrier.get() if self._carrier else None

    def reached(self) -> State:
        """What an evaluation env needs to be as far in a curriculum, as parts of a carry."""
        attributes, values = self.found.attributes, {}
        if attributes:
            for key in self.found.changes().values:
                with suppress(TypeError):
                    values[key] = trees.copy(attributes.value(key))
        given = own_states(self.carry())
        return {LAYERS: given, ATTRIBUTES: values, COUNT: self._count} if given or values else {}

    def reset_some(self, envs: np.ndarray, seeds: np.ndarray) -> Observation:
        """Only where the config `seeds_each_episode`. The envs come in rising order."""
        (mask := np.zeros(self._count, bool))[envs] = True
        self._idle = self._idle & ~mask
        return _rows(
            self._batch(*self._reset(seed=seeds, options={"reset_mask": mask}), "reset", ~mask), envs
        )

    def step_all(self, actions: np.ndarray) -> VectorStep:
        self.found.process.steps += 1
        try:
            observation, rewards, terminated, truncated, info = self.env.step(
                self.actions.write_batch(self.masks.allowed(actions) if self.masks else actions)
            )
        except ValueError as error:
            raise explained(error)  # noqa: B904
        if not isinstance(info, dict):
            raise bad_value("step", f"its info is a {type(info).__name__}, and not a dict")
        terminated, truncated = (self._column("flags", each, bool) for each in (terminated, truncated))
        is_over = self.masks and self._mode is not AutoresetMode.SAME_STEP and terminated | truncated
        seen, rewards = (
            self._batch(observation, info, "step", is_over),
            self._column("rewards", rewards, float),
        )
        own_rewards = self._column("rewards", self.meter.take(), float) if self.meter else None
        numbers = self.infos.read_batch(info, self._count) if self.infos else {}
        idle, firsts = self._idle if self.idles else None, {}
        if idle is not None:
            if "final_obs" in info or (idle & (terminated | truncated)).any():
                raise EnvFault(NOT_NEXT_STEP)
            for column in (rewards, terminated, truncated, *(given for _, given in numbers.values())):
                column[idle] = 0
            if own_rewards is not None:
                own_rewards[idle] = 0
            self._idle, firsts = terminated | truncated, _rows(seen, idle) if idle.any() else {}
        elif len(ended := (terminated | truncated).nonzero()[0]):
            firsts = self._restart(ended, seen, info, numbers)
        if not np.abs(rewards).max() <= FLOAT32_MAX:
            checked_reward(rewards[np.abs(rewards).argmax()])
        moments = self._carrier.moments() if self._carrier else {}
        outcomes = Outcomes(seen, rewards, terminated, truncated, numbers, {}, {}, own_rewards)
        return VectorStep(outcomes, idle, firsts, moments)

    def save(self) -> State | None:
        """All that its next steps depend on, if it `has_state`. Call it within the env's own streams.

        It returns None while a wrapper has state that cannot be carried.
        """
        state = {"carry": self.carry(), "idle": self._idle}
        if self.found.searches:
            changes = self.found.changes()
            if changes.uncarried:
                return None
            state["found"] = Record(changes=changes).packed()
        state["generators"] = [each.bit_generator.state for each in self._generators()]
        if not self._is_preset:
            state["streams"] = {name: each for name, each in streams.save().items() if name != "cuda"}
        return state

    def load(self, state: State) -> None:
        assert self._carrier
        self._carrier.set(state["carry"])
        if "found" in state and self.found.attributes:
            self.found.attributes.restore(Record.unpacked(state["found"]).changes)
        self._idle = state["idle"]
        if self.masks:
            self.masks.now = None
        for generator, saved in zip(self._generators(), state["generators"], strict=False):
            generator.bit_generator.state = saved
        if saved := state.get("streams"):
            has_torch = "torch" in sys.modules
            streams.load({name: each for name, each in saved.items() if name != "torch" or has_torch})

    def _take_over(self, reached: State) -> State:
        """Sets the attributes that training has reached, and returns the rest in this env's own sizes."""
        if not self.found.attributes:
            self.reset_all(0, None)
        attributes, counts = self.found.attributes, (self._count, reached[COUNT])
        assert attributes
        attributes.restore(Changes())
        for key, value in trees.copy(reached[ATTRIBUTES]).items():
            attributes.set(key, fitted(attributes.value(key), value, counts))
        pairs = zip(own_states(self.carry()), reached[LAYERS], strict=False)
        return reached | {LAYERS: [fitted(own, trained, counts) for own, trained in pairs]}

    def _restart(self, ended: np.ndarray, seen: Observation, info: State, numbers: Numbers) -> Observation:
        """The first observations of the next episodes. It leaves `seen` and `numbers` with the last ones."""
        if self._is_cartpole:  # What its next step would do, so that no step is spent on it.
            env = self.env
            env.state[:, ended] = states = env.np_random.uniform(env.low, env.high, (4, len(ended)))
            env.steps[ended], env.prev_done[ended] = 0, False
            return {"observation": np.array(states.T, np.float32, order="C")}
        (mask := np.zeros(self._count, bool))[ended] = True
        if self._mode is AutoresetMode.DISABLED:
            after = self._batch(*self._reset(options={"reset_mask": mask.copy()}), "reset", ~mask)
            if not all(np.array_equal(after[name][~mask], seen[name][~mask]) for name in self.spec.inputs):
                raise EnvFault(NO_MASK)
            if self.masks:
                self.masks.now = np.where(mask[:, None], after[MASK], seen[MASK])
            return _rows(after, ended)
        firsts = _rows(seen, ended)
        for name, part in self._final(info.get("final_obs"), ended).items():
            seen[name][ended] = part
        if self.masks:
            final_obs, final_info = info["final_obs"], info.get("final_info")
            seen[MASK][ended] = [
                self.masks.read_last(_mask_in(final_obs, env), _mask_in(final_info, env)) for env in ended
            ]
        if self.infos and isinstance(final := info.get("final_info"), dict):
            lasts, nothing = self.infos.read_batch(final, self._count), (0.0, False)
            for key in [*numbers, *lasts.keys() - numbers.keys()]:
                (values, given), (last, has_last) = numbers.get(key, nothing), lasts.get(key, nothing)
                numbers[key] = np.where(mask, last, values), np.where(mask, has_last, given)
        return firsts

    def _final(self, final: Any, ended: np.ndarray) -> Observation:
        """Some envs give an object for each env, and others one batch."""
        if final is None:
            raise EnvFault(NO_FINAL)
        try:
            if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
                parts: Any = list(zip(*(self.observations.find(final[env]) for env in ended), strict=True))
            else:
                parts = [np.asarray(part)[ended] for part in self.observations.find(final)]
            return self.observations.check(parts, (len(ended),))
        except (EnvFault, IndexError) as fault:
            raise bad_value("step", f'in info["final_obs"], {fault}') from fault

    def _batch(self, observation: Any, info: State, method: str, is_over: Any = False) -> Observation:
        """`is_over` marks the envs that need no mask."""
        try:
            seen = self.observations.check(self.observations.find(observation), (self._count,))
        except EnvFault as fault:
            raise bad_value(method, fault) from fault
        return seen | {MASK: self.masks.read(observation, info, is_over).copy()} if self.masks else seen

    def _column(self, what: str, given: Any, dtype: type) -> np.ndarray:
        try:
            return np.asarray(given).astype(dtype).reshape(self._count)
        except (TypeError, ValueError) as error:
            raise bad_value("step", f"its {what} are {given!s:.80}, and not one for each env") from error

    def _all_spaces(self) -> list[Any]:
        return [space for name in SPACES if (space := getattr(self.env.unwrapped, name, None)) is not None]

    def _generators(self) -> list[np.random.Generator]:
        owners = [self.env, *(() if self._is_preset else self._all_spaces())]
        return [each.np_random for each in owners if isinstance(each.np_random, np.random.Generator)]

    def _make(self, config: EnvConfig, place: Place) -> tuple[Any, Any, Any]:
        env = make_vector(config, self._count)
        return env, env.single_observation_space, env.single_action_space

    def _draw(self) -> Any:
        return (frames := self.env.render()) is not None and frames[0]


def _rows(observations: Observation, rows: np.ndarray) -> Observation:
    return {name: part[rows] for name, part in observations.items()}


def _mask_in(final: Any, env: int) -> Any:
    """One env's share of what came with an object for each env, or as one batch."""
    if isinstance(final, dict):
        return {MASK: final[MASK][env]} if MASK in final else None
    return None if final is None else final[env]
