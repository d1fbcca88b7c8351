# Every key can be set on the command line, as in `train.steps=100000`. See docs/config.md.
defaults:
  - agent: dqn
  - env: carla_stub
  - budget: laptop
  - runtime: auto
  - _self_

seed: 0

train:
  steps: 20000
  envs: 1 # in each runner
  runners: 0 # processes that step envs in parallel
  threads: 1
  init_from: null # a run whose weights to start from
  log_every_steps: 1000
  timeout_s: 60 # without a sign of life, outside the env, before the trainer counts as hung
  retries: 3 # failures in a row with no progress before the run gives up

eval:
  every_steps: 10000 # 0 for never
  episodes: 5
  max_steps: 2000 # in each episode

replay:
  capacity: auto

checkpoint:
  every_steps: 5000
  keep: 3

run:
  root: auto # ./runs, or a shorter folder if that passes the path limit
  name: auto
  path_limit: auto
