# @package _global_
# Plain DQN, as it is timed beside its peers. See docs/benchmarks.md.
defaults:
  - override /agent: dqn
  - override /env: cartpole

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
  hidden: [256, 256]
train:
  steps: 25000
replay:
  capacity: 50000
eval:
  every_steps: 0
