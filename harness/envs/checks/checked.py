"""Makes one Gymnasium env from the config, and holds it to its contract."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.config.schema import EnvConfig
from harness.envs import calls, goals, spaces
from harness.envs.checks import masks
from harness.envs.checks.actions import writer_for
from harness.envs.checks.infos import InfoReader
from harness.envs.checks.observations import ObservationReader
from harness.envs.external import ExternalEnv
from harness.envs.lasting.carrier import KEPT, Carrier, freeze_normalizers
from harness.envs.lasting.carry import with_found
from harness.envs.lasting.found import FoundState, Process
from harness.envs.making import FIRST, Place, decoded, make
from harness.envs.outcomes import Outcome
from harness.envs.spec import DEFAULT_FPS, MASK, Interface, Part, Spec
from harness.envs.wrapping import scoring, wrappers
from harness.envs.wrapping.layers import layers_of, time_limit_of
from harness.errors import CannotMakeEnv, EnvFault
from harness.replay.observations import Observation

FLOAT32_MAX = float(np.finfo(np.float32).max)
STEP_REMEDY = (
    "The env's step() returns four values, as the old gym's did. Return five: observation, reward, "
    "terminated, truncated, info. `done` becomes terminated, or truncated when only time ran out."
)
RESET_REMEDY = (
    "The env's reset() follows the old gym. Declare `reset(self, *, seed=None, options=None)`, call "
    "`super().reset(seed=seed)` in it, and return the pair (observation, info)."
)


class CheckedEnv:
    """An env whose observations come out as checked, flat arrays, and whose lasting state can be carried."""

    KEPT = KEPT
    _count: int | None = None  # of a vector env's envs

    def __init__(
        self,
        config: EnvConfig,
        place: Place = FIRST,
        process: Process | None = None,
        *,
        scale_actions: bool = True,
        evaluates: bool = False,
    ) -> None:
        self.env, self._observation_space, self._action_space = self._make(config, place)
        innermost = self.env.unwrapped
        self._external = innermost if isinstance(innermost, ExternalEnv) else None
        self.evaluates = evaluates
        self.time_limit = time_limit_of(self.env)
        has_own_score = config.has_own_score(in_evaluation=evaluates)
        self.meter = scoring.meter_for(self.env) if has_own_score else None
        self._whole_games = scoring.WholeGames(self.env) if has_own_score and evaluates else None
        self.actions = writer_for(self._action_space, scale=scale_actions)
        source = masks.source_of(self.env, self._observation_space)
        self._mask_source = None if source == masks.IN_INFO else source
        is_auto = config.action_mask is None and bool(self.actions.spec.choices)
        self._may_have_mask_in_info = is_auto and not self._mask_source
        if is_auto and self._mask_source:
            config = config.model_copy(update={"action_mask": True})
        self.observations = ObservationReader(self._observation_space, config, hides_mask=scale_actions)
        self.masks: masks.MaskReader | None = None
        self.spec = Spec(observation=self.observations.parts, actions=self.actions.spec)
        if config.action_mask:
            self._use_masks()
        self._options = decoded("env.reset_options", config.reset_options)
        self.infos = InfoReader(config.info_keys) if config.info_keys else None
        self._carrier = Carrier(self.env, self.KEPT) if config.carry_state else None
        if evaluates and self._carrier:
            freeze_normalizers(self.env)
        self.found = FoundState(self.env, config, process or Process())
        self.gives_state = bool(self._carrier and self._carrier.has_state)
        # A script, which takes actions unscaled, may call the env's methods. Those calls are carried too.
        self.has_carry = self.gives_state or self.found.searches or not scale_actions
        self.sends_whole_info = False
        self._relabels_through_wrappers = config.score is not None  # An older run goes on as it began.
        self._is_preset = config.is_preset

    def interface(self) -> Interface:
        observations = self.observations.interface()
        described = wrappers.describe(self.env, observations["paths"])
        return Interface(**observations, **self.actions.interface(), wrappers=described)

    def spaces(self) -> list[Any]:
        return [spaces.describe(self.observations.space), spaces.describe(self._action_space)]

    def class_names(self) -> list[str]:
        """Returns the full name of each class that the env or one of its wrappers is an instance of."""
        kinds = [kind for layer in layers_of(self.env) for kind in type(layer).__mro__]
        return [f"{kind.__module__}.{kind.__qualname__}" for kind in kinds]

    def doubts(self) -> list[str]:
        """Returns what the plan should warn of, from what the env has given so far."""
        return self.infos.doubts() if self.infos else []

    def find_mask_in_info(self) -> bool:
        """Resets the env if only that can show whether it has a mask. Says whether it has one there."""
        if not self._may_have_mask_in_info:
            return False
        self._may_have_mask_in_info = False
        self.reset(0, None)
        if self._mask_source:
            self._use_masks()
        return bool(self._mask_source)

    def unused_mask(self) -> str | None:
        """Returns a hint for an error, if the env gives a mask that is switched off."""
        if self.masks or not (self._mask_source and self.spec.actions.choices):
            return None
        return (
            f"The env gives an action mask in {self._mask_source}, which is not used. Leave out "
            "env.action_mask=false."
        )

    def blank(self) -> Observation:
        """Returns an observation to stand in for that of a failed step: zeros, and a mask that allows all."""
        return {
            name: np.full(part.shape, name == MASK, part.dtype)
            for name, part in self.spec.observation.items()
        }

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> goals.Judgement:
        achieved = self.observations.in_own_units(goals.ACHIEVED, achieved)
        desired = self.observations.in_own_units(goals.ACHIEVED, desired)
        return goals.judge(self.env, achieved, desired, through_wrappers=self._relabels_through_wrappers)

    def carry(self) -> Any:
        """Returns the state that outlives an episode: what the env gives, and what is found in it."""
        return with_found(self._carrier.get() if self._carrier else None, self.found.record())

    def end_episode(self) -> Any:
        """Returns the carry of an env that takes no step before its next reset, which so need not set it."""
        self.cut_short()
        self.found.current = self.found.record()
        return with_found(self._carrier.get() if self._carrier else None, self.found.current)

    def cut_short(self) -> None:
        """Ends the loop of a simulator that owns it.

        The loop may change the env as it ends, so that must come before any state is recorded or set.
        """
        if self._external is not None:
            self._external.cut_short()

    def call(self, packed: bytes) -> calls.Answer:
        """Does a script's call, and keeps it for a new copy of the env."""
        call = calls.Call.unpacked(packed)
        answer = calls.answer(self.env, call)
        if call.kind not in calls.READ_ONLY and answer[0] != "missing":
            self.found.note_call(call.subject, packed)
        return answer

    def reset(self, seed: int, carry: Any) -> Observation:
        self.cut_short()
        if self._carrier and carry is not None:
            self._carrier.set(carry)
        if not self._is_preset:  # Envs draw on these for noise and sticky actions.
            self.env.action_space.seed(seed)
            self.env.observation_space.seed(seed)
        if self._whole_games:
            self._whole_games.before_reset()
        observation, info = self._reset(seed=seed)
        self.found.note_reset(seed)
        seen = self.read(observation, "reset")
        if self.masks:
            seen[MASK] = self.masks.read(observation, info)[0]
        return seen

    def step(self, action: np.ndarray) -> Outcome:
        if self.masks:
            action = self.masks.allowed(action[None])[0, ...]
        try:
            result = self.env.step(self.actions.write(action))
        except ValueError as error:
            raise explained(error)  # noqa: B904
        return self.outcome(result)

    def outcome(self, result: Any, parts: Sequence[Any] | None = None) -> Outcome:
        """Checks what the env's step() returned.

        `parts` are copies that were taken of its observation's parts, and last of any mask.
        """
        try:
            observation, reward, terminated, truncated, info = result
        except ValueError as error:
            raise explained(error)  # noqa: B904
        terminated = bool(terminated)
        truncated = bool(truncated)
        if terminated and self._whole_games:
            terminated = self._whole_games.is_over()
        carry = self.end_episode() if terminated or truncated else None
        numbers = self.infos.read(info) if self.infos else None
        seen = self.read(observation, "step", parts[:-1] if parts and self.masks else parts)
        if self.masks and parts:
            seen[MASK] = self.masks.accept(parts[-1], terminated or truncated)[0]
        elif self.masks:
            seen[MASK] = self.masks.read(observation, info, terminated or truncated)[0]
        reward = checked_reward(reward)
        own_reward = checked_reward(self.meter.take()) if self.meter else None
        whole_info = calls.plain_values(info) if self.sends_whole_info else None
        return Outcome(seen, reward, terminated, truncated, carry, numbers, None, own_reward, whole_info)

    def read(self, observation: Any, method: str, parts: Sequence[Any] | None = None) -> Observation:
        """Returns a checked copy of an observation that the env's `method` gave."""
        try:
            return self.observations.check(parts) if parts else self.observations.read(observation)
        except EnvFault as fault:
            raise bad_value(method, fault) from fault

    def frames_per_s(self) -> int | None:
        """Returns the env's frame rate, or None for an env that draws no pictures."""
        metadata = self.env.metadata
        if "rgb_array" not in metadata.get("render_modes", ()):
            return None
        return max(1, round(metadata.get("render_fps") or DEFAULT_FPS))

    def render(self) -> np.ndarray:
        frame = np.asarray(self._draw())
        if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
            raise EnvFault(f"The env's render() must give (height, width, 3) bytes, and gave {frame!r:.80}.")
        return frame[:, :, :3]

    def close(self) -> None:
        try:
            self.cut_short()  # A subclass's own close() may not.
        finally:
            self.env.close()

    def _make(self, config: EnvConfig, place: Place) -> tuple[Any, Any, Any]:
        """Returns the env, and the spaces of its observations and actions."""
        env = make(config, place)
        if hasattr(env, "possible_agents"):
            raise EnvFault(
                f"{config.id} has several agents, which only agent=rllib can train. Add "
                "agent.algorithm=PPO, say."
            )
        return env, env.observation_space, env.action_space

    def _use_masks(self) -> None:
        self.masks = masks.MaskReader(self.env, self._observation_space, self.actions, self._count)
        mask = Part(shape=(self.masks.size,), dtype="bool")
        self.spec = Spec(observation=self.observations.parts | {MASK: mask}, actions=self.actions.spec)

    def _draw(self) -> Any:
        return self.env.render()

    def _reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = checked_reset(self.env.reset, self._options, arguments)
        if self.meter:  # No policy chose the steps that a wrapper takes in its reset.
            self.meter.take()
        if MASK in info:
            if self._may_have_mask_in_info:
                raise CannotMakeEnv(masks.UNDECIDED)
            self._mask_source = self._mask_source or masks.IN_INFO
        return observation, info


def checked_reset(
    reset: Callable[..., Any], options: dict[str, Any], arguments: dict[str, Any]
) -> tuple[Any, dict[Any, Any]]:
    """Calls an env's reset() with the config's `options`, and returns its observation and its info."""
    if options:
        arguments = arguments | {"options": copy.deepcopy(options) | (arguments.get("options") or {})}
    try:
        result = reset(**arguments)
    except (AttributeError, TypeError) as error:
        if "reset() got an unexpected keyword argument" in str(error):
            raise EnvFault(RESET_REMEDY) from error
        if "'NoneType' object" in str(error) and not options:
            error.add_note("If reset() needs options, give them as env.reset_options.NAME=VALUE.")
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvFault(RESET_REMEDY)
    return result[0], result[1]


def explained(error: Exception) -> Exception:
    """Returns the error to raise for a failed step, which names the remedy if step() gave four values.

    They are unpacked by us, or by whichever wrapper comes first.
    """
    if not (isinstance(error, ValueError) and "(expected 5, got 4)" in str(error)):
        return error
    fault = EnvFault(STEP_REMEDY)
    fault.__cause__ = error
    return fault


def bad_value(method: str, problem: object) -> EnvFault:
    remedy = "Or fix" if "env.clip_observations" in str(problem) else "Fix"
    return EnvFault(f"The env's {method}() returned a bad value: {problem}. {remedy} the env.")


def checked_reward(reward: Any) -> float:
    """Returns a reward as a float, or raises EnvFault if it is no finite float32."""
    try:
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        value = math.nan
    if not abs(value) <= FLOAT32_MAX:
        raise bad_value("step", f"the reward is {reward!s:.80}")
    return value
