# @package _global_
# The same DQN as bench_cartpole, on 84x84x3 frames with the Nature CNN.
defaults:
  - override /agent: dqn
  - override /env: carla_stub

agent:
  lr: 0.0001
  batch_size: 32
  learning_starts: 500
  update_every_steps: 4
  target_every_steps: 500
  n_step: 1
  prioritized: false
  double: false
  dueling: false
  normalize_observations: false
  epsilon: 0.05
  conv: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
  conv_hidden: 512
env:
  kwargs:
    size: 84
  frame_stack: 1
  sidecar: false
train:
  steps: 1800
checkpoint:
  every_steps: 900
replay:
  capacity: 50000
eval:
  every_steps: 0
