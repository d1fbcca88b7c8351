# @package _global_
# TD3 on the water tanks of env=fmu. See docs/fmu.md.
defaults:
  - override /agent: td3
  - override /env: fmu
  - override /budget: small

agent:
  hidden: [64, 64]
  gamma: 0.95
  normalize_observations: true
train:
  steps: 30000
