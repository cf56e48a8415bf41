# The keys and values that RL Baselines3 Zoo gives for this environment.
Pendulum-v1:
  policy: 'MlpPolicy'
  n_timesteps: 20000
  learning_rate: !!float 1e-3
