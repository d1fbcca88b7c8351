defaults:
  - laptop
  - _self_

memory: 2GiB
