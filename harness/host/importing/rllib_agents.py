"""Translates the settings of RLlib's DQN, PPO, SAC and TD3, other than their networks."""

import math
from typing import NamedTuple

from harness.host.importing import networks, rllib_keys
from harness.host.importing.translation import Translation, are_sizes, rounded
from harness.host.importing.values import Code, is_class

RAY_1_DQN_FRAGMENT = 4
ADAM_EPSILON = 1e-7  # of RLlib's SAC and TD3
NO_VALUE_CLIP = 1e9
EXPLORATION = "exploration_config"


class Sampling(NamedTuple):
    """RLlib's env runners, and the envs in each."""

    runners: int
    envs_each: int


class Round(NamedTuple):
    """RLlib samples so many steps, and then makes so many updates."""

    steps: int
    updates: int


def translate(translation: Translation, sampling: Sampling, *, is_new: bool) -> int:
    """Returns the least number of steps in one of RLlib's iterations."""
    agent = translation.groups["agent"]
    translation.put({"agent.gamma": translation.number("gamma")}, "gamma")
    _gradient_clipping(translation)
    if agent == "ppo":
        return _ppo(translation)
    translation.skip("num_epochs", "shuffle_batch_per_epoch", why="RLlib ignores it under this algorithm")
    batch_size = _batch(translation, "agent.batch_size")
    _replay(translation)
    each_round = _update_rate(translation, sampling, batch_size)
    if agent == "dqn":
        _dqn(translation, each_round, is_new=is_new)
    elif agent == "sac":
        _sac(translation, each_round, is_new=is_new)
    else:
        _td3(translation, each_round)
    key = translation.spelling(
        "min_sample_timesteps_per_iteration", "min_sample_timesteps_per_reporting", "timesteps_per_iteration"
    )
    return int(max(translation.count(key), each_round.steps))


def _gradient_clipping(translation: Translation) -> None:
    limit = None
    if translation.value("grad_clip") is not None:
        limit = translation.number("grad_clip") or None
    if limit is None or translation.value("grad_clip_by") == "global_norm":
        translation.put({"agent.grad_clip": limit}, "grad_clip", "grad_clip_by")
    else:
        why = "we clip by the norm of the whole gradient"
        translation.lacks("grad_clip", "grad_clip_by", why=why, nearest={"agent.grad_clip": limit})


def _learners(translation: Translation) -> tuple[int, list[str]]:
    """Returns how many learners each take a batch, with the key that says so."""
    count = max(translation.count("num_learners"), 1)
    if count == 1:
        translation.skip("num_learners", why="the trainer is the one learner")
    return count, ["num_learners"] if count > 1 else []


def _batch(translation: Translation, ours: str) -> int:
    """Sets one of our keys to the train batch of all learners together, and returns that."""
    learners, keys = _learners(translation)
    each = translation.count("train_batch_size_per_learner", 1)
    size = int(each * learners if each else translation.count("train_batch_size", 1))
    if each:
        translation.put({ours: size}, "train_batch_size_per_learner", *keys)
        translation.skip("train_batch_size", why="train_batch_size_per_learner takes its place")
    else:
        translation.put({ours: size}, "train_batch_size", *keys)
    return size


def _scheduled(translation: Translation, ours: str, key: str) -> None:
    """Translates a key whose schedule the old stack has in another key."""
    if translation.value(f"{key}_schedule"):
        key = translation.spelling(f"{key}_schedule", key)
    translation.put({ours: translation.schedule(key)}, key)


def _ppo(translation: Translation) -> int:
    rollout_steps = _batch(translation, "agent.rollout_steps")
    learners, keys = _learners(translation)
    key = translation.spelling("minibatch_size", "sgd_minibatch_size", "mini_batch_size_per_learner")
    batch_size = translation.count(key, 1) * learners
    if key in translation.given and translation.given[key] is None:  # It then takes the whole batch.
        batch_size = rollout_steps
    translation.put({"agent.batch_size": batch_size}, key, *keys)
    translation.copy(translation.count, {translation.spelling("num_epochs", "num_sgd_iter"): "agent.epochs"})
    same = {
        translation.spelling("lambda_", "lambda"): "agent.gae_lambda",
        "clip_param": "agent.clip",
        "vf_loss_coeff": "agent.value_coeff",
    }
    translation.copy(translation.number, same)
    if translation.value("use_gae") is False:
        translation.put({"agent.gae_lambda": 1.0}, "use_gae", note="whatever lambda is")
    _scheduled(translation, "agent.lr", "lr")
    _scheduled(translation, "agent.entropy_coeff", "entropy_coeff")

    if translation.flag("use_kl_loss") and translation.number("kl_coeff"):
        why = "our loss has no KL term. agent.target_kl would end a rollout's updates once the KL is large"
        translation.lacks("kl_coeff", "use_kl_loss", why=why)
    translation.skip("kl_coeff", "use_kl_loss", why="the KL term is off, as ours is")
    if translation.value("vf_clip_param") != math.inf and translation.number("vf_clip_param") < NO_VALUE_CLIP:
        why = "our value loss has no limit. If returns are large, agent.normalize_rewards=true keeps it small"
        translation.lacks("vf_clip_param", why=why)
    translation.skip("vf_clip_param", why="our value loss has no limit either")
    return rollout_steps


def _replay(translation: Translation) -> None:
    starts = translation.spelling(
        "num_steps_sampled_before_learning_starts",
        "learning_starts",
        "replay_buffer_config.learning_starts",
        "replay_buffer_config.min_size_for_sampling",
    )
    note = "until then, ours plays at random"
    translation.put({"agent.learning_starts": translation.count(starts)}, starts, note=note)
    capacity = translation.spelling("replay_buffer_config.capacity", "buffer_size")
    translation.put({"replay.capacity": translation.count(capacity, 1)}, capacity)

    n_step = translation.value("n_step")
    if are_sizes(n_step) and len(n_step) == 2:
        nearest = {"agent.n_step": int(sum(n_step) // 2)}
        translation.lacks("n_step", why="ours is one number, and not drawn from a range", nearest=nearest)
    else:
        translation.put({"agent.n_step": translation.count("n_step", 1)}, "n_step")

    kind = translation.given.get("replay_buffer_config.type")
    if isinstance(kind, Code) and is_class(kind):
        translation.given["replay_buffer_config.type"] = kind.text
    key = translation.spelling(
        "replay_buffer_config.type", "prioritized_replay", "replay_buffer_config.prioritized_replay"
    )
    if isinstance(translation.given.get("prioritized_replay"), bool):
        key = "prioritized_replay"
    is_prioritized = translation.value(key) is True or "Prioritized" in str(translation.value(key))
    translation.put({"agent.prioritized": is_prioritized}, key)
    translation.skip("replay_buffer_config.type", why=f"{key} takes its place")
    if not is_prioritized:
        return
    for name in ("alpha", "beta"):
        old = f"prioritized_replay_{name}"
        key = translation.spelling(f"replay_buffer_config.{name}", old, f"replay_buffer_config.{old}")
        translation.put({f"agent.priority_{name}": translation.number(key)}, key)
    final = "final_prioritized_replay_beta"
    if translation.number(final) not in (None, translation.settings["agent.priority_beta"]):
        translation.lacks(final, why="our beta does not change")
    translation.skip(final, why="beta does not change")
    translation.skip(
        "prioritized_replay_eps",
        "replay_buffer_config.prioritized_replay_eps",
        why="we add a small one of our own",
    )


def _update_rate(translation: Translation, sampling: Sampling, batch_size: int) -> Round:
    """Works out RLlib's rounds as it does. Its fragment counts the steps of each env, and we count all."""
    is_ray_1 = any(key in translation.given for key in rllib_keys.RAY_1.split())
    is_dqn = translation.groups["agent"] == "dqn"
    key = "rollout_fragment_length"
    if is_ray_1:
        translation.defaults[key] = RAY_1_DQN_FRAGMENT if is_dqn else 1
    n_step = translation.value("n_step")
    longest = int(n_step[-1]) if are_sizes(n_step) and n_step else translation.settings["agent.n_step"]
    fragment = translation.value(key) if translation.value(key) == "auto" else translation.count(key, 1)
    if fragment == "auto":
        fragment = longest
    elif is_ray_1 and is_dqn:
        fragment = max(fragment, longest)

    steps = fragment * sampling.envs_each * max(sampling.runners, 1)
    intensity = translation.number("training_intensity")
    each_round = Round(steps, 1)
    if intensity and intensity > 0:
        # Since Ray 2, it counts the runner in the main process too, although that samples nothing.
        counted = steps if is_ray_1 else fragment * sampling.envs_each * (sampling.runners + 1)
        updates = min(max(intensity * counted / batch_size, 1e-9), 1e9)
        each_round = Round(steps, round(updates)) if updates >= 1 else Round(steps * round(1 / updates), 1)
    ours = {"agent.update_every_steps": each_round.steps, "agent.updates_at_once": each_round.updates}
    translation.put(ours, key, "training_intensity", note="the steps of all envs count")
    return each_round


def _rounds_between_moves(translation: Translation, each_round: Round) -> int:
    """Returns after how many rounds RLlib moves its targets, or 0 if it does so at each update."""
    return math.ceil(translation.count("target_network_update_freq") / each_round.steps)


def _dqn(translation: Translation, each_round: Round, *, is_new: bool) -> None:
    _scheduled(translation, "agent.lr", "lr")
    translation.copy(translation.flag, {"double_q": "agent.double", "dueling": "agent.dueling"})
    every_steps = max(_rounds_between_moves(translation, each_round), 1) * each_round.steps
    is_rounded = every_steps != translation.count("target_network_update_freq")
    note = f"RLlib looks only every {each_round.steps:,} steps" if is_rounded else ""
    networks.put_target_copies(translation, every_steps, "target_network_update_freq", note=note)
    if is_new:
        translation.put({"agent.epsilon": translation.schedule("epsilon")}, "epsilon")
        translation.skip("adam_epsilon", *translation.within(EXPLORATION), why="RLlib's new stack ignores it")
        return

    translation.put({"agent.adam_eps": translation.number("adam_epsilon")}, "adam_epsilon")
    translation.skip("epsilon", why="RLlib's old stack ignores it")
    kind_key = f"{EXPLORATION}.type"
    kind = str(translation.value(kind_key)).rpartition(".")[2]
    if kind in ("SoftQ", "StochasticSampling"):
        key = f"{EXPLORATION}.temperature"
        translation.put({"agent.temperature": translation.number(key)}, kind_key, key)
        return
    names = "initial_epsilon", "final_epsilon", "warmup_timesteps", "epsilon_timesteps"
    keys = [f"{EXPLORATION}.{name}" for name in names]
    first, last = map(translation.number, keys[:2])
    start, length = map(translation.count, keys[2:])
    ours = {"agent.epsilon": [[start, first], [start + max(length, 1), last]]}
    if kind == "EpsilonGreedy":
        translation.put(ours, kind_key, *keys)
    else:
        translation.lacks(kind_key, why="our DQN explores by epsilon or by softmax", nearest=ours)


def _one_learning_rate(translation: Translation, critics: str, others: list[str]) -> None:
    """Sets our one learning rate to that of the critics."""
    rate = translation.schedule(critics)
    differing = [key for key in others if translation.schedule(key) != rate]
    translation.put({"agent.lr": rate}, critics, *(key for key in others if key not in differing))
    for key in differing:
        translation.lacks(key, why="all of our networks have one learning rate, which is set to the critics'")
    translation.skip("lr", why="RLlib ignores it, since each network has a rate of its own")
    translation.put({"agent.adam_eps": ADAM_EPSILON})


def _updates_between_moves(translation: Translation, each_round: Round) -> int:
    return max(_rounds_between_moves(translation, each_round) * each_round.updates, 1)


def _sac(translation: Translation, each_round: Round, *, is_new: bool) -> None:
    new_keys = ["critic_lr", "actor_lr", "alpha_lr"]
    old_keys = [f"optimization.{name}_learning_rate" for name in ("critic", "actor", "entropy")]
    critics, *others = new_keys if is_new else old_keys
    translation.skip(*(old_keys if is_new else new_keys), why="only RLlib's other API stack reads it")
    has_one_rate = translation.value("lr") and not any(key in translation.given for key in new_keys)
    if is_new and has_one_rate:  # as the new stack first had
        _one_learning_rate(translation, "lr", [])
    else:
        _one_learning_rate(translation, critics, others)
    translation.put({"agent.initial_alpha": translation.number("initial_alpha")}, "initial_alpha")
    is_auto = translation.value("target_entropy") in ("auto", None)
    entropy = None if is_auto else translation.number("target_entropy")
    translation.put({"agent.target_entropy": entropy}, "target_entropy")
    networks.put_tau(
        translation, 1 / _updates_between_moves(translation, each_round), "target_network_update_freq"
    )


def _td3(translation: Translation, each_round: Round) -> None:
    _one_learning_rate(translation, "critic_lr", ["actor_lr"])
    delay = translation.count("policy_delay", 1)
    translation.put({"agent.policy_delay": delay}, "policy_delay")
    moves = delay / _updates_between_moves(translation, each_round)
    why = "our targets move only when the actor does"
    networks.put_tau(translation, moves, "target_network_update_freq", note=why)
    noise = translation.number("target_noise") if translation.flag("smooth_target_policy") else 0.0
    translation.put({"agent.target_noise": noise}, "target_noise", "smooth_target_policy")
    translation.put({"agent.target_noise_clip": translation.number("target_noise_clip")}, "target_noise_clip")

    kind_key = f"{EXPLORATION}.type"
    if str(translation.value(kind_key)).rpartition(".")[2] != "GaussianNoise":
        why = "our noise is Gaussian. agent.noise_correlation would make it smooth"
        translation.lacks(*translation.within(EXPLORATION), why=why)
        return
    random_key = f"{EXPLORATION}.random_timesteps"
    start = translation.count(random_key)
    if start == translation.settings["agent.learning_starts"]:
        translation.skip(random_key, why="ours plays at random until agent.learning_starts")
    else:
        translation.lacks(random_key, why="ours plays at random until agent.learning_starts")
    keys = [f"{EXPLORATION}.{name}" for name in ("stddev", "initial_scale", "final_scale", "scale_timesteps")]
    deviation, first, last = map(translation.number, keys[:3])
    end = start + max(translation.count(keys[3]), 1)
    points = [[start, rounded(deviation * first)], [end, rounded(deviation * last)]]
    ours = {"agent.exploration_noise": points[0][1] if first == last else points}
    translation.put(ours, kind_key, *keys, note="for actions that are scaled to -1..1")
