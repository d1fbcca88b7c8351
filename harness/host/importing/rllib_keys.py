"""RLlib's defaults, and its keys that need no translation.

The old API stack's defaults are those of Ray 1.2 to 2.9, and the new one's are those of the Ray that we pin.
A test holds the new ones to that.
"""

from typing import Any

SHARED: dict[str, Any] = {
    "gamma": 0.99,
    "num_env_runners": 0,
    "num_envs_per_env_runner": 1,
    "num_learners": 0,
    "rollout_fragment_length": "auto",
    "grad_clip": None,
    "grad_clip_by": "global_norm",
    "observation_filter": "NoFilter",
    "evaluation_duration": 10,
    "evaluation_duration_unit": "episodes",
    "metrics_num_episodes_for_smoothing": 100,
}
OFF_POLICY = SHARED | {
    "n_step": 1,
    "target_network_update_freq": 0,
    "replay_buffer_config.capacity": 1_000_000,
    "replay_buffer_config.alpha": 0.6,
    "replay_buffer_config.beta": 0.4,
    "min_sample_timesteps_per_iteration": 1000,
    "tau": 0.005,
}
NEW: dict[str, dict[str, Any]] = {
    "dqn": OFF_POLICY
    | {
        "lr": 5e-4,
        "train_batch_size": 32,
        "grad_clip": 40.0,
        "num_steps_sampled_before_learning_starts": 1000,
        "replay_buffer_config.type": "PrioritizedEpisodeReplayBuffer",
        "replay_buffer_config.capacity": 50_000,
        "target_network_update_freq": 500,
        "tau": 1.0,
        "double_q": True,
        "dueling": True,
        "epsilon": [(0, 1.0), (10_000, 0.05)],
    },
    "ppo": SHARED
    | {
        "lr": 5e-5,
        "num_env_runners": 2,
        "train_batch_size": 4000,
        "minibatch_size": 128,
        "num_epochs": 30,
        "lambda_": 1.0,
        "use_kl_loss": True,
        "kl_coeff": 0.2,
        "vf_loss_coeff": 1.0,
        "entropy_coeff": 0.0,
        "clip_param": 0.3,
        "vf_clip_param": 10.0,
    },
    "sac": OFF_POLICY
    | {
        "actor_lr": 3e-5,
        "critic_lr": 3e-4,
        "alpha_lr": 3e-4,
        "train_batch_size": 256,
        "num_steps_sampled_before_learning_starts": 1500,
        "replay_buffer_config.type": "PrioritizedEpisodeReplayBuffer",
        "min_sample_timesteps_per_iteration": 100,
        "initial_alpha": 1.0,
        "target_entropy": "auto",
    },
    "appo": SHARED | {"num_env_runners": 2},
    "impala": SHARED | {"num_env_runners": 2},
}
OLD: dict[str, dict[str, Any]] = NEW | {
    "dqn": NEW["dqn"]
    | {
        "hiddens": [256],
        "adam_epsilon": 1e-8,
        "replay_buffer_config.type": "MultiAgentPrioritizedReplayBuffer",
        "exploration_config.type": "EpsilonGreedy",
        "exploration_config.initial_epsilon": 1.0,
        "exploration_config.final_epsilon": 0.02,
        "exploration_config.epsilon_timesteps": 10_000,
        "exploration_config.warmup_timesteps": 0,
        "exploration_config.temperature": 1.0,
    },
    "sac": NEW["sac"]
    | {
        "optimization.actor_learning_rate": 3e-4,
        "optimization.critic_learning_rate": 3e-4,
        "optimization.entropy_learning_rate": 3e-4,
        "replay_buffer_config.type": "MultiAgentReplayBuffer",
        "policy_model_config.fcnet_hiddens": [256, 256],
        "policy_model_config.fcnet_activation": "relu",
        "q_model_config.fcnet_hiddens": [256, 256],
        "q_model_config.fcnet_activation": "relu",
    },
    "td3": OFF_POLICY
    | {
        "actor_lr": 1e-3,
        "critic_lr": 1e-3,
        "train_batch_size": 100,
        "num_steps_sampled_before_learning_starts": 10_000,
        "replay_buffer_config.type": "MultiAgentReplayBuffer",
        "policy_delay": 2,
        "smooth_target_policy": True,
        "target_noise": 0.2,
        "target_noise_clip": 0.5,
        "actor_hiddens": [400, 300],
        "critic_hiddens": [400, 300],
        "actor_hidden_activation": "relu",
        "critic_hidden_activation": "relu",
        "exploration_config.type": "GaussianNoise",
        "exploration_config.random_timesteps": 10_000,
        "exploration_config.stddev": 0.1,
        "exploration_config.initial_scale": 1.0,
        "exploration_config.final_scale": 1.0,
        "exploration_config.scale_timesteps": 1,
    },
}
# Under `model` in the old stack, and under `model_config` in the new one.
MODEL: dict[str, Any] = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "conv_filters": None,
    "conv_activation": "relu",
    "head_fcnet_hiddens": [],
    "head_fcnet_activation": "relu",
    "free_log_std": False,
    "vf_share_layers": False,
    "use_lstm": False,
    "max_seq_len": 20,
    "lstm_cell_size": 256,
}

# The keys that say which stack a file is for: flags, then those that only one stack has.
STACK_FLAGS = ("enable_rl_module_and_learner", "_enable_new_api_stack", "_enable_learner_api")
ONLY_NEW = (
    "train_batch_size_per_learner model_config model_config_dict rl_module_spec epsilon alpha_lr "
    "env_to_module_connector num_learners"
)
RAY_1 = "buffer_size learning_starts timesteps_per_iteration prioritized_replay"
ONLY_OLD = (
    f"{RAY_1} model exploration_config hiddens num_workers num_rollout_workers num_envs_per_worker "
    "sgd_minibatch_size num_sgd_iter lr_schedule entropy_coeff_schedule observation_filter optimization "
    "optimization_config Q_model policy_model q_model_config policy_model_config horizon"
)
NEWER_NAMES = "num_env_runners num_envs_per_env_runner num_epochs minibatch_size actor_lr critic_lr"
# The keys that only one algorithm has.
SIGNS = {
    "dqn": "hiddens dueling double_q num_atoms noisy",
    "ppo": "sgd_minibatch_size kl_coeff clip_param vf_clip_param",
    "sac": "initial_alpha target_entropy alpha_lr Q_model q_model_config",
    "td3": "policy_delay target_noise",
    "appo, impala": "vtrace vtrace_clip_rho_threshold",
}

NOT_NEEDED = {
    "our agents use torch": (
        "framework framework_str use_pytorch eager* *tf_session_args enable_tf1* torch_* _tf_*"
    ),
    "it chooses between RLlib's own code paths": (
        "enable_rl_module_and_learner enable_env_runner_and_connector_v2 _enable_* enable_connectors "
        "simple_optimizer _use_trajectory_view_api _disable_* *._disable_* *._enable_* *._time_major "
        "*._use_default_native_models *.always_check_shapes sample_collector disable_env_checking "
        "_validate_config preprocessor_pref _is_* is_atari in_evaluation algo_class "
        "add_default_connectors_* episodes_to_numpy "
        "episode_lookback_horizon _prior_exploration_config __* uses_new_env_runners stats_cls_lookup "
        "_use_msgpack_checkpoints never_skip_update auto_wrap_old_gym_envs action_mask_key"
    ),
    "it is about the machine. For a GPU, add budget.gpus=1": "num_gpus* _fake_gpus local_gpu_idx",
    "the plan works out what a run needs of the machine": (
        "num_cpus* custom_resources* memory* object_store_memory* placement_strategy resources_per_trial "
        "num_aggregator* num_learner_workers"
    ),
    "the harness restarts what fails": (
        "*_failures *_failures_tolerance restart_failed_* recreate_failed_* max_num_*_restarts "
        "delay_between_* *_timeout_s validate_*_after_construction collect_metrics_timeout"
    ),
    "all envs step together, with the trainer's own weights and statistics": (
        "sample_async remote_worker_envs remote_env_batch_wait_ms create_env_on_* create_local_env_runner "
        "max_requests_in_flight* *env_runner_state* synchronize_filters *_worker_filter_stats "
        "gym_env_vectorize_mode *worker_side_prioritization rollout_fragment_length"
    ),
    "a run has no iterations, and writes its metrics every train.log_every_steps": (
        "*_per_iteration *_per_reporting min_iter_time_s metrics_* log_* logger_config verbose "
        "keep_per_episode_custom_metrics sampler_perf_stats_ema_coef"
    ),
    "every run has its own folder, and checkpoints with its replay": (
        "checkpoint_* store_buffer_in_checkpoints export_native_model_files keep_checkpoints_num local_dir "
        "storage_path upload_dir name"
    ),
    "the replay is in files, and stores each frame once": "compress_observations",
    "an agent's actions are always scaled to the env's bounds": "normalize_actions clip_actions",
    "evaluation plays the greedy policy, in the trainer": (
        "evaluation_num_workers evaluation_num_env_runners evaluation_parallel_to_training evaluation_auto_* "
        "evaluation_force_reset* evaluation_error_* enable_async_evaluation"
    ),
    "it is only for offline data": (
        "input_* output_* offline_* *_offline_* prelearner_* materialize_* dataset_* ope_* "
        "actions_in_input_normalized postprocess_inputs shuffle_buffer_size ignore_final_observation"
    ),
    "it is only for several policies": (
        "*policy_map_c* *policy_states_are_swappable *count_steps_by *replay_mode *policy_mapping_fn "
        "*policies.default_policy"
    ),
    "it is only for num_atoms or noisy": "v_min v_max sigma0",
    "it is only for use_huber": "huber_threshold",
    "it is only for kl_coeff": "kl_target",
    "it is only for use_attention": "*.attention_*",
    "it is only for use_lstm": "*.max_seq_len *.lstm_cell_size",
    "it is only for RLlib's preprocessing of Atari games": "*.dim *.grayscale *.zero_mean *framestack*",
    "it is only for a beta that changes": "prioritized_replay_beta_annealing_timesteps",
    "it is only for prioritized replay": (
        "*prioritized_replay_* replay_buffer_config.alpha replay_buffer_config.beta"
    ),
}
# The values at which a key does nothing that we lack.
OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        [
            "noisy",
            "soft_horizon",
            "no_done_at_end",
            "monitor",
            "record_env",
            "render_env",
            "fake_sampler",
            "use_huber",
            "l2_reg",
            "use_state_preprocessor",
            "_deterministic_loss",
            "_use_beta_distribution",
            "burn_in_len",
            "burn_in",
            "model.use_attention",
            "model.lstm_use_prev_action",
            "model.lstm_use_prev_reward",
            "model.no_final_linear",
            "model.lstm_use_prev_action_reward",
            "model_config.lstm_use_prev_action",
            "model_config.lstm_use_prev_reward",
            "model_config.fcnet_use_layernorm",
            "model_config.head_fcnet_use_layernorm",
            "evaluation_config.explore",
        ],
        (False,),
    ),
    **dict.fromkeys(
        [
            "explore",
            "twin_q",
            "use_critic",
            "use_gae",
            "shuffle_sequences",
            "shuffle_batch_per_epoch",
            "num_atoms",
            "num_samples",
            "replay_sequence_length",
            "replay_buffer_config.replay_sequence_length",
            "categorical_distribution_temperature",
        ],
        (True,),  # which equals 1
    ),
    "batch_mode": ("truncate_episodes",),
    "observation_filter": ("NoFilter",),
    "td_error_loss_fn": ("huber",),
    "input": ("sampler",),
    "exploration_config.type": ("StochasticSampling",),
    "model_config.log_std_clip_param": (20,),
    "model.log_std_clip_param": (20,),
}
LACKING = {
    "our agents have one policy. For several, see agent=rllib": "multiagent policies policies_to_train",
    "our DQN is neither distributional nor noisy": "num_atoms noisy",
    "our rollouts and updates fall by steps, and not by episodes": "batch_mode",
    "RLlib's callbacks do not run here. See `callbacks` in docs/own-agent.md": "callbacks*",
    "give your own networks as agent.module": "*custom_model* *_action_dist *module_spec *use_attention",
    "our first weights are torch's own, or those of agent.orthogonal_init": "*_initializer*",
    "give your own loss as agent.learner": "*learner_class use_huber l2_reg *_loss_fn twin_q use_critic",
    "give what it does as env.wrappers": "*_connector *custom_preprocessor",
    "a time limit is never taken for a terminal state, and any other end is": "no_done_at_end soft_horizon",
    "start from data with replay.start_from": "input",
    "train more seeds with -m seed=0,1,2": "num_samples",
    "give it as env.variables": "extra_python_environs*",
    "a run ends at train.steps, at a time limit, or at a return": "stop",
}
