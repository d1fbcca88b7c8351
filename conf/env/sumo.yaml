# One traffic light of a SUMO net. See docs/sumo.md. Without Docker, first: pip install -e '.[sumo]'
defaults:
  - gym
  - _self_

id: harness.envs.simulators.sumo:TrafficLight
kwargs:
  net: single-intersection/single-intersection.net.xml # your own file, or one of sumo-rl's examples
  routes: single-intersection/single-intersection.rou.xml # one file or a list
  additional: [] # further files for SUMO, such as vehicle types and detectors
  light: null # the id of the light to control, in a net with several
  reward: queue # or diff-waiting-time, pressure, average-speed, or module:function
  observation_class: null # module:Class, in place of sumo-rl's default with the age of the phase
  start_seconds: 0 # the simulation's time at an episode's start
  episode_seconds: 1000 # simulated seconds in an episode
  step_seconds: 5 # simulated seconds between two actions
  yellow_seconds: 2 # between two green phases
  min_green_seconds: 5 # until then, an action that asks for another phase does nothing
  max_green_seconds: null # after this, the light goes on to its next phase
  own_program: false # the light runs the net's program and ignores the actions, for a comparison
  options: [] # further options of SUMO, as in [--scale, 1.5]
  warnings: false # write SUMO's warnings into the log
files: [net, routes, additional]
info_keys: [system_total_waiting_time, system_mean_waiting_time, system_total_stopped, system_backlog]
pip: [libsumo==1.28.0, sumo-data==1.29.0, sumo-rl==1.4.5, sumolib==1.28.0, traci==1.28.0, pettingzoo==1.28.0]
apt: [libx11-6, libxext6, libxrender1, libgl1, libatomic1, libexpat1]
