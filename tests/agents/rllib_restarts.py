"""A program that trains RLlib's algorithms on one Ray, restarts each, and writes what it saw of them.

python -m tests.agents.rllib_restarts FOLDER [CASE ...]
"""

import copy
import json
import re
import sys
from pathlib import Path

import numpy as np

from harness.storage.checkpoints import Checkpoints
from harness.util import closed_ray
from tests.inprocess import Start

QUICK = {"min_time_s_per_iteration": 0, "model_config": {"fcnet_hiddens": [8]}}
OFF_POLICY = {
    "min_sample_timesteps_per_iteration": 24,
    "rollout_fragment_length": 8,
    "num_steps_sampled_before_learning_starts": 8,
    "train_batch_size_per_learner": 8,
}
ON_POLICY = {"train_batch_size_per_learner": 32, "minibatch_size": 32, "num_epochs": 2}
FALLING = [[0, 0.01], [1000, 0.001]]
PAIR = {
    "policies": ["left", "right"],
    "policy_mapping_fn": {"_object_": "own_classes:own_policy"},
    "replay_buffer_config": {"type": "MultiAgentPrioritizedEpisodeReplayBuffer", "alpha": 0.6, "beta": 0.4},
}
OWN_LEARNER = {
    "learner_class": {"_object_": "rllib_parts:Counting"},
    "_torch_lr_scheduler_classes": [{"_object_": "rllib_parts:halving"}],
}
CASES = {
    "dqn": ("DQN", ["env=cartpole"], OFF_POLICY | {"target_network_update_freq": 20}),
    "sac": ("SAC", ["env=pendulum"], OFF_POLICY | {"alpha_lr": 0.01}),
    "pair": ("DQN", ["env=gym", "env.id=own_classes:Pair"], OFF_POLICY | PAIR),
    "ppo": ("PPO", ["env=cartpole"], ON_POLICY | {"entropy_coeff": FALLING, "lr": FALLING}),
    "own": ("PPO", ["env=cartpole"], ON_POLICY | OWN_LEARNER),
}
NORMALIZED = "env.wrappers=[gymnasium.wrappers.NormalizeReward]"
EVALUATED = {"train_batch_size_per_learner": 80, "evaluation_interval": 1, "evaluation_duration": 2}
LEVELS = ("PPO", ["env=gym", "env.id=score_envs:Levels", NORMALIZED], ON_POLICY | EVALUATED)


def start(folder, case):
    from harness.agents.rllib.algorithm import RllibAlgorithm

    algorithm, env, settings = LEVELS if case == "levels" else CASES[case]
    config = re.sub(r'"(\w+)":', r"\1:", json.dumps(QUICK | settings))  # Hydra takes no quoted keys.
    overrides = ["agent=rllib", f"agent.algorithm={algorithm}", f"agent.config={config}", *env]
    run = Start(folder, *overrides, "train.steps=100000").run
    agent = RllibAlgorithm(run.config, folder, run.step)
    agent.track(run)
    return run, agent


def train(run, agent, iterations):
    turns = run.steps()
    for _ in range(iterations):
        step = next(turns)
        run.advance(agent.iterate()[0] - step)


def learner_facts(learner):
    module_id = next(iter(learner.module.keys()))
    facts = {"lr": [float(each.param_groups[0]["lr"]) for each in learner._named_optimizers.values()]}
    if hasattr(learner, "last_update_ts_by_mid"):
        facts["target updated at"] = int(learner.last_update_ts_by_mid[module_id])
    if hasattr(learner, "curr_log_alpha"):
        facts["log alpha"] = learner.curr_log_alpha[module_id].item()
    if hasattr(learner, "curr_kl_coeffs_per_module"):
        facts["kl"] = learner.curr_kl_coeffs_per_module[module_id].item()
        facts["entropy"] = float(learner.entropy_coeff_schedulers_per_module[module_id].get_current_value())
    if learner._lr_schedulers:
        (schedulers,) = learner._lr_schedulers[module_id].values()
        facts["scheduler steps"] = schedulers[0].last_epoch
    if hasattr(learner, "counts"):
        facts["counts"] = [learner.losses, dict(learner.counts)]
    return facts


def sampled(buffer):
    buffer = copy.deepcopy(buffer)  # RLlib expects new priorities after each sample.
    buffer.rng = np.random.default_rng(0)
    found = []
    for episode in buffer.sample(num_items=16, n_step=1, gamma=0.9, beta=0.4, sample_episodes=True):
        weight = episode.get_extra_model_outputs("weights")
        parts = [episode.get_observations(), episode.get_actions(), episode.get_rewards(), weight]
        found.append([np.asarray(part).tolist() for part in parts])
    return found


def facts(agent):
    algorithm = agent._algorithm
    found = learner_facts(algorithm.learner_group._learner)
    found["runner steps"] = int(algorithm.env_runner.num_env_steps_sampled_lifetime)
    if agent.has_buffer:
        found["buffer size"] = len(algorithm.local_replay_buffer)
        found["sample"] = sampled(algorithm.local_replay_buffer)
    return found


def restart(folder, case):
    run, agent = start(folder, case)
    found = {"fresh": learner_facts(agent._algorithm.learner_group._learner)}
    train(run, agent, 2)
    found["checkpoint bytes"] = run.save("test")
    found["before"] = facts(agent)
    found["footprint"] = agent.buffer_footprint()
    found["reasons"] = run.inexact_reasons
    run, agent = start(folder, case)
    found["after"] = facts(agent)
    train(run, agent, 1)
    found["later"] = facts(agent)
    found["played"] = agent.play(0, 50)
    return found


def scores(folder):
    """Trains a curriculum under a reward wrapper, and plays it after a restart."""
    run, agent = start(folder, "levels")
    step = next(run.steps())
    reached, episodes, metrics = agent.iterate()
    run.advance(reached - step)
    run.save("test")
    run, agent = start(folder, "levels")
    return {
        "episodes": episodes,
        "eval_return": metrics["eval_return"],
        "episodes after a restart": agent.iterate()[1],
        "played": agent.play(0, 100),
        "cut": agent.play(0, 3),
        "played by a new env": agent.play(0, 100, carry=False),
    }


def resume_a_checkpoint_with_only_rllibs_archive(folder):
    checkpoints = Checkpoints(Start(folder, "agent=rllib").folder)
    step = checkpoints.steps()[-1]
    state = checkpoints.read(step)
    files = state.pop("files")
    checkpoints.write(step, state | {"tracked": {}}, files)
    run, agent = start(folder, "sac")
    train(run, agent, 1)
    return [step, run.step]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    sys.path.append(str(Path(__file__).parent.parent / "user_envs"))
    closed_ray.start(root, 4)
    try:
        seen = {case: restart(root / case, case) for case in sys.argv[2:] or CASES}
        if "sac" in seen:
            seen["older"] = resume_a_checkpoint_with_only_rllibs_archive(root / "sac")
        seen["scores"] = scores(root / "scores")
    finally:
        closed_ray.stop(root)
    (root / "seen.json").write_text(json.dumps(seen))
