# @package _global_
# DQN with quantiles and random shifts drives the built-in simulator, in half of the usual steps. See docs/benchmarks.md.
defaults:
  - override /agent: dqn
  - override /env: carla_stub
  - override /budget: small

agent:
  quantiles: 32
  random_shifts: 1
  gamma: 0.95
  epsilon: [[0, 1.0], [4000, 0.02]]
  lr: [[0, 0.0005], [6000, 0.0005], [10000, 0.00002]]
train:
  steps: 10000
