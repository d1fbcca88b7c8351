# @package _global_
# TD7 on MuJoCo's HalfCheetah, with the settings of its paper. See docs/td7.md.
defaults:
  - override /agent: td7
  - override /env: gym
  - override /budget: small

agent:
  learning_starts: 25000
  policy_checkpoints: true
env:
  id: HalfCheetah-v4
  pip: [mujoco==4.2.0, imageio==2.39.0]
train:
  steps: 300000
eval:
  every_steps: 25000
  episodes: 10
