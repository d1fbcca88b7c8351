"""Takes many steps of one env in a row, with next to no Python between two of them."""

import math
from time import monotonic

import numpy as np

from harness.envs.checks.checked import FLOAT32_MAX, CheckedEnv, checked_reward, explained
from harness.envs.outcomes import Outcome, Stretch
from harness.util.streams import Streams


def play(env: CheckedEnv, streams: Streams | None, stretch: Stretch) -> Outcome | None:
    """Fills a stretch. Returns the outcome of a last step that ends the episode, and is not part of it.

    It checks what `CheckedEnv.step` does. The stretch is whole after any error.
    """
    ((name, part),) = env.spec.observation.items()
    shape, dtype = env.observations.small_vector or (None, None)
    stack = np.empty((1, 1, *part.shape), part.dtype)
    observations = {name: stack}
    step = env.env.step
    write = env.actions.write_only
    explore = stretch.explore
    beat = stretch.beat
    until_s = stretch.until_s
    last = stretch.steps[-1]
    actions = stretch.actions
    assert actions is not None
    try:
        for number in stretch.steps:
            beat(number)
            env.found.process.steps += 1
            if streams:
                streams.enter()
            result = step(write(actions))
            observation, reward, terminated, truncated, _ = result
            if terminated or truncated:
                return env.outcome(result)
            is_usual = (
                type(observation) is np.ndarray and observation.dtype is dtype and observation.shape == shape
            )
            if not (is_usual and math.isfinite(sum(observation.tolist()))):
                observation = env.read(observation, "step")[name]
            if not (type(reward) is float and abs(reward) <= FLOAT32_MAX):
                reward = checked_reward(reward)
            stretch.taken.append(actions.tobytes())
            stretch.rewards.append(reward)
            stretch.seen.append(observation.tobytes())
            stretch.actions = None
            if number == last or monotonic() >= until_s:
                break
            stack[...] = observation
            actions = explore(observations, number + 1)
            stretch.actions = actions
    except ValueError as error:
        raise explained(error)  # noqa: B904
    return None
