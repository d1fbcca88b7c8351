defaults:
  - shared/network@_here_
  - shared/replay@_here_
  - _self_

name: dqn
batch_size: 32 # transitions in each update
update_every_steps: 4
target_every_steps: 400 # env steps between two copies to the target network
n_step: 5
normalize_observations: true
prioritized: true
double: true # double Q-learning
dueling: true # separate heads for the value and the advantages
epsilon: [[0, 1.0], [6000, 0.02]] # the share of random actions
temperature: null # explore with the softmax of the Q-values over this, in place of epsilon
quantiles: null # learn this many quantiles of each action's return, such as 32, in place of only its mean
random_shifts: 0 # in updates, move each picture at random by up to this many pixels, such as 4
