defaults:
  - auto
  - _self_

kind: docker
