# An RLlib config in the style of CARLA's own example. docs/carla.md trains it.
framework: torch
num_workers: 1
num_cpus_per_worker: 4
rollout_fragment_length: 8
timesteps_per_iteration: 10000
train_batch_size: 32
learning_starts: 2000
buffer_size: 10000
lr: 0.0005
exploration_config:
  type: SoftQ
  temperature: 0.5
hiddens: [256, 512]
model:
  dim: 300
  conv_filters:
    - [16, [5, 5], 4]
    - [24, [5, 5], 2]
    - [32, [5, 5], 2]
    - [48, [3, 3], 1]
    - [64, [3, 3], 2]
    - [96, [3, 3], 2]
    - [256, [5, 5], 1]

env_config:
  carla:
    host: localhost
    timeout: 20.0
    timestep: 0.05
    enable_map_assets: false
  experiment:
    town: Town05_Opt
    weather: ClearNoon
    hero:
      blueprint: vehicle.audi.tt
      sensors:
        birdview: {type: sensor.birdview, size: 300, radius: 15}
        crash: {type: sensor.other.collision}
    background_activity:
      n_vehicles: 10
      n_walkers: 5
      tm_hybrid_mode: true
    others:
      framestack: 4
      most_idle_steps: 100
      most_steps: 2000
