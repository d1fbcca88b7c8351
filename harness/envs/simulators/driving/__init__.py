"""Driving from a bird's-eye camera, in a small built-in simulator or in CARLA."""

import gymnasium

EPISODE_STEPS = 300

gymnasium.register(
    "CarlaStub-v0", "harness.envs.simulators.driving.stub:CarlaStub", max_episode_steps=EPISODE_STEPS
)
gymnasium.register(
    "Carla-v0", "harness.envs.simulators.driving.carla_env:Carla", max_episode_steps=EPISODE_STEPS
)
