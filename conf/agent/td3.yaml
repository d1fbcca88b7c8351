defaults:
  - shared/network@_here_
  - shared/replay@_here_
  - _self_

name: td3
lr: 0.001
critic_hidden: null # the critics' layers for vectors; null is the same as `hidden`
batch_size: 128 # transitions in each update
tau: 0.01 # how far the targets move at each update of the actor
policy_delay: 2 # critic updates for each of the actor
exploration_noise: 0.1 # the deviation of the noise on actions, which run from -1 to 1
target_noise: 0.2 # the deviation of the noise on the target's actions
target_noise_clip: 0.5 # the largest size of that noise
imitation: auto # how strongly the actor is kept near given actions; auto is 0.4 under train.offline, and else 0
