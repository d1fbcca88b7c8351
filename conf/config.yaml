# Every key can be set on the command line, as in `train.steps=100000`. docs/keys.md is made from the comments here.
defaults:
  - _self_ # first, so that an env can change what follows
  - env: carla_stub
  - agent: dqn
  - budget: laptop
  - runtime: auto
  - launcher: here
  - override hydra/launcher: harness
  # The harness has its own logs and help, and starts sooner without Hydra's.
  - override hydra/job_logging: null
  - override hydra/hydra_logging: null
  - override hydra/help: null
  - override hydra/hydra_help: null

seed: 0 # decides every random number of the run

train:
  steps: 20000 # env steps in all, rounded up to a whole step of all envs
  envs: 1 # envs in each runner; a run may have 4,096 in all
  runners: 0 # processes that step envs in parallel
  threads: 1 # threads for learning; another number gives other weights, unless the updates are compiled
  overlap: false # step the envs while the agent learns; see docs/speed.md
  portable: auto # the same weights on any x86-64 CPU with AVX2; auto is true for the default networks on a CPU
  mix_seeds: true # mix the run's seed into a constant with which your code seeds itself
  init_from: null # weights to start from: RUN, RUN@STEP, a checkpoint's folder or a snapshot's file
  demonstrator: null # your controller, as module:function or module:Class, to play the first steps; see docs/data.md
  demonstrator_steps: 1000 # env steps that it plays; they count towards `steps`
  offline: false # learn from replay.start_from alone; `steps`, and every other key in steps, then counts updates
  log_every_steps: 1000 # steps for each row of metrics.csv
  timeout_s: 60 # seconds without a sign of life, outside the env, before the trainer counts as hung
  time_limit: null # a checkpoint and a stop after this long, as in 11h; each start has the whole of it
  retries: 3 # failures in a row with no progress before the run gives up

eval:
  every_steps: 10000 # how often the greedy policy is played during training; 0 for never
  episodes: 5 # episodes in each evaluation
  best_episodes: auto # episodes that choose the best policy; auto is 4 for each of eval.episodes, up to 20
  max_steps: auto # the longest episode of an evaluation; auto is to the env's own end, and env=atari has 27000
  seed: 0 # another number gives other episodes
  env_state: trained # a curriculum's state in evaluation: that of the policy's step, the run's latest, or the initial one

replay:
  capacity: auto # transitions in the replay buffer; auto is what fits in RAM, up to agent.max_capacity
  start_from: null # data to fill it with first: a Minari dataset's folder, recordings or a run; see docs/data.md
  checksum: auto # of that data, which is refused if it has another; auto is what the plan finds

checkpoint:
  every_steps: 5000 # steps between two checkpoints
  every_s: 600 # the most seconds between two checkpoints; 0 for no limit
  keep: 3 # how many checkpoints are kept
  snapshot_every_steps: 0 # keep the policy alone this often, for good; 0 for never

record: # training episodes; see docs/results.md
  every_episodes: 0 # record every nth training episode; 0 for none
  above_return: null # also record each episode with a higher return
  disk: auto # for all recordings, of which the oldest make room; auto is up to 1GiB of what budget.disk leaves

track:
  mlflow: null # the URL of an MLflow server to send metrics to
  wandb: null # send metrics to Weights & Biases, or write them for a later `wandb sync`
  project: harness # the experiment in MLflow, and the project in W&B

callbacks: [] # each a class's full name, or {_target_: that name, and its arguments}; see docs/own-agent.md

run:
  root: auto # the folder that holds runs; auto is ./runs, or a shorter one if that passes the path limit
  name: auto # the run's folder in the root; auto makes a name up
  path_limit: auto # the longest path; auto is 260 on Windows, 1024 on macOS and 4096 elsewhere
  if_exists: refuse # with resume, the same command starts a run, goes on with it, or finds it done

# For -m and `search`. See docs/sweeps.md.
sweep:
  memory: auto # for all live jobs and the sweep's own processes; auto is three quarters of what is free
  cpus: auto # for all live jobs; auto is all of the machine's
  address: null # the address of a Ray cluster that you run

search:
  space: null # a YAML file, or the space itself; by default agent.lr from 1e-5 to 1e-2
  trials: 16 # how many settings are tried
  metric: auto # the column of metrics.csv by which trials are compared; auto is eval_return where trials are evaluated, and else return
  episodes: 20 # the fewest episodes that a trial's score rests on
  mode: max # whether a high or a low value is better
  grace_steps: auto # steps before a trial can be stopped; auto is a quarter of train.steps
  reduction: 2 # at each comparison, one trial in this many goes on
  seed: 0 # decides which settings are drawn
