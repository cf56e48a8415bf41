"""What to use in place of the RLlib and Stable-Baselines3 keys that hookrl lacks.

Errors and the manual both read these tables. An entry lists keys, in which `*` matches anything.
"""

from fnmatch import fnmatchcase

RLLIB = {
    "framework* torch_* *tf_session_args enable_*": "nothing: hookrl always runs on TensorFlow 2",
    "eager_tracing eager_max_retraces": "`execution`",
    "env observation_space action_space": "the arguments of `train` and of the policy",
    "env_config*": "`--env-kwargs`, or a factory passed to `train`",
    "render_env": "`hookrl eval --video`",
    "action_mask_key": "`extensions.action_mask.key`",
    "clip_actions": "nothing: actions are always clipped to their space",
    "num_workers num_rollout_workers": "`num_env_runners`",
    "num_envs_per_worker num_envs_per_env_runner": "`num_envs`",
    "remote_worker_envs remote_env_batch_wait_ms": "`gym_env_vectorize_mode`: async",
    "sample_async broadcast_interval learner_queue_*": "`async_env_runners`",
    "num_gpus num_learners num_gpus_per_learner": "`num_devices`",
    "num_cpus_* num_gpus_* custom_resources_* placement_strategy": "nothing: none is reserved",
    "restart_failed_* *_env_runner_restarts* *_env_runner_failures*": (
        "nothing: a runner that dies is always replaced"
    ),
    "batch_mode": "nothing: fragments are always cut at `rollout_fragment_length`",
    "compress_observations": "nothing: replay keeps large frames once",
    "preprocessor_pref model.custom_preprocessor model.dim model.grayscale model.zero_mean": (
        "a gymnasium wrapper"
    ),
    "train_batch_size*": (
        "`train_batch_size` with replay; with rollouts, `num_envs` and "
        "`rollout_fragment_length`, whose product is a rollout's size"
    ),
    "num_sgd_iter": "`num_epochs`",
    "sgd_minibatch_size": "`minibatch_size`",
    "shuffle_batch_per_epoch": "nothing: each epoch is shuffled",
    "training_intensity": "`updates_per_iteration`",
    "optimizer opt_type decay momentum": "an `optimizer` hook, which is asked for each objective",
    "optimization*": "`actor_lr`, `critic_lr` and `alpha_lr`",
    "before_learn_on_batch": "a `prepare_batch` hook",
    "callbacks*": "hooks such as `on_episode_end` and `on_train_result`",
    "stop stop.*": "`--steps`, or a hook that calls `policy.request_stop()`",
    "log_gradients": "a `grad_stats_fn` hook",
    "explore": "the argument `explore` of `compute_actions` and `evaluate`",
    "epsilon": "`exploration_config.epsilon_schedule`",
    "categorical_distribution_temperature": "`exploration_config.temperature`",
    "lambda": "`lambda_`, in the algorithms that have it",
    "use_critic use_gae vtrace": "an `advantages` hook",
    "use_kl_loss kl_coeff kl_target": "`adaptive_kl_coeff` and `adaptive_kl_target`, in `ppo`",
    "entropy_coeff_schedule": "`entropy_coeff`, which may be a schedule",
    "td_error_loss_fn": "a `loss` hook",
    "hiddens q_model_config* policy_model_config* model.post_fcnet_*": "`model.fcnet_hiddens`",
    "burn_in_len": "`replay_buffer_config.replay_burn_in`",
    "replay_sequence_length": "`model.max_seq_len`",
    "replay_buffer_config.type": "`replay_buffer_config.prioritized_replay`",
    "store_buffer_in_checkpoints": "nothing: a run's checkpoints always hold replay",
    "model.vf_share_layers": "`vf_share_layers`",
    "model.fcnet_weights_initializer": "`model.fcnet_kernel_initializer`",
    "model.custom_action_dist model.free_log_std": "an `action_distribution_fn` hook",
    "model.custom_model* model.*attention* model.*_initializer* model.conv_activation": (
        "a `make_model` hook"
    ),
    "input input_* offline_*": "a dataset passed to `train`, or `--dataset`",
    "output output_*": "`hookrl collect`",
    "off_policy_estimation_methods ope_*": "`hookrl.fitted_q_evaluation`",
    "evaluation_*": "`--eval-every` and `--eval-episodes`",
    "min_*_per_iteration metrics_*": "the argument `report_every` of `train`",
    "export_native_model_files": "`hookrl export`",
    "multiagent* policies* policy_map* count_steps_by": "`hookrl.Team`, or `--policies each`",
}

STABLE_BASELINES3 = {
    "learning_rate": "`lr`, or `lr_schedule`",
    "buffer_size": "`replay_buffer_config.capacity`",
    "learning_starts": "`num_steps_sampled_before_learning_starts`",
    "batch_size": "`train_batch_size` with replay, `minibatch_size` with rollouts",
    "train_freq": "`rollout_fragment_length`",
    "gradient_steps": "`updates_per_iteration`",
    "target_update_interval": "`target_network_update_freq`",
    "exploration_fraction": "`exploration_config.epsilon_timesteps`, in steps",
    "exploration_initial_eps": "`exploration_config.initial_epsilon`",
    "exploration_final_eps": "`exploration_config.final_epsilon`",
    "action_noise": "`exploration_config.type`",
    "max_grad_norm": "`grad_clip`",
    "n_steps": "`rollout_fragment_length` with rollouts, `n_step` with replay",
    "n_envs": "`num_envs`",
    "n_epochs": "`num_epochs`",
    "n_timesteps total_timesteps": "`--steps`",
    "gae_lambda": "`lambda_`",
    "clip_range": "`clip_param`",
    "clip_range_vf": "`vf_clip_param`",
    "ent_coef": "`entropy_coeff`, or `initial_alpha` where the temperature is learnt",
    "vf_coef": "`vf_loss_coeff`",
    "target_policy_noise": "`target_noise`",
    "normalize": "`observation_filter`: MeanStdFilter, and `normalize_rewards`",
    "normalize_advantage": "`normalize_advantages`",
    "frame_stack": "`model.framestack`",
    "policy": "nothing: the model is chosen from the observation space",
    "policy_kwargs": "`model`",
    "net_arch": "`model.fcnet_hiddens`",
    "use_sde sde_sample_freq": "an `action_sampler_fn` hook",
    "use_rms_prop rms_prop_eps": "`rmsprop_epsilon`",
    "policy_kwargs.features_extractor*": "a `make_encoder` hook",
    "policy_kwargs.*lstm* policy_kwargs.squash_output": "a `make_model` hook",
    "policy_kwargs.n_critics": "`twin_q`, or a `make_critic` hook",
    "noise_type noise_std": "`exploration_config.type`",
    "env_wrapper* vec_env_wrapper*": "`--wrapper`, with a wrapper of gymnasium",
    "policy_kwargs.optimizer*": "an `optimizer` hook",
    "replay_buffer_class replay_buffer_kwargs*": "`--hook her`, or a `make_source` hook",
    "callback": "hooks such as `on_evaluation`",
    "tensorboard_log": "`--out`",
}


def is_among(patterns: str, key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def advice_in(table: dict[str, str], key: str) -> str | None:
    """What one library's table says of a key, as plain text."""
    for patterns, advice in table.items():
        if is_among(patterns, key):
            return advice.replace("`", "")
    return None


def advice_for(key: str) -> str:
    """A sentence, with a leading space, for a key of another library; else an empty string."""
    for library, table in (("RLlib", RLLIB), ("Stable-Baselines3", STABLE_BASELINES3)):
        if advice := advice_in(table, key):
            return f" In place of {library}'s {key}, write {advice}."
    return ""
