# Any Gymnasium env: env=gym env.id=my_module:MyEnv-v0 env.code=.
id: ???
kwargs: {}
code: null
frame_stack: 1
sidecar: false
network: false
timeout_s: 60 # for one step or reset
start_timeout_s: 600 # for starting the env and its first reset
max_rebuild_steps: 30000 # a longer episode is cut short after a failure, not played again
carry_state: true # use get_state and set_state, if the env has both
