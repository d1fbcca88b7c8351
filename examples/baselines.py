"""A Stable-Baselines3 script whose model, buffer and normalizer outlive restarts.

python -m harness agent=script agent.path=examples/baselines.py env=pendulum env.pip=[stable-baselines3]
"""

from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import VecNormalize

from harness import job, sb3

run = job.current(lr=1e-3, width=64, buffer_size=100_000)
envs = VecNormalize(sb3.envs())
model = SAC(
    "MlpPolicy",
    envs,
    learning_rate=run.settings["lr"],
    buffer_size=run.settings["buffer_size"],
    policy_kwargs={"net_arch": [run.settings["width"]] * 2},
    seed=run.seed,
    device=run.device,
)
sb3.learn(model)  # in place of model.learn(total_timesteps)
model.save("model.zip")
envs.save("normalizer.pkl")
