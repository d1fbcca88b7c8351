# @package _global_
# The work of bench_ppo_many on Gymnasium's own vector CartPole. Its sizes are rounded up to fit 256 envs.
defaults:
  - override /agent: ppo
  - override /env: cartpole

agent:
  rollout_steps: 8192
  batch_size: 2048
  epochs: 4
  hidden: [64, 64]
  normalize_observations: false
  normalize_rewards: false
env:
  vector: true
train:
  envs: 256
  steps: 737280
  log_every_steps: 8192
checkpoint:
  every_steps: 245760
eval:
  every_steps: 0
