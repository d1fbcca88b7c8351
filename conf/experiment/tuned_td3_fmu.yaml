# @package _global_
# TD3 on the water tanks of env=fmu. See docs/fmu.md.
defaults:
  - override /agent: td3
  - override /env: fmu
  - override /budget: small

agent:
  hidden: [64, 64]
  gamma: 0.8
  lr: [[0, 0.003], [30000, 0.0002]]
  exploration_noise: 0.2
  target_noise: 0.1
  normalize_observations: true
train:
  steps: 30000
