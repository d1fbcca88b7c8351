defaults:
  - shared/network@_here_
  - shared/replay@_here_
  - _self_

name: td3
lr: 0.001
batch_size: 128
tau: 0.01 # how far the targets move at each update of the actor
policy_delay: 2 # critic updates for each of the actor
exploration_noise: 0.1 # a schedule; actions run from -1 to 1
target_noise: 0.2
target_noise_clip: 0.5
