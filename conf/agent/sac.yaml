defaults:
  - shared/network@_here_
  - shared/replay@_here_
  - _self_

name: sac
lr: 0.001
critic_hidden: null # the critics' layers for vectors; null is the same as `hidden`
batch_size: 128 # transitions in each update
tau: 0.01 # how far the targets move at each update
adam_eps: 1.0e-7
initial_alpha: 0.2 # the first temperature
learn_alpha: true # false keeps the temperature at initial_alpha
target_entropy: null # what the temperature aims for; null is minus the number of action dimensions
imitation: auto # how strongly the actor is kept near given actions; auto is 0.4 under train.offline, and else 0
