name: dqn

lr: 0.0005
gamma: 0.99
batch_size: 32
learning_starts: 1000
update_every_steps: 4
target_every_steps: 400
grad_clip: 10.0

double: true
dueling: true
n_step: 3
prioritized: true
priority_alpha: 0.6
priority_beta: 0.4

# Exploration falls in a straight line over the run's first epsilon_steps steps.
epsilon_start: 1.0
epsilon_end: 0.02
epsilon_steps: 6000

hidden: [256, 256] # layers for vectors
conv: [[16, 8, 4], [32, 4, 2], [32, 3, 1]] # layers for images: channels, kernel, stride
conv_hidden: 256

max_capacity: 1000000 # the most that replay.capacity=auto picks
