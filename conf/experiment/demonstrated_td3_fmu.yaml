# @package _global_
# tuned_td3_fmu in a sixth of the steps, of which the tanks' controller plays the first. See docs/data.md.
defaults:
  - tuned_td3_fmu
  - _self_

agent:
  imitation: 10.0 # The controller is good, and its steps show little else.
train:
  steps: 5000
  demonstrator: harness.envs.simulators.fmu:controller
  demonstrator_steps: 3000
