# A co-simulation FMU of FMI 2 or 3. See docs/fmu.md. Without Docker, first: pip install -e '.[fmu]'
defaults:
  - gym
  - _self_

id: harness.envs.simulators.fmu:Fmu
kwargs:
  fmu: null # the FMU's file; null is four water tanks, with inputs and a reward of their own
  inputs: null # what the agent sets, as {name: [low, high]}; null is all inputs, within their min and max
  outputs: null # the variables that the agent sees; null is all outputs
  reward: null # module:function, or a variable of the FMU
  end: null # module:function or a variable, which is true when the episode is over
  step_seconds: null # simulated time for one action; null is the FMU's step size
  episode_seconds: null # null is up to the FMU's stop time, and inf has no limit
  start_seconds: null # null is the FMU's start time
  parameters: {} # parameters, start values and constant inputs, as {name: value}
  random_parameters: null # the same, drawn for each episode from {name: [low, high]}
  continuous: false # give integer and boolean inputs as numbers to round, and not as choices
  tolerance: null # for the FMU's solver; null leaves that to the FMU
  reuse_instance: null # true resets the FMU between episodes, and false makes it anew; null goes by its exporter
files: [fmu]
pip: [fmpy==0.3.32, pythonfmu==0.7.0]
