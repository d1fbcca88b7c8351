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

rollout_steps: 1024 # over all envs together
batch_size: 64
epochs: 8
gae_lambda: 0.95
clip: 0.2
value_coeff: 0.5
entropy_coeff: 0.0 # a schedule
