# Another game: env.id=ale_py:ALE/Breakout-v5. Without Docker, first: pip install -e '.[atari]'
defaults:
  - gym
  - shared/atari_evaluation
  - _self_

id: ale_py:ALE/Pong-v5
kwargs:
  frameskip: 1 # the wrapper skips frames
wrappers:
  - _target_: gymnasium.wrappers.AtariPreprocessing
    noop_max: 30
    frame_skip: 4
    screen_size: 84
frame_stack: 4
clip_reward: true
pip: [ale-py==0.12.1, opencv-python-headless==5.1.0.95]
