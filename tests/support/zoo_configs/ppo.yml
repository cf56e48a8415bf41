# The keys and values that RL Baselines3 Zoo gives for these environments.
CartPole-v1:
  policy: 'MlpPolicy'
  n_timesteps: !!float 1e5
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  ent_coef: 0.0
  learning_rate: lin_0.001
  clip_range: lin_0.2

LunarLander-v3:
  policy: 'MlpPolicy'
  n_timesteps: !!float 1e6
  n_envs: 16
  n_steps: 1024
  batch_size: 64
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01
