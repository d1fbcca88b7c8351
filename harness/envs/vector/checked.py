"""Holds one Gymnasium VectorEnv to its contract. Its three ways to reset come out as one form of step."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode

from harness.config.schema import MAX_ENVS, EnvConfig
from harness.envs.checks.checked import FLOAT32_MAX, CheckedEnv, bad_value, checked_reward, explained
from harness.envs.lasting.attributes import Changes
from harness.envs.lasting.carrier import KEPT_OF_VECTORS
from harness.envs.lasting.carry import LAYERS, own_states
from harness.envs.lasting.found import Record
from harness.envs.making import Place
from harness.envs.outcomes import Numbers, Outcome, Outcomes, VectorStep
from harness.envs.spec import MASK
from harness.envs.vector.making import autoreset_mode, make_vector
from harness.errors import EnvFault
from harness.replay.observations import Observation
from harness.util import streams, trees
from harness.util.trees import State

# Further parts of a vector env's carry: its plain attributes that have changed, and its number of envs.
ATTRIBUTES = "$attributes"
COUNT = "$count"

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
    """A checked vector env. `reset` and `step` show its first env, for evaluation and the probe's trials."""

    KEPT = KEPT_OF_VECTORS
    _count: int

    def __init__(
        self, config: EnvConfig, count: int, place: Place, *, scale_actions: bool, evaluates: bool = False
    ) -> None:
        self._count = count
        self._seeds_each = config.seeds_each_episode
        super().__init__(config, place, scale_actions=scale_actions, evaluates=evaluates)
        self._mode = autoreset_mode(self.env)
        self._idle = np.zeros(count, bool)  # the envs that spend their next step on a reset
        self._is_cartpole = type(self.env) is CartPoleVectorEnv
        self.idles = self._mode is AutoresetMode.NEXT_STEP and not self._is_cartpole
        base = self.env.unwrapped
        has_methods = hasattr(base, "get_state") and hasattr(base, "set_state")
        self.has_state = self.gives_state and (has_methods or type(base) is CartPoleVectorEnv)
        if self._seeds_each:
            self._reset()  # Only after this may single envs be reset.
        elif self.gives_state:
            was_undecided = self._may_have_mask_in_info
            self._may_have_mask_in_info = False
            self.reset_all(0, None)  # Before it, there may be no state to get.
            if was_undecided and self._mask_source:
                self._use_masks()

    def reset(self, seed: int, carry: Any) -> Observation:
        if self.evaluates and isinstance(carry, dict) and COUNT in carry:
            carry = self._take_over(carry)
        if self._seeds_each:
            first = np.zeros(1, int)
            seen = self.reset_some(first, first + seed)
        else:
            seen = self.reset_all(seed, carry)
        return {name: part[0, ...] for name, part in seen.items()}

    def step(self, action: np.ndarray) -> Outcome:
        return self.step_all(np.array([action] * self._count)).outcomes.row(0)

    def reset_all(self, seed: int, carry: Any) -> Observation:
        if self._carrier and carry is not None:
            self._carrier.set(carry)
        if not self._is_preset:
            for space in self._all_spaces():
                space.seed(seed)
        self._idle = np.zeros(self._count, bool)
        observation, info = self._reset(seed=seed % (2**31 - MAX_ENVS))  # Env i may add i to it.
        self.found.note_reset(seed)
        return self._batch(observation, info, "reset")

    def carry(self) -> Any:
        """Returns only the state that the env gives. What is found in its wrappers is part of `save`."""
        return self._carrier.get() if self._carrier else None

    def reached(self) -> State:
        """Returns what an evaluation env needs to be as far in a curriculum, as parts of a carry."""
        attributes = self.found.attributes
        values = {}
        if attributes:
            for key in self.found.changes().values:
                with suppress(TypeError):
                    values[key] = trees.copy(attributes.value(key))
        given = own_states(self.carry())
        if not (given or values):
            return {}
        return {LAYERS: given, ATTRIBUTES: values, COUNT: self._count}

    def reset_some(self, envs: np.ndarray, seeds: np.ndarray) -> Observation:
        """Resets these envs, given in rising order. It needs a config that `seeds_each_episode`."""
        reset_mask = np.zeros(self._count, bool)
        reset_mask[envs] = True
        self._idle = self._idle & ~reset_mask
        observation, info = self._reset(seed=seeds, options={"reset_mask": reset_mask})
        return _rows(self._batch(observation, info, "reset", ~reset_mask), envs)

    def step_all(self, actions: np.ndarray) -> VectorStep:
        self.found.process.steps += 1
        try:
            if self.masks:
                actions = self.masks.allowed(actions)
            observation, rewards, terminated, truncated, info = self.env.step(
                self.actions.write_batch(actions)
            )
        except ValueError as error:
            raise explained(error)  # noqa: B904
        if not isinstance(info, dict):
            raise bad_value("step", f"its info is a {type(info).__name__}, and not a dict")

        terminated = self._column("flags", terminated, bool)
        truncated = self._column("flags", truncated, bool)
        done = terminated | truncated
        # With SAME_STEP, an env that is done shows its next episode already, which needs a mask.
        is_over = False if self._mode is AutoresetMode.SAME_STEP else done
        seen = self._batch(observation, info, "step", is_over)
        rewards = self._column("rewards", rewards, float)
        own_rewards = self._column("rewards", self.meter.take(), float) if self.meter else None
        numbers = self.infos.read_batch(info, self._count) if self.infos else {}

        idle = None
        firsts: Observation = {}
        if self.idles:
            idle = self._idle
            if "final_obs" in info or (idle & done).any():
                raise EnvFault(NOT_NEXT_STEP)
            rewards[idle] = 0
            if own_rewards is not None:
                own_rewards[idle] = 0
            for _, given in numbers.values():
                given[idle] = False
            if idle.any():
                firsts = _rows(seen, idle)
            self._idle = done
        else:
            ended = done.nonzero()[0]
            if len(ended):
                firsts = self._restart(ended, seen, info, numbers)

        if not np.abs(rewards).max() <= FLOAT32_MAX:  # A NaN fails this too.
            checked_reward(rewards[np.abs(rewards).argmax()])
        moments = self._carrier.moments() if self._carrier else {}
        outcomes = Outcomes(seen, rewards, terminated, truncated, numbers, {}, {}, own_rewards)
        return VectorStep(outcomes, idle, firsts, moments)

    def save(self) -> State | None:
        """Returns all that the next steps depend on, if it `has_state`. Call it within the env's own streams.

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
        if "streams" in state:  # A preset has none.
            has_torch = "torch" in sys.modules
            streams.load(
                {name: each for name, each in state["streams"].items() if name != "torch" or has_torch}
            )

    def _take_over(self, reached: State) -> State:
        """Sets the attributes that training has reached, and returns the rest in this env's own sizes."""
        if not self.found.attributes:
            self.reset_all(0, None)
        attributes = self.found.attributes
        counts = (self._count, reached[COUNT])
        assert attributes
        attributes.restore(Changes())
        for key, value in trees.copy(reached[ATTRIBUTES]).items():
            attributes.set(key, _fitted(attributes.value(key), value, counts))
        pairs = zip(own_states(self.carry()), reached[LAYERS], strict=False)
        return reached | {LAYERS: [_fitted(own, trained, counts) for own, trained in pairs]}

    def _restart(self, ended: np.ndarray, seen: Observation, info: State, numbers: Numbers) -> Observation:
        """Returns the first observations of the next episodes, and leaves the last ones in `seen`."""
        if self._is_cartpole:  # This is what its next step would do, so that no step is spent on it.
            env = self.env
            states = env.np_random.uniform(env.low, env.high, (4, len(ended)))
            env.state[:, ended] = states
            env.steps[ended] = 0
            env.prev_done[ended] = False
            return {"observation": np.array(states.T, np.float32, order="C")}
        has_ended = np.zeros(self._count, bool)
        has_ended[ended] = True
        if self._mode is AutoresetMode.DISABLED:
            return _rows(self._reset_ended(has_ended, seen), ended)
        firsts = _rows(seen, ended)
        for name, part in self._final(info.get("final_obs"), ended).items():
            seen[name][ended] = part
        final_info = info.get("final_info")
        if self.masks:
            final_obs = info["final_obs"]
            seen[MASK][ended] = [
                self.masks.read_last(_mask_in(final_obs, env), _mask_in(final_info, env)) for env in ended
            ]
        if self.infos and isinstance(final_info, dict):
            _put_last_numbers(numbers, self.infos.read_batch(final_info, self._count), has_ended)
        return firsts

    def _reset_ended(self, has_ended: np.ndarray, seen: Observation) -> Observation:
        """Resets these envs under AutoresetMode.DISABLED, and returns what all envs see then."""
        goes_on = ~has_ended
        observation, info = self._reset(options={"reset_mask": has_ended.copy()})
        after = self._batch(observation, info, "reset", goes_on)
        for name in self.spec.inputs:
            if not np.array_equal(after[name][goes_on], seen[name][goes_on]):
                raise EnvFault(NO_MASK)
        if self.masks:
            self.masks.now = np.where(has_ended[:, None], after[MASK], seen[MASK])
        return after

    def _final(self, final: Any, ended: np.ndarray) -> Observation:
        """Reads the last observations of these envs, from an object for each env or from one batch."""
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
        """Returns the checked observations of all envs. `is_over` marks those that need no mask."""
        try:
            seen = self.observations.check(self.observations.find(observation), (self._count,))
        except EnvFault as fault:
            raise bad_value(method, fault) from fault
        if self.masks:
            seen[MASK] = self.masks.read(observation, info, is_over).copy()
        return seen

    def _column(self, what: str, given: Any, dtype: type) -> np.ndarray:
        try:
            return np.asarray(given).astype(dtype).reshape(self._count)
        except (TypeError, ValueError) as error:
            raise bad_value("step", f"its {what} are {given!s:.80}, and not one for each env") from error

    def _all_spaces(self) -> list[Any]:
        found = [getattr(self.env.unwrapped, name, None) for name in SPACES]
        return [space for space in found if space is not None]

    def _generators(self) -> list[np.random.Generator]:
        owners = [self.env]
        if not self._is_preset:
            owners += self._all_spaces()
        return [each.np_random for each in owners if isinstance(each.np_random, np.random.Generator)]

    def _make(self, config: EnvConfig, place: Place) -> tuple[Any, Any, Any]:
        env = make_vector(config, self._count)
        return env, env.single_observation_space, env.single_action_space

    def _draw(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]


def _rows(observations: Observation, rows: np.ndarray) -> Observation:
    return {name: part[rows] for name, part in observations.items()}


def _put_last_numbers(numbers: Numbers, lasts: Numbers, has_ended: np.ndarray) -> None:
    """Replaces the `info` numbers of the envs that have ended by those of their last step."""
    nothing = (0.0, False)
    for key in [*numbers, *lasts.keys() - numbers.keys()]:
        values, given = numbers.get(key, nothing)
        last_values, last_given = lasts.get(key, nothing)
        numbers[key] = np.where(has_ended, last_values, values), np.where(has_ended, last_given, given)


def _mask_in(final: Any, env: int) -> Any:
    """Returns one env's share of what came as an object for each env, or as one batch."""
    if isinstance(final, dict):
        return {MASK: final[MASK][env]} if MASK in final else None
    return None if final is None else final[env]


def _fitted(own: Any, trained: Any, counts: tuple[int, int]) -> Any:
    """Returns the state `trained` in the form of `own`, for an evaluation env that has fewer envs.

    Of what has an entry for each env, it takes the first ones. `counts` are the numbers of envs, here and in
    training.
    """
    if isinstance(own, dict) and isinstance(trained, dict):
        shared = {key: each for key, each in trained.items() if key != "num_envs"}
        return own | {key: _fitted(own.get(key), each, counts) for key, each in shared.items()}
    if isinstance(own, np.ndarray) and isinstance(trained, np.ndarray) and own.ndim == trained.ndim:
        axes = zip(own.shape, trained.shape, strict=True)
        return trained[tuple(slice(counts[0] if sizes == counts else None) for sizes in axes)].copy()
    are_lists = isinstance(own, list | tuple) and isinstance(trained, list | tuple)
    if are_lists and (len(own) == len(trained) or (len(own), len(trained)) == counts):
        return type(trained)(_fitted(*pair, counts) for pair in zip(own, trained, strict=False))
    return trained
