"""Some copies of a PettingZoo environment, whose agents are shared out among policies."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree

from hookrl.core.base.hanging import may_hang
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.multi_agent.games import Game
from hookrl.core.envs.multi_agent.protocols import ParallelGame, TurnBasedGame
from hookrl.core.envs.multi_agent.seats import Bench, LaneSeat
from hookrl.core.envs.opening import FirstCopy, check_all_differ, closed_on_failure
from hookrl.core.envs.step_arrays import FILLER, StepArrays
from hookrl.core.envs.wrappers import Attributes
from hookrl.core.spaces.action_codec import ActionCodec
from hookrl.core.spaces.agents import Agents


class AgentEnvs(HostEnvs):
    """`bind` is called for each policy, and `step` takes their actions' leaves in that order."""

    def __init__(self, envs: list[Any], agents: Agents, owned: bool) -> None:
        super().__init__(len(envs), None, None, owned)
        self.agents, self.example = agents, envs[0]
        self.roots = [env.unwrapped for env in envs]
        kind = TurnBasedGame if agents.turn_based else ParallelGame
        self.games = [kind(env, agents) for env in envs]
        self._benches: list[Bench] = []

    def bind(self, actions: ActionCodec, arrays: StepArrays) -> None:
        bench, width = Bench(actions, arrays), len(arrays.agents)
        self._benches.append(bench)
        for copy, game in enumerate(self.games):
            for place, agent in enumerate(arrays.agents):
                game.seats[agent] = LaneSeat(bench, copy * width + place)

    def unbind(self) -> None:
        """Before the agents are shared out anew."""
        self._benches = []

    def clear_flags(self, copy: int | None = None) -> None:
        """Before a step of one copy or of all: none of their lanes has done anything yet."""
        for bench in self._benches:
            width = len(bench.arrays.agents)
            lanes = slice(None) if copy is None else slice(copy * width, (copy + 1) * width)
            bench.arrays.flags[lanes] = FILLER

    @may_hang()
    def reset(self, seeds: list[int]) -> None:
        for bench in self._benches:
            for matrix in bench.arrays.matrices:
                matrix[...] = 0  # A lane that sits out would keep a bad value for ever.
        self.clear_flags()
        for game, seed in zip(self.games, seeds, strict=True):
            game.reset(seed)

    @may_hang()
    def step(self, actions: list[Any]) -> None:
        leaves = iter(actions)
        for bench in self._benches:
            bench.actions = [next(leaves) for _ in bench.codec.reader.paths]
        self.clear_flags()
        # Each part for many copies in turn: Python runs the same code faster when it is repeated.
        for games in self._stepped_together:
            chosen = [game.actions() for game in games]
            results = [game.play(own) for game, own in zip(games, chosen, strict=True)]
            for game, result in zip(games, results, strict=True):
                game.take_in(result)

    @functools.cached_property
    def _stepped_together(self) -> list[Sequence[Game]]:
        """Copies that write into one array must each be read before the next one steps."""
        if len(self.games) > 1 and _share_an_array(self.games[0], self.games[1]):
            return [[game] for game in self.games]
        return [self.games]

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        pairs = zip(requests, self.games, strict=True)
        return [request(Attributes(game.env)) for request, game in pairs]

    def close(self) -> None:
        if self.owned:
            for game in self.games:
                game.env.close()


def _share_an_array(first: Game, second: Game) -> bool:
    ours, theirs = (tree.flatten(list(game.open.values())) for game in (first, second))
    return any(
        np.may_share_memory(one, other)
        for one in ours
        for other in theirs
        if isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    )


def open_agent_envs(first: FirstCopy, agents: Agents, copies: int) -> AgentEnvs:
    """`copies` of an environment that has a factory, or the one object that was given."""
    made = [first.env]
    with contextlib.ExitStack() as on_failure:
        while first.factory and len(made) < copies:
            made.append(first.factory())
            on_failure.enter_context(closed_on_failure(made[-1]))
        check_all_differ(made)
        return AgentEnvs(made, agents, first.factory is not None)
