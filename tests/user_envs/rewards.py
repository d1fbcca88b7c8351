"""Wrappers and factories that change an env's rewards or its end for the sake of learning."""

import gymnasium


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 2, *rest


class LastOfFour(gymnasium.Wrapper):
    def step(self, action):
        for _ in range(4):
            result = self.env.step(action)
        return result


class EpisodicLife(gymnasium.Wrapper):
    """Ends an episode every 1,000 steps, where the game goes on."""

    def __init__(self, env):
        super().__init__(env)
        self.was_real_done = True

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated
        return observation, reward, self.unwrapped.t % 1000 == 0, truncated, info


def normalized_cartpole():
    return gymnasium.wrappers.NormalizeReward(gymnasium.make("CartPole-v1"))


def in_sync(num_envs):
    return gymnasium.vector.SyncVectorEnv([normalized_cartpole] * num_envs)


def in_processes(num_envs):
    return gymnasium.vector.AsyncVectorEnv([normalized_cartpole] * num_envs)
