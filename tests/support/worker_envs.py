"""Environments for other processes, which find them by value and so import no TensorFlow."""

import functools
import os
import sys
import time

import cloudpickle
import gymnasium as gym
import numpy as np

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Fragile(gym.Env):
    """Fails in a process once `folder` has a file with that process's id as its name."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, folder=None):
        self.folder = folder

    @classmethod
    def factory(cls, folder):
        return functools.partial(cls, folder)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if (self.folder / str(os.getpid())).exists():
            raise ZeroDivisionError("told to")
        return np.zeros(1, np.float32), 0.0, False, False, {}


class Drift(gym.Env):
    """A walk that its actions push. Each step waits `seconds`, and is noted in the file `log`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, seconds=0.0, log=None, fails_at=None):
        self.seconds, self.log, self.fails_at, self.steps = seconds, log, fails_at, 0
        self.state = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.np_random.normal()
        return self.state.copy(), {}

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        if self.log:
            with self.log.open("a") as file:
                file.write(f"{action[0]}\n")
        self.steps += 1
        if self.steps == self.fails_at:
            raise ZeroDivisionError("told to")
        self.state += action
        return self.state.copy(), -abs(float(self.state[0])), False, self.steps % 7 == 0, {}

    def process(self):
        return os.getpid()


class OneState(Drift):
    """As a simulator whose library has one world in each process."""

    def __init__(self):
        super().__init__()
        self.state = vars(sys).setdefault("only_world", self.state)


class OneInstance(Drift):
    """As a simulator that crashes if a process starts it twice."""

    def reset(self, **given):
        if vars(sys).setdefault("only_instance", self) is not self:
            os._exit(1)
        return super().reset(**given)
