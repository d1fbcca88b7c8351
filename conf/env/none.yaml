# For a script that makes its own envs, or has none.
defaults:
  - gym
  - _self_

id: none
