"""The kit's tiny task, in any kind of action space."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces

from hookrl.core.base.errors import HookRLError, did_you_mean, import_extra
from hookrl.core.datasets.columns import MOMENT
from hookrl.core.ops.transforms import index_counts, space_structure
from hookrl.core.policy.policy import Policy
from hookrl.core.spaces.agents import AGENT_INDEX, GLOBAL_STATE, NAMELESS
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.teams.roster import ALONE
from hookrl.core.teams.team import roster_of

EPISODE_LENGTH = 4
_STATE = "recurrent state"
ACTION_SPACES: list[spaces.Space[Any]] = [
    spaces.Discrete(3, start=-1),
    spaces.Box(2, 10, (2,)),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(2),
    spaces.Dict(pick=spaces.Discrete(2), aim=spaces.Box(-1, 1, (1,))),
    spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
]
_SIGNS: dict[str, dict[str, Any]] = {
    "vector": {"sign": spaces.Box(-1, 1, (1,))},
    "image": {"image": spaces.Box(0, 255, (6, 6), np.uint8)},
    "goal": dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(0, 1, (1,))),
}


class Follow(gym.Env[Any, Any]):
    """Shows a sign, and pays from 0 to 1 for acting at that end of the range. Chance earns 0.5.

    As `observation_type` says, the sign is a number, the brightness of an image, or the goal.
    """

    def __init__(self, action_space: spaces.Space[Any], observation_type: str = "vector") -> None:
        if observation_type not in _SIGNS:
            hint = did_you_mean(str(observation_type), _SIGNS)
            raise HookRLError(f"observation_type cannot be {observation_type!r}.{hint}")
        self.action_space, self._observation_type = action_space, observation_type
        self.observation_space = spaces.Dict(**_SIGNS[observation_type], t=spaces.Discrete(5))
        self._ranges = [_range(leaf) for leaf in leaf_spaces(action_space)]
        # So that a plugin which needs a mask finds one.
        self._mask = np.ones(spaces.flatdim(action_space), bool)

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        if self._t == 0 or self._observation_type != "goal":
            self._high = int(self.np_random.integers(2))
        parts = {
            "sign": np.array([2 * self._high - 1], np.float32),
            "image": np.full((6, 6), 55 + 200 * self._high, np.uint8),
            "achieved_goal": np.array([self._height], np.float32),
            "desired_goal": np.array([self._high], np.float32),
        }
        obs = {**{name: parts[name] for name in _SIGNS[self._observation_type]}, "t": self._t}
        return obs, {"action_mask": self._mask, "cost": 1.0}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return 1 - np.abs(achieved_goal - desired_goal)[..., 0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._t, self._height = 0, 0.5
        return self._observe()

    def best_action(self) -> Any:
        leaves = zip(leaf_spaces(self.action_space), self._ranges, strict=True)
        ends = [np.full(leaf.shape, ends[self._high], leaf.dtype) for leaf, ends in leaves]
        return tree.unflatten_as(space_structure(self.action_space), ends)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}."
        pairs = zip(tree.flatten(action), self._ranges, strict=True)
        height = float(np.mean([np.mean((x - low) / (high - low)) for x, (low, high) in pairs]))
        reward = height if self._high else 1 - height
        self._t, self._height = self._t + 1, height
        obs, info = self._observe()
        return obs, reward, self._t == EPISODE_LENGTH, False, info


def _range(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + index_counts(space) - 1


@dataclasses.dataclass(frozen=True)
class Task:
    """Makes a `Follow`; or with some `agents`, a PettingZoo environment that has one for each."""

    action_space: spaces.Space[Any]
    observation_type: str = "vector"
    agents: int = 0

    def __call__(self) -> Any:
        if not self.agents:
            return self.follow()
        pettingzoo = import_extra("pettingzoo", "pettingzoo", "A conformance test with agents")
        return type("FollowTogether", (_Together, pettingzoo.ParallelEnv), {})(self.follows())

    def follow(self) -> Follow:
        return Follow(self.action_space, self.observation_type)

    def follows(self) -> dict[Any, Follow]:
        ids = [f"agent_{place}" for place in range(self.agents)] or NAMELESS
        return {agent: self.follow() for agent in ids}


class _Together:
    """Agents that each follow a sign of their own."""

    def __init__(self, follows: dict[Any, Follow]) -> None:
        self.follows, self.possible_agents = follows, list(follows)
        self.np_random = np.random.default_rng(0)

    def observation_space(self, agent: Any) -> Any:
        return self.follows[agent].observation_space

    def action_space(self, agent: Any) -> Any:
        return self.follows[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self.agents = list(self.follows)
        self.np_random = self.np_random if seed is None else np.random.default_rng(seed)
        for follow in self.follows.values():
            follow.np_random = self.np_random
        return self._by_agent([follow.reset() for follow in self.follows.values()])

    def step(self, actions: dict[Any, Any]) -> tuple[Any, ...]:
        result = self._by_agent([self.follows[x].step(actions[x]) for x in self.follows])
        self.agents = [agent for agent in self.follows if not result[2][agent]]
        return result

    def _by_agent(self, results: list[Any]) -> tuple[Any, ...]:
        return tuple(dict(zip(self.follows, x, strict=True)) for x in zip(*results, strict=True))


# From an environment, its observation and info, and the agent's last row, to the next one's start.
_Choose = Callable[[Follow, Any, dict[str, Any], dict[str, Any]], dict[str, Any]]


def _episode(task: Task, choose: _Choose, seed: int, steps: int) -> dict[Any, list[Any]]:
    """Each agent's rows, collected by hand as a user would."""
    game = _Together(task.follows())
    rows: dict[Any, list[Any]] = {agent: [{}] for agent in game.follows}

    def with_columns(seen: dict[Any, Any], infos: dict[Any, Any]) -> dict[Any, Any]:
        flat: list[Any] = [
            spaces.flatten(game.observation_space(x), obs) for x, obs in seen.items()
        ]
        state = {GLOBAL_STATE: np.concatenate(flat, dtype=np.float32)}
        own = {x: {**infos[x], **state, AGENT_INDEX: place} for place, x in enumerate(infos)}
        return own if task.agents else infos

    seen, infos = game.reset(seed)
    infos = with_columns(seen, infos)
    for _ in range(steps):
        for agent, own in rows.items():
            chosen = choose(game.follows[agent], seen[agent], infos[agent], own[-1])
            own.append({"obs": seen[agent], **infos[agent], **chosen})
        seen, rewards, ends, _, infos = game.step({x: rows[x][-1]["actions"] for x in rows})
        infos = with_columns(seen, infos)
        for agent, own in rows.items():
            own[-1] |= {f"new_{key}": x for key, x in {"obs": seen[agent], **infos[agent]}.items()}
            own[-1] |= {"rewards": rewards[agent], "terminateds": ends[agent]}
    return {agent: own[1:] for agent, own in rows.items()}


def _columns(rows: list[Any]) -> dict[str, Any]:
    rows = [{name: x for name, x in row.items() if name != _STATE} for row in rows]
    return dict(tree.map_structure(lambda *x: np.stack(x), *rows))


def demonstrations(task: Task, episodes: int = 64) -> dict[Any, Any]:
    """A dataset of the best actions."""
    played = [
        _episode(task, lambda env, *_: {"actions": env.best_action()}, seed, EPISODE_LENGTH)
        for seed in range(episodes)
    ]
    moments = dict(
        zip(MOMENT, np.divmod(np.arange(episodes * EPISODE_LENGTH), EPISODE_LENGTH), strict=True)
    )
    steps = {x: _columns([row for each in played for row in each[x]]) for x in played[0]}
    return steps.get(None) or {agent: own | moments for agent, own in steps.items()}


def task_of(policy: Policy) -> Task:
    """The one that a policy was built for."""
    keys = getattr(policy.observation_space, "spaces", {}).keys()
    observation_type = next(name for name, parts in _SIGNS.items() if parts.keys() <= keys)
    return Task(policy.action_space, observation_type, len(policy.agents or ()))


def play(policy: Policy, steps: int = EPISODE_LENGTH) -> Any:
    """The first steps of an episode as a postprocessed batch of the first agent."""

    def choose(env: Follow, obs: Any, info: Any, last: dict[str, Any]) -> dict[str, Any]:
        action, state, extra = policy.compute_single_action(
            obs, last.get(_STATE), info=info, prev_reward=last.get("rewards", 0.0)
        )
        return {"actions": action, _STATE: state, **extra}

    batches = {x: _columns(own) for x, own in _episode(task_of(policy), choose, 0, steps).items()}
    roster_of(policy).link({ALONE: list(batches)})
    return policy.postprocess_trajectory(batches.pop(next(iter(batches))), batches)
