# @package _global_
eval:
  max_steps: 27000 # the usual limit of 108,000 frames
