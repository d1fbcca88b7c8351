defaults:
  - shared/network@_here_
  - _self_

name: ppo
lr: 0.0003
grad_clip: 0.5
normalize_observations: true
normalize_rewards: true
hidden: [64, 64]
activation: tanh
critic_hidden: null # the critics' layers for vectors; null is the same as `hidden`

rollout_steps: 1024 # steps in each rollout, over all envs together
batch_size: 64 # transitions in each update
epochs: 8 # passes over each rollout
gae_lambda: 0.95 # the lambda of generalized advantage estimation
clip: 0.2 # how far the ratio of probabilities may move from 1
value_clip: null # how far a value may move from the one in its rollout
target_kl: null # a rollout's updates end once the KL passes 1.5 times this
normalize_advantages: rollout # over what advantages are normalized; none leaves them as they are
value_coeff: 0.5 # the weight of the value loss
entropy_coeff: 0.0 # the weight of the entropy bonus
initial_log_std: 0.0 # the first log deviation of continuous actions

recurrent: null # gives the networks a memory
recurrent_size: 64 # the size of that memory
sequence_steps: 16 # how far back a gradient reaches through it
