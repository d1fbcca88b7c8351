defaults:
  - shared/network@_here_
  - shared/replay@_here_
  - _self_

name: dqn
batch_size: 32
update_every_steps: 4
target_every_steps: 400
n_step: 5
normalize_observations: true
prioritized: true
double: true
dueling: true
epsilon: [[0, 1.0], [6000, 0.02]] # a schedule
