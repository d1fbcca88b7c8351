"""What Stable-Baselines3, its Zoo, RLlib and CleanRL call our settings."""

import re

# Each answer, and the names that get it. The first of an answer's keys that the agent has decides.
ANSWERS = {
    "agent.lr": "learning_rate actor_lr critic_lr policy_lr q_lr",
    "agent.lr, with a schedule such as [[0,1e-3],[50000,0]]": "anneal_lr lr_schedule",
    "agent.gamma": "discount discount_factor",
    "agent.batch_size": "minibatch_size sgd_minibatch_size num_minibatches",
    "agent.rollout_steps, which counts the steps of all envs": (
        "n_steps num_steps train_batch_size train_batch_size_per_learner rollout_fragment_length"
    ),
    "agent.batch_size, for each update": "train_batch_size train_batch_size_per_learner",
    "agent.n_step": "n_steps",
    "agent.grad_clip": "max_grad_norm",
    "agent.adam_eps": "eps adam_epsilon optimizer_kwargs",
    "agent.hidden": "net_arch fcnet_hiddens",
    "agent.head_hidden": "hiddens head_fcnet_hiddens post_fcnet_hiddens",
    "agent.critic_hidden": "critic_hiddens q_model_config",
    "agent.epsilon or agent.temperature": "exploration_config",
    "agent.hidden, agent.activation, agent.orthogonal_init and their like": "policy_kwargs model_config",
    "agent.activation": "activation_fn fcnet_activation",
    "agent.conv": "conv_filters",
    "agent.conv_hidden": "features_dim",
    "agent.layer_norm": "use_layernorm fcnet_use_layernorm layernorm use_layer_norm",
    "agent.orthogonal_init": "ortho_init",
    "agent.noise_correlation, which is our way to explore smoothly": (
        "use_sde sde_sample_freq use_sde_at_warmup noise_type"
    ),
    "agent.normalize_observations and agent.normalize_rewards": "normalize",
    "agent.normalize_observations": "norm_obs observation_filter",
    "agent.normalize_rewards": "norm_reward",
    "agent.learning_starts": "num_steps_sampled_before_learning_starts",
    "agent.update_every_steps, which counts the steps of all envs": (
        "train_freq train_frequency rollout_fragment_length"
    ),
    "agent.updates_at_once": "gradient_steps training_intensity utd_ratio replay_ratio",
    "agent.target_every_steps": (
        "target_update_interval target_network_update_freq target_network_frequency tau"
    ),
    "agent.tau": "polyak target_update_interval target_network_update_freq target_network_frequency",
    "agent.epsilon, with a schedule such as [[0,1],[10000,0.05]]": (
        "exploration_fraction exploration_initial_eps exploration_final_eps start_e end_e"
    ),
    "agent.double": "double_q",
    "agent.quantiles": "n_quantiles num_atoms n_atoms",
    "agent.random_shifts": "image_pad",
    "agent.prioritized": "prioritized_replay",
    "agent.hindsight": "goal_selection_strategy replay_buffer_class replay_buffer_kwargs her",
    "agent.hindsight_share, which for n sampled goals is n / (n + 1)": "n_sampled_goal",
    "agent.epochs": "n_epochs num_epochs num_sgd_iter update_epochs",
    "agent.gae_lambda": "lambda lambda_ lam",
    "agent.clip": "clip_range clip_param clip_coef",
    "agent.value_clip": "clip_range_vf clip_vloss",
    "agent.value_clip, which limits how far a value moves and not its loss": "vf_clip_param",
    "agent.value_coeff": "vf_coef vf_loss_coeff",
    "agent.entropy_coeff": "ent_coef entropy_coeff_schedule",
    "agent.initial_alpha, with agent.learn_alpha=false to keep it fixed": "ent_coef alpha entropy_coeff",
    "agent.learn_alpha": "autotune",
    "agent.target_kl": "kl_target",
    "agent.normalize_advantages": "normalize_advantage norm_adv",
    "agent.initial_log_std": "log_std_init",
    "agent.recurrent": "use_lstm lstm",
    "agent.recurrent_size": "lstm_hidden_size lstm_cell_size",
    "agent.sequence_steps": "max_seq_len",
    "agent.policy_delay": "policy_frequency",
    "agent.exploration_noise": "action_noise noise_std",
    "agent.target_noise": "target_policy_noise policy_noise",
    "agent.target_noise_clip": "noise_clip",
    "agent.target_kl, since there is no KL term in the loss": "kl_coeff use_kl_loss",
    "agent.model.vf_share_layers": "vf_share_layers share_features_extractor shared_lstm",
    "replay.capacity": "buffer_size replay_buffer_config",
    "train.steps": "total_timesteps n_timesteps",
    "train.envs": "n_envs num_envs num_envs_per_env_runner",
    "train.runners": "num_env_runners num_workers",
    "env.frame_stack": "n_stack",
    "env.wrappers": "env_wrapper",
    "env.kwargs": "env_kwargs env_config",
    "env.action_mask": "use_masking action_masks action_masking",
    "eval.every_steps": "eval_freq evaluation_interval",
    "eval.episodes": "n_eval_episodes",
    "budget.gpus": "device cuda num_gpus",
    "runtime.torch=cpu, and for a mirror of PyTorch's index, the variable HARNESS_TORCH_INDEX": "cpu_torch",
}
# Names that have no setting of ours, and why none is needed.
NOT_NEEDED = {
    "policy": (
        "the networks follow from the observation space, as MlpPolicy, CnnPolicy or MultiInputPolicy would "
        "have them. Only an LSTM policy needs a setting, which is agent.recurrent=lstm for agent=ppo"
    ),
}


def answer(name: str, known: list[str], agent_prefix: str) -> str | None:
    """Returns what to use in place of a peer's name, or None.

    `known` has the keys that may be offered, and `agent_prefix` is where the agent's stand.
    """
    for text, names in ANSWERS.items():
        if name not in names.split():
            continue
        own = text.replace("agent.", agent_prefix)
        first_key = re.split(r"[ ,]|(?<=model)\.", own)[0]
        if first_key in known or not text.startswith("agent."):
            return own
    return None
