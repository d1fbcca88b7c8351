# @package _global_
# Plain DQN on eight Pongs with the Nature CNN, as it is timed on two cores beside Stable-Baselines3.
defaults:
  - override /agent: dqn
  - override /env: atari

agent:
  lr: 0.0001
  batch_size: 32
  learning_starts: 1000
  update_every_steps: 4
  target_every_steps: 1000
  n_step: 1
  prioritized: false
  double: false
  dueling: false
  normalize_observations: false
  epsilon: 0.05
  conv: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
  conv_hidden: 512
env:
  vector: true
train:
  envs: 8
  overlap: true
  steps: 4800
checkpoint:
  every_steps: 2400
replay:
  capacity: 50000
eval:
  every_steps: 0
