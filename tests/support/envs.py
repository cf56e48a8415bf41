"""Tiny environments whose answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes (episode, step), and pays the step's number. Odd episodes are truncated."""

    observation_space = spaces.Box(-1e4, 1e4, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(3, 1, 5), first_episode=0):
        self.lengths, self.episode, self.actions = lengths, first_episode - 1, []

    def observe(self):
        return np.array([self.episode, self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {"clock": 0.5}

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        over = self.t >= self.lengths[self.episode % len(self.lengths)]
        odd = self.episode % 2 == 1
        return (
            self.observe(),
            float(self.t),
            over and not odd,
            over and odd,
            {"clock": self.t + 0.5},
        )


class Bandit(gym.Env):
    """One step, whose reward is `pay(action)`."""

    def __init__(self, action_space, pay, observation_space=None):
        self.action_space, self.pay, self.actions = action_space, pay, []
        self.observation_space = observation_space or spaces.Box(0, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return self.observation_space.sample(), float(self.pay(action)), True, False, {}


class Recall(gym.Env):
    """Shows a bit, then blanks, and pays 1 for the bit at the last step. Chance earns 0.5."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.bit - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t == 4
        reward = float(over and action == self.bit)
        return np.array([0, self.t / 4], np.float32), reward, over, False, {}


class Weather(gym.Env):
    """Shows a draw from 0 to 1 for one to three steps, and pays it plus `gain` times the action."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,), np.float64), gym.spaces.Discrete(2)

    def __init__(self, gain=0.0):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.draw, self.left = self.np_random.random(1), self.np_random.integers(1, 4)
        return self.draw, {}

    def step(self, action):
        self.left -= 1
        return self.draw, self.draw[0] + self.gain * action, bool(self.left == 0), False, {}
