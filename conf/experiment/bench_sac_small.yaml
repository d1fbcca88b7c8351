# @package _global_
# The same SAC as bench_sac, with two layers of 64 and batches of 100.
defaults:
  - override /agent: sac
  - override /env: pendulum

agent:
  lr: 0.0003
  batch_size: 100
  learning_starts: 500
  tau: 0.005
  hidden: [64, 64]
train:
  steps: 15000
checkpoint:
  every_steps: 5000
replay:
  capacity: 50000
eval:
  every_steps: 0
