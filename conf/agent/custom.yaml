# Your own agent, in the harness's loop. See docs/own-agent.md.
name: custom
target: ??? # a subclass of harness.rl.Agent, as my_module:MyAgent, found through env.code
settings: {} # the fields of its Settings
max_capacity: 1000000 # the most that replay.capacity=auto picks
