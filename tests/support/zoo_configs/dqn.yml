# The keys and values that RL Baselines3 Zoo gives for this environment.
CartPole-v1:
  policy: 'MlpPolicy'
  policy_kwargs: "dict(net_arch=[256, 256])"
  n_timesteps: !!float 5e4
  gamma: 0.99
  learning_rate: !!float 2.3e-3
  learning_starts: 1000
  buffer_size: 100000
  batch_size: 64
  train_freq: 256
  gradient_steps: 128
  target_update_interval: 10
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
