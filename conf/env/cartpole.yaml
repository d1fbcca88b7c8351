defaults:
  - gym
  - _self_

id: CartPole-v1
