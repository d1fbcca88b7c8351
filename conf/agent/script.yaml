# Your own training script. See docs/own-script.md.
defaults:
  - _self_
  - override /env@_global_.env: none

name: script
path: null # a file in env.code, which is the current folder by default
args: [] # its arguments; with no path, the whole command
settings: {} # run.settings, or for a script without harness.job, more arguments: --name=value
uses_job: auto # whether it uses harness.job; auto reads its imports
packages: auto # own is the versions that the script pins, and harness overrules them with ours; auto is own
python: auto # the Python that it needs, such as "3.10"; auto is the requires-python of its files
image: null # your own image, in which a script without harness.job runs as it is
venv: null # the same for runtime=local: the folder of your own virtual or conda environment
max_capacity: 1000000 # the most that replay.capacity=auto picks, for run.replay()
