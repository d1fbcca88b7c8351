"""PPO in one file, for vector observations and discrete actions."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

ROLLOUT, EPOCHS, MINIBATCHES = 128, 4, 4
LR, GAMMA, LAMBDA, CLIP, ENTROPY = 1e-3, 0.99, 0.95, 0.2, 0.01


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


torch.manual_seed(0)
envs = gym.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": "SameStep"})
assert isinstance(envs.single_action_space, gym.spaces.Discrete), "This PPO takes discrete actions."
size = gym.spaces.flatdim(envs.single_observation_space)
net = nn.ModuleDict({"actor": mlp(size, int(envs.single_action_space.n)), "critic": mlp(size, 1)})
optimizer = torch.optim.Adam(net.parameters(), LR, eps=1e-5)

seen = torch.zeros(ROLLOUT, envs.num_envs, size)
actions = torch.zeros(ROLLOUT, envs.num_envs, dtype=torch.long)
log_probs, values, rewards, dones, advantages = torch.zeros(5, ROLLOUT, envs.num_envs)
observation, info = envs.reset()

for _ in range(10**6):
    with torch.no_grad():
        for t in range(ROLLOUT):
            seen[t] = torch.from_numpy(observation)
            policy = Categorical(logits=net["actor"](seen[t]))
            actions[t] = policy.sample()
            log_probs[t], values[t] = policy.log_prob(actions[t]), net["critic"](seen[t])[:, 0]
            observation, reward, terminated, truncated, info = envs.step(actions[t].numpy())
            rewards[t], dones[t] = torch.from_numpy(reward), torch.from_numpy(terminated | truncated)
            for env in (truncated & ~terminated).nonzero()[0]:  # Only time ran out, so a future was left.
                rewards[t, env] += GAMMA * net["critic"](torch.tensor(info["final_obs"][env]).float())[0]

        later_value, later = net["critic"](torch.tensor(observation).float())[:, 0], torch.zeros(())
        for t in reversed(range(ROLLOUT)):
            future = GAMMA * (1 - dones[t]) * (later_value + LAMBDA * later)
            advantages[t] = later = rewards[t] + future - values[t]
            later_value = values[t]

    columns = [each.flatten(0, 1) for each in (seen, actions, log_probs, advantages, advantages + values)]
    for _ in range(EPOCHS):
        for rows in torch.randperm(ROLLOUT * envs.num_envs).chunk(MINIBATCHES):
            inputs, taken, old_log_prob, advantage, target = (column[rows] for column in columns)
            policy = Categorical(logits=net["actor"](inputs))
            ratio = (policy.log_prob(taken) - old_log_prob).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            value_loss = nn.functional.mse_loss(net["critic"](inputs)[:, 0], target)
            optimizer.zero_grad()
            (policy_loss + 0.25 * value_loss - ENTROPY * policy.entropy().mean()).backward()
            for part in net.values():
                nn.utils.clip_grad_norm_(part.parameters(), 0.5)
            optimizer.step()
    print(policy_loss.item(), value_loss.item(), flush=True)
