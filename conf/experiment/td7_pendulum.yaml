# @package _global_
# A small TD7 on Pendulum. See docs/td7.md.
defaults:
  - override /agent: td7
  - override /env: pendulum
  - override /budget: small

agent:
  width: 64
  embedding_size: 64
  batch_size: 128
  lr: 0.001
  target_every_updates: 50
train:
  steps: 12000
