"""The agents of an environment, as a policy knows them before it has seen one."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.base.errors import SpaceError
from hookrl.core.spaces.as_json import same_space, space_from_json, space_to_json


@dataclasses.dataclass(frozen=True, eq=False)
class Agents:
    """What `describe_agents` gives. Iterating over it gives the ids.

    Attributes:
        ids: the environment's `possible_agents`. The column `agent_index` is a place in it.
        observation_spaces: each agent's, by its id.
        action_spaces: the same.
        state_space: that of the column `global_state`, which is a float32 vector.
        turn_based: whether one agent acts at a time.
    """

    ids: tuple[Any, ...]
    observation_spaces: Mapping[Any, spaces.Space[Any]]
    action_spaces: Mapping[Any, spaces.Space[Any]]
    state_space: spaces.Box
    turn_based: bool

    def __iter__(self) -> Iterator[Any]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Agents) and agents_to_json(self) == agents_to_json(other)


def difference(built: Agents, found: Agents) -> str:
    """A clause that says how two that are not equal differ."""
    if built.ids != found.ids:
        return f"the agents {list(built)}, and this environment has {list(found)}"
    if built.turn_based != found.turn_based:
        kinds = {True: "take turns", False: "act at the same time"}
        return f"agents that {kinds[built.turn_based]}, and these {kinds[found.turn_based]}"
    for agent in built:
        own = built.observation_spaces[agent], built.action_spaces[agent]
        if not has_spaces(found, agent, *own):
            return (
                f"an agent {agent!r} with the spaces {own[0]} and {own[1]}, and here it has "
                f"{found.observation_spaces[agent]} and {found.action_spaces[agent]}"
            )
    return f"the state {built.state_space}, and this environment has {found.state_space}"


def has_spaces(agents: Agents, agent: Any, observation_space: Any, action_space: Any) -> bool:
    observes = same_space(agents.observation_spaces[agent], observation_space)
    return observes and same_space(agents.action_spaces[agent], action_space)


def id_to_json(agent: Any) -> Any:
    if isinstance(agent, tuple):
        return [id_to_json(part) for part in agent]
    if isinstance(agent, np.generic):
        agent = agent.item()
    if not isinstance(agent, str | int):
        raise SpaceError(
            f"An agent's id must be text, a whole number or a tuple of those, not {agent!r}."
        )
    return agent


def id_from_json(data: Any) -> Any:
    return tuple(map(id_from_json, data)) if isinstance(data, list) else data


def agents_to_json(agents: Agents) -> dict[str, Any]:
    return {
        "ids": [id_to_json(agent) for agent in agents],
        "observation_spaces": [space_to_json(agents.observation_spaces[each]) for each in agents],
        "action_spaces": [space_to_json(agents.action_spaces[each]) for each in agents],
        "state_space": space_to_json(agents.state_space),
        "turn_based": agents.turn_based,
    }


def agents_from_json(data: Mapping[str, Any]) -> Agents:
    ids = id_from_json(data["ids"])
    state_space = space_from_json(data["state_space"])
    assert isinstance(state_space, spaces.Box)
    return Agents(
        ids,
        dict(zip(ids, map(space_from_json, data["observation_spaces"]), strict=True)),
        dict(zip(ids, map(space_from_json, data["action_spaces"]), strict=True)),
        state_space,
        data["turn_based"],
    )
