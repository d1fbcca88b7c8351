defaults:
  - auto
  - _self_

kind: local
