# @package _global_
# SAC on the thermostats of a small office. See docs/energyplus.md.
defaults:
  - override /agent: sac
  - override /env: energyplus
  - override /budget: small

env:
  info_keys: [energy_kwh, occupied_hours, dissatisfied_hours]
agent:
  hidden: [64, 64]
  lr: [[0, 0.002], [12000, 0.0003]]
  gamma: 0.95
  tau: 0.02
  normalize_observations: true
  normalize_rewards: true
  initial_alpha: 0.05
  learning_starts: 1000
  updates_at_once: 2
train:
  steps: 12000
  envs: 4
eval:
  every_steps: 0 # A few episodes say more of their seasons than of the policy.
