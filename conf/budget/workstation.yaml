defaults:
  - laptop
  - _self_

memory: 16GiB
