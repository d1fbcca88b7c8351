"""ViZDoom's basic scenario, with its own defaults: a picture of 320 by 240 for each tic of the game."""

import contextlib
import tempfile
import time

import gymnasium

ID = "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"
OVERRIDES = ["env=gym", f"env.id={ID}"]
EPISODE_STEPS = 300
TURN_STEPS = 6 * EPISODE_STEPS
SIDEWAYS = (2, 3)  # Neither shoots, so every episode lasts to its time limit.


def action(step: int) -> int:
    return SIDEWAYS[step // 20 % 2]


def bare_steps(count: int) -> float:
    """Returns the seconds for so many steps of ViZDoom's own Gymnasium env."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # It writes its settings there.
        env = gymnasium.make(ID, disable_env_checker=True)
        env.reset(seed=0)  # The first one starts the engine.
        is_over = True
        began = time.perf_counter()
        for step in range(count):
            if is_over:
                env.reset(seed=step)
            _, _, terminated, truncated, _ = env.step(action(step))
            is_over = terminated or truncated
        seconds = time.perf_counter() - began
        env.close()
    return seconds
