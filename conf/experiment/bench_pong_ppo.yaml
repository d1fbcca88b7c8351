# @package _global_
# PPO on eight Pongs with the Nature CNN, as it is timed on two cores beside Stable-Baselines3.
defaults:
  - override /agent: ppo
  - override /env: atari

agent:
  lr: 0.00025
  rollout_steps: 1024
  batch_size: 256
  epochs: 4
  clip: 0.1
  entropy_coeff: 0.01
  normalize_observations: false
  normalize_rewards: false
  conv: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
  conv_hidden: 512
env:
  vector: true
train:
  envs: 8
  overlap: true
  steps: 8192
checkpoint:
  every_steps: 4096
eval:
  every_steps: 0
