# @package _global_
# DQN on the default crossing of env=sumo. See docs/sumo.md.
defaults:
  - override /agent: dqn
  - override /env: sumo
  - override /budget: small

agent:
  hidden: [64, 64]
  layer_norm: true
  batch_size: 128
  lr: [[0, 0.001], [10000, 0]]
  prioritized: false
  gamma: 0.9
  n_step: 3
  update_every_steps: 1
  target_every_steps: 200
  learning_starts: 500
  epsilon: [[0, 0.5], [3000, 0.02]]
train:
  steps: 10000
eval:
  every_steps: 5000
  episodes: 3
  best_episodes: 3
