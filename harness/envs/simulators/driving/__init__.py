"""Driving from a bird's-eye camera, in a small built-in simulator or in CARLA."""

import gymnasium

EPISODE_STEPS = 300
CARLA = "harness.envs.simulators.carla.env:Carla"

gymnasium.register(
    "CarlaStub-v0", "harness.envs.simulators.driving.stub:CarlaStub", max_episode_steps=EPISODE_STEPS
)
gymnasium.register("Carla-v0", CARLA, max_episode_steps=EPISODE_STEPS)
gymnasium.register("CarlaExperiment-v0", CARLA)  # The user's class ends its episodes itself.
