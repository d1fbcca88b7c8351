# What DQN, SAC and TD3 share.
learning_starts: 1000
update_every_steps: 1
n_step: 1
prioritized: false
priority_alpha: 0.6
priority_beta: 0.4
max_capacity: 1000000 # the most that replay.capacity=auto picks
