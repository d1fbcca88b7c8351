# The defaults of env.server, for a simulator that is a program of its own. See docs/servers.md.
command: [] # starts one server, in the foreground; {port} is a free port
image: null # the image that it runs in; null is the run's own, or this machine with runtime=local
ports: 1 # how many ports in a row it needs, from {port} on
default_port: null # where it listens if the command has no {port}; there can then be only one server
ready: connect # how to tell that it is up: connect, listen, none, or your module:function
memory: 1GiB # each server's own cap, out of budget.memory
gpus: 0 # GPUs, which all servers and the trainer share
address: null # HOST:PORT of a server that you run, in place of the keys above; or a list, one for each runner
shared: false # true if one server can hold several envs, each in a world of its own
evaluation: auto # evaluate during training; auto does if the budget has room for one more server
