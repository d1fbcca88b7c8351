# What DQN, PPO, SAC and TD3 share. A schedule is a number, or points such as [[0, 0.001], [50000, 0.0001]].
lr: 0.0005 # Adam's learning rate
gamma: 0.99 # the discount
grad_clip: 10.0 # the largest norm of a gradient; null for no limit
adam_eps: 1.0e-8 # Adam's epsilon
noise_correlation: 0.0 # how much of one step's exploration carries over to the next, from 0 up to 1
normalize_observations: false # scale vectors by their running mean and deviation
normalize_rewards: false # scale rewards by the running deviation of the discounted return

hidden: [256, 256] # the sizes of the layers for vectors
activation: relu # what follows each layer
conv: [[16, 8, 4], [32, 4, 2], [32, 3, 1]] # layers for images: channels, kernel, stride, and perhaps `same` to pad; a kernel or a stride may be [height, width]
conv_hidden: 256 # the size of the layer after those; with null, the heads of DQN and PPO take the last map as it is
head_hidden: [] # more layers, which each head has for itself, as in [256, 512]
head_activation: relu # what follows each of those
layer_norm: false # in each layer of `hidden`, and in `conv_hidden`
orthogonal_init: false # begin with orthogonal weights

compiled: auto # updates in the harness's own kernels; auto is true on a CPU, unless the compiler refuses your code

module: null # your own RLModule, as my_module:MyModule, found through env.code
learner: null # your own Learner, whose loss is used
model: {} # more model_config for the module
