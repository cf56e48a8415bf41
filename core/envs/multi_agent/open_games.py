"""The open episodes of PettingZoo environments as JSON and arrays, and the way back into them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tree

from hookrl.core.envs.multi_agent.agent_envs import AgentEnvs
from hookrl.core.envs.multi_agent.games import Game
from hookrl.core.envs.multi_agent.randomness import set_random_states
from hookrl.core.ops.nests import by_path
from hookrl.core.spaces.action_codec import ActionCodec


def describe_games(envs: AgentEnvs) -> tuple[list[Any], dict[str, Any]]:
    """How each copy's episode began, and each agent's actions since, as `<copy>/<agent_index>`."""
    games = []
    arrays: dict[str, Any] = {}
    for copy, game in enumerate(envs.games):
        journal = game.journal
        states = tree.map_structure(lambda x: np.asarray(x).tolist(), journal.random_state)
        steps = None if journal.actions is None else len(journal.actions)
        games.append(
            {"seed": journal.seed, "random_state": states, "steps": steps, "number": game.number}
        )
        for place, agent in enumerate(envs.agents):
            if own := [step[agent] for step in journal.actions or () if agent in step]:
                actions = tree.map_structure(lambda *leaves: np.array(leaves), *own)
                arrays |= by_path(f"{copy}/{place}", actions)
    return games, arrays


def replay_games(envs: AgentEnvs, games: list[Any], arrays: dict[str, Any]) -> str | None:
    """Returns why that failed, if it did. The caller compares the observations."""
    if any(saved["steps"] is None for saved in games):
        return "an episode was too long to record"
    codecs = {
        agent: ActionCodec(space, False) for agent, space in envs.agents.action_spaces.items()
    }
    for copy, (game, saved) in enumerate(zip(envs.games, games, strict=True)):
        actions = {}
        for place, (agent, codec) in enumerate(codecs.items()):
            leaves = [arrays.get(name, []) for name in by_path(f"{copy}/{place}", codec.specs)]
            actions[agent] = [codec.row(leaves, row) for row in range(len(leaves[0]))]
        try:
            _replay(game, saved, actions, functools.partial(envs.clear_flags, copy))
        except Exception as error:  # In another state, the old actions may well be illegal.
            return f"replaying an episode's actions raised {error!r}"
        if game.number != saved["number"]:
            return "replaying an episode's actions ended it"
    return None


def _replay(
    game: Game,
    saved: dict[str, Any],
    actions: dict[Any, list[Any]],
    clear_flags: Callable[[], None],
) -> None:
    if saved["seed"] is None:
        game.env.reset(seed=0)  # Some make their generators only when they are seeded.
        set_random_states(game.env, saved["random_state"])
    game.number = saved["number"] - 1
    clear_flags()
    game.reset(saved["seed"])
    waiting = {agent: iter(own) for agent, own in actions.items()}
    for _ in range(saved["steps"]):
        clear_flags()
        game.step(lambda agent: next(waiting[agent]))
