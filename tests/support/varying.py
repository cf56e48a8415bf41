"""Spaces of varying size, and an environment for any pair of spaces."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import GraphInstance

PAIR = spaces.Box(-1, 1, (2,))
VARYING = {
    "Sequence": spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3, start=2), size=PAIR)),
    "Graph": spaces.Graph(PAIR, spaces.Discrete(3)),
    "Text": spaces.Text(6, min_length=0, charset="abc "),
    "OneOf": spaces.OneOf([PAIR, spaces.Discrete(3), spaces.Sequence(PAIR, stack=True)]),
}
NESTED = spaces.Sequence(spaces.Tuple([VARYING["Text"], spaces.Sequence(spaces.Discrete(2))]))
LIMITS = {"model.max_items": 5, "model.max_edges": 6, "model.element_size": 4}


def draw(space, rng, least=0):
    """Like `space.sample`, with at most 4 elements and 6 edges."""

    def stacked(element, count):
        return np.array([draw(element, rng) for _ in range(count)]).reshape(count, *element.shape)

    count = int(rng.integers(least, 5))
    match space:
        case spaces.Dict():
            return {key: draw(part, rng, least) for key, part in space.items()}
        case spaces.Tuple():
            return tuple(draw(part, rng, least) for part in space)
        case spaces.Sequence() if space.stack:
            return stacked(space.feature_space, count)
        case spaces.Sequence():
            return tuple(draw(space.feature_space, rng) for _ in range(count))
        case spaces.OneOf():
            choice = int(rng.integers(len(space)))
            return choice, draw(space[choice], rng)
        case spaces.Graph():
            links = rng.integers(max(count, 1), size=(int(rng.integers(7)) if count else 0, 2))
            edges = None if space.edge_space is None else stacked(space.edge_space, len(links))
            return GraphInstance(stacked(space.node_space, count), edges, links)
    own = copy.copy(space)
    own.seed(int(rng.integers(2**31)))
    return own.sample()


class Anything(gym.Env):
    """Episodes of four steps with random observations and rewards. It checks each action."""

    def __init__(self, observation_space, action_space, least=0):
        self.observation_space, self.action_space = observation_space, action_space
        self.least = least

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return draw(self.observation_space, self.np_random, self.least), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        obs = draw(self.observation_space, self.np_random, self.least)
        return obs, self.np_random.normal(), self.t == 4, False, {}


class Largest(gym.Env):
    """Pays 1 for taking the largest of the numbers that are left, until none is."""

    observation_space = spaces.Dict(numbers=spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True))

    def __init__(self, count=4):
        self.action_space = spaces.Discrete(count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.random((self.action_space.n, 1), np.float32)
        return {"numbers": self.left}, {}

    def step(self, action):
        reward = float(self.left[action, 0] == self.left.max())
        self.left = np.delete(self.left, action, 0)
        return {"numbers": self.left}, reward, not len(self.left), False, {}
