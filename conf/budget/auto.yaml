# Three quarters of the memory that is free at the start. The same command may get another capacity tomorrow.
defaults:
  - laptop
  - _self_

memory: auto
