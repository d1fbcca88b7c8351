"""A small driving simulator with the observations, actions and reward of CARLA's RLlib example."""

import gymnasium

gymnasium.register("CarlaStub-v0", "harness.envs.driving.stub:CarlaStub", max_episode_steps=300)
