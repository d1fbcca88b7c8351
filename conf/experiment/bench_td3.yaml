# @package _global_
# TD3 on Pendulum with one update of batch 256 at every step, as it is timed beside its peers.
defaults:
  - override /agent: td3
  - override /env: pendulum

agent:
  lr: 0.0003
  batch_size: 256
  learning_starts: 500
  tau: 0.005
  hidden: [256, 256]
train:
  steps: 1400
checkpoint:
  every_steps: 700
replay:
  capacity: 50000
eval:
  every_steps: 0
