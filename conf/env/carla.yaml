# The real CARLA simulator. It has not been run against a real server: see docs/carla.md.
defaults:
  - gym
  - _self_

id: harness.envs.driving:${if_set:kwargs.experiment,CarlaExperiment-v0,Carla-v0}
kwargs:
  experiment: null # your task, as module:Class in env.code; null is lane keeping
  # The class's constructor gets these five as one dict. What is not set, it may fill in itself.
  hero: {} # blueprint, sensors and spawn_points
  background_activity: {} # n_vehicles, n_walkers, tm_hybrid_mode and seed
  town: null # null is Town04
  weather: null # a preset's name, parameters, or a list for episodes to draw from; null is the town's own
  config: {} # anything else that the class reads
  timestep: 0.05 # seconds of one tick
  ticks_per_step: null # null is 1, and 2 in lane keeping
  enable_map_assets: true # false leaves buildings, plants and the like out of a town that ends in _Opt
  timeout_s: 30 # seconds to wait for the server's answer, or for a sensor's data
  size: null # lane keeping's pixels a side; null is 64
  continuous: null # true gives lane keeping a pedal and a wheel
frame_stack: ${if_set:kwargs.experiment,1,4} # an experiment's class may stack frames itself
pip: [carla==0.9.16]
sidecar: true
server:
  image: carlasim/carla:0.9.16
  command: [/bin/bash, CarlaUE4.sh, -RenderOffScreen, -nosound, "-carla-rpc-port={port}"]
  ports: 4 # RPC, streaming, secondary, and the traffic manager
  default_port: 2000
  memory: 8GiB
  gpus: 1
