# Any Gymnasium env: env=gym env.id=my_module:MyEnv-v0 env.code=. See docs/envs.md.
id: ??? # a Gymnasium id, module:Id, or module:Class
kwargs: {} # arguments for making the env
reset_options: {} # given to every reset()
wrappers: [] # each a class's full name, or {_target_: that name, and its arguments}
vector: false # step all of a host's envs in the env's own vector implementation
action_mask: auto # play only what the env's mask allows; auto is true where the env gives one
leave_out: [] # parts of the observation that the agent does not see
clip_observations: null # a largest size or [low, high], for all floats or as {part: ...}
one_hot: auto # false gives Discrete and MultiDiscrete observations as plain numbers
channels: auto # first or last, for a picture whose shape does not say where its channels are
picture_scale: auto # stretch pictures that fill little of their space's range; bounds never does
frame_stack: 1 # how many of the latest observations the agent sees
clip_reward: false # learn from rewards clipped to -1..1; returns are reported unclipped
score: own # returns are the env's own, from under every wrapper; wrapped reports what the wrappers give
units: own # a demonstrator and given data are for the env itself; wrapped says that they are for it under its wrappers
info_keys: [] # numbers in `info` to average into metrics.csv

code: null # a folder with your own modules
include: [] # files in `code` to archive although they are ignored, linked or look like secrets
data: [] # folders and files to mount read-only, at the same path
files: [] # the names of those `kwargs` that are paths, so that their files reach every worker
pip: [] # packages, requirements files, project folders and wheels to add to the image
requirements: auto # also add what the pyproject.toml or requirements.txt in `code` asks for; or false
apt: [] # Debian packages to add to the image
variables: {} # environment variables for the env and your code; they are stored
secrets: [] # names of variables that are read from your environment at each start, and never stored
not_secret: [] # keys whose values only look like secrets

sidecar: false # run the env in a container of its own, with its own memory cap
server: null # a simulator that is a program of its own; see docs/servers.md
network: false # give the containers a network
timeout_s: 60 # seconds for one step or reset
start_timeout_s: 600 # seconds for starting the env and its first reset
max_rebuild_steps: 30000 # a longer episode is cut short after a failure, not played again
save_state_every_steps: 5000 # for an env that can save an episode, as many FMUs can; 0 for never
carry_state: true # keep what get_state gives, of the env and each wrapper, and Gymnasium's normalizers
ignore_state: [] # attributes of the env on which no episode depends, so that a restart need not keep them
isolate: auto # a process for each env; auto is true where two copies in one process disturb each other
skip_failing_episodes: false # cut short an episode in which the env raises twice at the same step
