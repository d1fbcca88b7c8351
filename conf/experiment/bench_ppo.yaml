# @package _global_
# PPO on CartPole with Stable-Baselines3's default sizes, as it is timed beside its peers.
defaults:
  - override /agent: ppo
  - override /env: cartpole

agent:
  rollout_steps: 2048
  batch_size: 64
  epochs: 10
  hidden: [64, 64]
  normalize_observations: false
  normalize_rewards: false
train:
  steps: 16384
checkpoint:
  every_steps: 4096
eval:
  every_steps: 0
