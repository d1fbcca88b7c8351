"""Gives `agent.config` to an RLlib config. RLlib would take a mistyped or outdated key in silence."""

import dataclasses
import difflib
import inspect
from functools import partial
from typing import Any

from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from harness.config import literals
from harness.config.agents import RllibConfig
from harness.envs.code import find
from harness.errors import Refused

# RLlib's setters, for the settings that are more than an attribute.
SETTERS = ("rl_module", "multi_agent", "learners", "env_runners", "training", "evaluation", "callbacks")
# What the harness sets, and its own key for each.
OURS = {
    "env": "env.id",
    "env_config": "env.kwargs",
    "seed": "seed",
    "num_env_runners": "train.runners",
    "num_workers": "train.runners",
    "num_rollout_workers": "train.runners",
    "num_envs_per_env_runner": "train.envs",
    "num_envs_per_worker": "train.envs",
}
# Other spellings that RLlib takes.
ALIASES = {
    "lambda": "lambda_",
    "num_sgd_iter": "num_epochs",
    "create_env_on_driver": "create_env_on_local_worker",
    "input": "input_",
    "custom_eval_function": "custom_evaluation_function",
}
DEPRECATED = -1  # RLlib's value for a setting that it has dropped

# What only RLlib's old API stack reads, after what does the same now. None if nothing does.
REPLACED = {
    "agent.config.model_config": "model hiddens q_model_config policy_model_config",
    "agent.config.model_config.vf_share_layers": "vf_share_layers",
    "agent.config.minibatch_size": "sgd_minibatch_size",
    "agent.config.lr, which takes a schedule": "lr_schedule",
    "agent.config.entropy_coeff, which takes a schedule": "entropy_coeff_schedule",
    "agent.config.actor_lr, critic_lr and alpha_lr": "optimization optimization_config",
    "agent.config.num_steps_sampled_before_learning_starts": "learning_starts",
    "agent.config.train_batch_size_per_learner": "replay_batch_size train_batch_size",
    "agent.config.lambda_=1": "use_gae",
    "agent.config.replay_buffer_config": (
        "prioritized_replay prioritized_replay_alpha prioritized_replay_beta prioritized_replay_eps "
        "replay_sequence_length worker_side_prioritization"
    ),
    "agent.config.env_to_module_connector, or env.wrappers=[gymnasium.wrappers.NormalizeObservation]": (
        "observation_filter"
    ),
    "agent.config.learner_class, with its own configure_optimizers_for_module": (
        "optimizer opt_type decay momentum adam_epsilon _separate_vf_optimizer _lr_vf"
    ),
    "agent.config.rl_module_spec, with your own RLModule": (
        "exploration_config noisy sigma0 categorical_distribution_temperature _use_beta_distribution"
    ),
    "env.clip_reward=true": "clip_rewards",
    "budget.gpus": "num_gpus",
    "env.wrappers": "preprocessor_pref observation_fn",
    "replay.capacity": "buffer_size",
    None: (
        "compress_observations sample_collector remote_worker_envs remote_env_batch_wait_ms render_env "
        "enable_tf1_exec_eagerly sampler_perf_stats_ema_coef eager_tracing eager_max_retraces "
        "tf_session_args local_tf_session_args simple_optimizer _fake_gpus fake_sampler "
        "policy_map_capacity policy_states_are_swappable shuffle_buffer_size export_native_model_files "
        "checkpoint_trainable_policies_only keep_per_episode_custom_metrics before_learn_on_batch "
        "num_multi_gpu_tower_stacks minibatch_buffer_size replay_proportion replay_buffer_num_slots "
        "learner_queue_timeout _deterministic_loss _disable_preprocessor_api _disable_action_flattening "
        "enable_rl_module_and_learner enable_env_runner_and_connector_v2"
    ),
}
OLD_STACK = {key: new for new, keys in REPLACED.items() for key in keys.split()}


def apply_settings(rllib: Any, settings: RllibConfig, *, is_resumed: bool = False) -> None:
    """Gives the settings to RLlib's config, and refuses those that it would ignore.

    A resumed run cannot change its settings, so it is not refused for one that has no effect.
    """
    values = _decoded(settings)
    if settings.lr:
        values["lr"] = settings.lr
    setters = {key: name for name in SETTERS for key in inspect.signature(getattr(rllib, name)).parameters}
    if "capacity" in values.get("replay_buffer_config", {}):
        raise Refused("The planner sets RLlib's buffer size. Use replay.capacity for it.")
    for given, value in values.items():
        key = ALIASES.get(given, given)
        if key != given and key in values:
            raise Refused(f"agent.config.{given} and agent.config.{key} are one setting. Give only one.")
        if key in OURS:
            raise Refused(f"The harness sets agent.config.{key}. Use {OURS[key]} for it.")
        if not is_resumed:
            _refuse_ignored(rllib, key, value)
        if key in setters:
            if key == "policies" and isinstance(value, list | tuple):
                value = set(value)
            getattr(rllib, setters[key])(**{key: value})
        elif hasattr(rllib, key):
            rllib.update_from_dict({key: value})
        else:
            hint = _hint(key, [name for name in (*vars(rllib), *setters) if name not in OLD_STACK])
            raise Refused(
                f"RLlib's {settings.algorithm} has no setting {given}, given in agent.config.{hint}"
            )
    if not (is_resumed or "rl_module_spec" in values or "learner_class" in values) and is_rllibs(rllib):
        _check_model_config(rllib)


def _refuse_ignored(rllib: Any, key: str, value: Any) -> None:
    """Refuses a setting that RLlib would take and not use.

    A value that RLlib has anyway does no harm, and a user's config class reads the keys that it adds.
    """
    present = getattr(rllib, "num_gpus_per_learner" if key == "num_gpus" else key, None)
    if key == "train_batch_size" and rllib._train_batch_size_per_learner is None:  # It stands in for that.
        return
    rllibs_class = next(kind for kind in type(rllib).__mro__ if kind.__module__.startswith("ray."))
    if hasattr(rllib, key) and (value == present or not hasattr(rllibs_class(), key)):
        return
    is_impalas_epsilon = key == "epsilon" and hasattr(rllib, "opt_type")
    if key in OLD_STACK or is_impalas_epsilon or present == DEPRECATED:
        replacement = OLD_STACK.get(key)
        remedy = f"Use {replacement}" if replacement else "Leave it out"
        raise Refused(
            f"agent.config.{key} is for RLlib's old API stack, and agent=rllib runs the new one. {remedy}."
        )
    if inspect.ismethod(present) and key not in ("framework", "callbacks"):
        raise Refused(f"agent.config.{key} names a group of settings. Put each directly under agent.config.")


def _check_model_config(rllib: Any) -> None:
    known = [field.name for field in dataclasses.fields(DefaultModelConfig)]
    known += [*rllib._model_config_auto_includes, "head_fcnet_use_layernorm"]
    for key in rllib.model_config:
        if key not in known:
            hint = _hint(key, known) or " Your own module, in agent.config.rl_module_spec, may read any key."
            raise Refused(f"RLlib's default module would ignore agent.config.model_config.{key}.{hint}")


def is_rllibs(rllib: Any) -> bool:
    """Says whether the algorithm and its config class are both RLlib's own."""
    return all(kind.__module__.startswith("ray.") for kind in (type(rllib), rllib.algo_class))


def _hint(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _decoded(settings: RllibConfig) -> dict[str, Any]:
    """Returns agent.config with the tuples, arrays and named objects that it stands for."""
    finder = partial(find, "agent.config")
    return {key: literals.decoded(value, finder) for key, value in settings.config.items()}
