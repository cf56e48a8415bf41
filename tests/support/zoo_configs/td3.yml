# The keys and values that RL Baselines3 Zoo gave for this environment, under its older id.
Pendulum-v0:
  policy: 'MlpPolicy'
  policy_kwargs: "dict(net_arch=[400, 300])"
  n_timesteps: 20000
  gamma: 0.98
  learning_rate: !!float 1e-3
  learning_starts: 10000
  buffer_size: 200000
  train_freq: [1, "episode"]
  gradient_steps: -1
  noise_type: 'normal'
  noise_std: 0.1
