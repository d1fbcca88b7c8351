# The built-in driving simulator. See docs/envs.md.
defaults:
  - gym
  - _self_

id: harness.envs.driving:CarlaStub-v0
kwargs:
  size: 64 # pixels a side, 16 to 300
  continuous: false
  noise: 0.0 # the sensor's standard deviation, as a share of full brightness
  leak_kib_per_step: 0
frame_stack: 4
sidecar: true
