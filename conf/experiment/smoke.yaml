# @package _global_
# The main job in small: every part of a run, in well under a minute.
defaults:
  - override /agent: dqn
  - override /env: carla_stub
  - override /budget: small

agent:
  learning_starts: 100
env:
  kwargs:
    size: 32
train:
  steps: 400
  log_every_steps: 100
eval:
  every_steps: 200
  episodes: 1
checkpoint:
  every_steps: 200
