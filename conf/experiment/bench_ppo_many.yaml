# @package _global_
# PPO on fifty CartPoles, as it is timed beside its peers.
defaults:
  - override /agent: ppo
  - override /env: cartpole

agent:
  rollout_steps: 8000
  batch_size: 2000
  epochs: 4
  hidden: [64, 64]
  normalize_observations: false
  normalize_rewards: false
train:
  envs: 50
  steps: 360000
  log_every_steps: 8000
checkpoint:
  every_steps: 120000
eval:
  every_steps: 0
