"""What to write in place of the RLlib and Stable-Baselines3 keys that hookrl lacks."""

RLLIB = {
    "framework": "nothing: hookrl always runs on TensorFlow",
    "eager_tracing": "execution",
    "env": "the environment as an argument of train",
    "env_config": "--env-kwargs, or pass a factory to train",
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs",
    "num_envs_per_env_runner": "num_envs",
    "remote_worker_envs": "gym_env_vectorize_mode: async",
    "num_gpus": "num_devices",
    "num_sgd_iter": "num_epochs",
    "sgd_minibatch_size": "minibatch_size",
    "train_batch_size": "num_envs and rollout_fragment_length: their product is a rollout's size",
    "training_intensity": "updates_per_iteration",
    "batch_mode": "nothing: fragments are always cut at rollout_fragment_length",
    "clip_actions": "nothing: actions are always clipped to their space",
    "callbacks": "hooks such as on_episode_end and on_train_result",
    "lambda": "lambda_, in the algorithms that have it",
    "kl_coeff": "target_kl, or an extra_loss hook",
    "kl_target": "target_kl, in ppo",
    "hiddens": "model.fcnet_hiddens",
    "explore": "the explore argument of compute_actions and evaluate",
    "evaluation_interval": "--eval-every",
    "model.custom_model": "a make_model hook",
    "model.custom_action_dist": "an action_distribution_fn hook",
    "model.use_attention": "a make_model hook",
    "replay_buffer_config.type": "replay_buffer_config.prioritized_replay",
}

STABLE_BASELINES3 = {
    "learning_rate": "lr",
    "buffer_size": "replay_buffer_config.capacity",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "batch_size": "train_batch_size with replay, minibatch_size with rollouts",
    "train_freq": "rollout_fragment_length",
    "gradient_steps": "updates_per_iteration",
    "target_update_interval": "target_network_update_freq",
    "exploration_fraction": "exploration_config.epsilon_timesteps, in steps",
    "exploration_initial_eps": "exploration_config.initial_epsilon",
    "exploration_final_eps": "exploration_config.final_epsilon",
    "action_noise": "exploration_config.type",
    "max_grad_norm": "grad_clip",
    "n_steps": "rollout_fragment_length with rollouts, n_step with replay",
    "n_envs": "num_envs",
    "n_epochs": "num_epochs",
    "n_timesteps": "--steps",
    "total_timesteps": "--steps",
    "gae_lambda": "lambda_",
    "clip_range": "clip_param",
    "clip_range_vf": "vf_clip_param",
    "ent_coef": "entropy_coeff, or initial_alpha in sac",
    "vf_coef": "vf_loss_coeff",
    "normalize": "observation_filter: MeanStdFilter, and normalize_rewards: true",
    "normalize_advantage": "normalize_advantages",
    "frame_stack": "model.framestack",
    "policy": "nothing: the model is chosen from the observation space",
    "policy_kwargs": "model",
    "net_arch": "model.fcnet_hiddens",
    "tensorboard_log": "--out",
    "device": "nothing: TensorFlow uses a GPU where it finds one",
}


def advice_for(key: str) -> str:
    """A sentence, with a leading space, for a key of another library; else an empty string."""
    for library, table in (("RLlib", RLLIB), ("Stable-Baselines3", STABLE_BASELINES3)):
        if key in table:
            return f" In place of {library}'s {key}, write {table[key]}."
    return ""
