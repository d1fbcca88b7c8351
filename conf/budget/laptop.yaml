memory: 4GiB # the trainer's and the simulator's caps together
sim_memory: auto
disk: null # what is free
cpus: null # all
gpus: 0
