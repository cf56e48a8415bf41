"""Small runs that between them have every kind of array. It uses the public surface alone.

Usage: small_runs.py FOLDER

That writes each run into a new folder, with the weights that it had after going on for a while.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces

import hookrl

STEPS, MORE = 13, 9
SMALL = {"seed": 0, "execution": "eager", "model.fcnet_hiddens": [4], "adam_epsilon": 1e-3}
REPLAY = {"train_batch_size": 8, "num_steps_sampled_before_learning_starts": 4}


class Mixed(gym.Env):
    """Its observations are so large that replay keeps each once."""

    observation_space = spaces.Dict(
        {"an image": spaces.Box(0, 255, (32, 32), np.uint8), "x": spaces.Box(0, 1, (2,))}
    )

    def __init__(self, action_space):
        self.action_space = action_space

    def observe(self):
        image = np.full((32, 32), self.np_random.integers(128, 256), np.uint8)
        return {"an image": image, "x": self.np_random.random(2, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward = float(sum(np.sum(leaf) for leaf in tree.flatten(action)))
        return self.observe(), reward, self.t == 5, False, {}


def dataset():
    rng = np.random.default_rng(0)
    obs = rng.random((21, 4))
    columns = {"obs": obs[:-1], "new_obs": obs[1:], "actions": rng.integers(2, size=20)}
    return {**columns, "rewards": rng.random(20), "terminateds": np.arange(20) % 6 == 5}


NESTED = spaces.Dict(pick=spaces.Discrete(3), aim=spaces.Box(-1, 1, (2,)))
FILTERS = {"model.conv_filters": [[1, 8, 8]]}
# The algorithm, its config, and what it trains on.
RUNS = {
    "dataset": ("dqn", {"train_batch_size": 8, "n_step": 2}, dataset()),
    "nested_actions": (
        "ppo",
        {
            **FILTERS,
            "num_envs": 1,
            "rollout_fragment_length": 8,
            "num_epochs": 1,
            "minibatch_size": 4,
        },
        lambda: Mixed(NESTED),
    ),
    "shared_frames": (
        "simple_q",
        {**REPLAY, **FILTERS, "model.framestack": 2},
        lambda: Mixed(spaces.Discrete(2)),
    ),
    "tensor_env": (
        "ddpg",
        {**REPLAY, "exploration_config": {"type": "OrnsteinUhlenbeckNoise", "random_timesteps": 0}},
        "tensor/Pendulum-v1",
    ),
}


def write(folder):
    for name, (algorithm, config, data) in RUNS.items():
        env = (
            data()
            if callable(data)
            else gym.make("CartPole-v1" if name == "dataset" else "Pendulum-v1")
        )
        policy_class = hookrl.get_policy(algorithm)
        policy = policy_class(env.observation_space, env.action_space, {**SMALL, **config})
        hookrl.train(
            policy, data, STEPS, out=folder / name / "run", eval_every=0, report_every=STEPS
        )
        hookrl.train(policy, data, MORE)
        np.save(folder / name / "later_weights.npy", policy.get_weights(flat=True))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
