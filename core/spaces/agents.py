"""The agents of an environment, as a policy knows them before it has seen one."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.base.errors import HookRLError, SpaceError
from hookrl.core.spaces.as_json import same_space, space_from_json, space_to_json

# The columns of a policy that knows its agents. They come the way that `info` columns do.
AGENT_INDEX, GLOBAL_STATE, ENV_EPS_ID = "agent_index", "global_state", "env_eps_id"
# The ids of a gymnasium environment's agents: there is one, and it has no name.
NAMELESS = (None,)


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


def nameless_agent(observation_space: Any, action_space: Any) -> Agents:
    no_state = spaces.Box(0, 0, (0,))
    return Agents(NAMELESS, {None: observation_space}, {None: action_space}, no_state, False)


def need_names(ids: Sequence[Any], who: str, given: object) -> None:
    """Refuse an environment or a dataset whose agent has no name, as `who` goes by names."""
    if ids == NAMELESS:
        raise HookRLError(f"{who} needs a PettingZoo environment, and {given} is none.")


def spaces_of(agents: Agents, agent: Any) -> tuple[Any, Any]:
    return agents.observation_spaces[agent], agents.action_spaces[agent]


def has_spaces(agents: Agents, agent: Any, *both: Any) -> bool:
    return all(map(same_space, spaces_of(agents, agent), both))


def check_spaces(agents: Agents, own: Sequence[Any], both: tuple[Any, Any], label: str) -> None:
    """Refuse the agents `own` unless they have both spaces of the policy that has this label."""
    fitting = [agent for agent in own if has_spaces(agents, agent, *both)]
    for agent in (each for each in own if each not in fitting):
        theirs = spaces_of(agents, agent)
        for role, ours, its in zip(("observation", "action"), both, theirs, strict=True):
            if agent is None and not same_space(its, ours):
                raise SpaceError(
                    f"The policy's {role} space is {ours}, and the environment's {its}."
                )
        if not fitting:
            raise SpaceError(
                f"The {label} has the spaces {_both(both)}, and its agent {agent!r} has "
                f"{_both(theirs)}."
            )
        raise SpaceError(
            f"The agents {fitting[0]!r} and {agent!r} cannot share one policy: the first has the "
            f"spaces {_both(both)}, and the second {_both(theirs)}. Give them a policy each in a "
            "hookrl.Team, or use --policies each."
        )


def _both(pair: tuple[Any, Any]) -> str:
    return " and ".join(map(str, pair))


def difference(built: Agents, found: Agents) -> str | None:
    """A clause that says how they differ. A nameless agent may stand for any one."""
    if found.ids == NAMELESS or built == found:
        return None
    if built.ids != found.ids:
        return f"the agents {list(built)}, and this environment has {list(found)}"
    if built.turn_based != found.turn_based:
        kinds = {True: "take turns", False: "act at the same time"}
        return f"agents that {kinds[built.turn_based]}, and these {kinds[found.turn_based]}"
    for agent in built:
        if not has_spaces(found, agent, *spaces_of(built, agent)):
            own, other = (_both(spaces_of(each, agent)) for each in (built, found))
            return f"an agent {agent!r} with the spaces {own}, and here it has {other}"
    return f"the state {built.state_space}, and this environment has {found.state_space}"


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
