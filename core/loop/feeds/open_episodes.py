"""The open episodes of plain environments as JSON and arrays, and the way back into them."""

from typing import Any

import numpy as np
import tree

from hookrl.core.envs.host_envs import EnvList
from hookrl.core.envs.journal import Journal
from hookrl.core.ops.nests import by_path
from hookrl.core.spaces.codecs import Codecs


def describe_episodes(envs: EnvList) -> tuple[list[Any], dict[str, Any]]:
    """How each lane's episode began, and its actions since, as `<lane>/actions`."""
    episodes = []
    arrays: dict[str, Any] = {}
    for lane, journal in enumerate(envs.journals):
        steps = None if journal.actions is None else len(journal.actions)
        random_state = tree.map_structure(lambda x: np.asarray(x).tolist(), journal.random_state)
        episodes.append({"seed": journal.seed, "random_state": random_state, "steps": steps})
        if journal.actions:
            actions = tree.map_structure(lambda *leaves: np.array(leaves), *journal.actions)
            arrays |= by_path(f"{lane}/actions", actions)
    return episodes, arrays


def replay_episodes(
    envs: EnvList, codecs: Codecs, episodes: list[Any], arrays: dict[str, Any], expected: list[Any]
) -> str | None:
    """Returns why that failed, if it did. `expected` has the leaves of the last observations."""
    for lane, episode in enumerate(episodes):
        if episode["steps"] is None:
            return "an episode was too long to record"
        leaves = [arrays.get(name) for name in by_path(f"{lane}/actions", codecs.actions.specs)]
        actions = [envs.action(leaves, step) for step in range(episode["steps"])]
        journal = Journal(episode["seed"], episode["random_state"], actions)
        try:
            obs = journal.replay(envs.envs[lane])
        except Exception as error:  # In another state, the old actions may well be illegal.
            return f"replaying an episode's actions raised {error!r}"
        seen = [] if obs is None else codecs.observations.arrays(obs, batched=False)
        if not seen or any((a != b[lane]).any() for a, b in zip(seen, expected, strict=True)):
            return "replaying an episode's actions gave other observations"
        envs.journals[lane] = journal
    return None
