"""The games of PettingZoo's two protocols, with the action masks that they give their agents."""

import copy
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.base.errors import DataError
from hookrl.core.envs import games
from hookrl.core.envs.games import (
    ACTS,
    RECAST,
    Seat,
    as_float,
    copy_of_info,
    for_agent,
    is_mapping,
    read_ends,
)
from hookrl.core.envs.ids import has_agents, is_turn_based
from hookrl.core.envs.wrappers import Attributes
from hookrl.core.spaces.agents import AGENT_INDEX, ENV_EPS_ID, GLOBAL_STATE, NAMELESS, Agents

_MASK = "action_mask"
_GOES_ON = (False, False)
_FROM_RESET = ("observations", "infos")
_FROM_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


def action_mask(obs: Any, info: Any) -> Any:
    """An agent's mask, in either of the places where PettingZoo's games put it; else `None`."""
    for place in (obs, info):
        if is_mapping(place) and place.get(_MASK) is not None:
            return place[_MASK]
    return None


def gives_masks(env: Any) -> bool:
    """Whether an environment of any kind has them in those places. It is reset to find out."""
    result = env.reset(seed=0)
    if not has_agents(env):
        return action_mask(*result) is not None
    if is_turn_based(env):
        obs, *_, info = env.last()
        return action_mask(obs, info) is not None
    return any(action_mask(obs, result[1].get(x)) is not None for x, obs in result[0].items())


def _parts(space: Any, obs: Any, info: Any) -> list[Any]:
    """The mask of each index of an action; none unless there is a mask that fits the space."""
    mask = action_mask(obs, info)
    if mask is None or not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return []
    mask = np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)
    if isinstance(space, spaces.Discrete):
        return [mask] if len(mask) == space.n else []
    ends = np.cumsum(space.nvec)
    return np.split(mask, ends[:-1]) if len(mask) == ends[-1] else []


def must_wait(space: Any, obs: Any, info: Any) -> bool:
    """Whether a mask allows nothing, as in a parallel game when it is another's turn."""
    parts = _parts(space, obs, info)
    return bool(parts) and not any(map(np.count_nonzero, parts))


def idle_action(space: Any) -> Any:
    """For an agent that must wait, as `step` may want an action of each."""
    return int(space.start) if isinstance(space, spaces.Discrete) else space.start.copy()


class RandomSeat(Seat):
    """An agent that takes any legal action with the same probability."""

    def __init__(self, space: Any, seed: int) -> None:
        self._space = copy.deepcopy(space)
        self._space.seed(seed)

    def action(self, obs: Any = None, info: Any = None) -> Any:
        space = self._space
        parts = [(part != 0).astype(np.int8) for part in _parts(space, obs, info)]
        if parts and isinstance(space, spaces.Discrete):
            return int(space.sample(parts[0]))
        return space.sample(tuple(parts) if parts and len(space.shape) == 1 else None)


def refuse_forbidden(agent: Any, action: Any, space: Any, obs: Any, info: Any) -> None:
    parts = _parts(space, obs, info)
    for part, index in zip(parts, np.ravel(action - space.start) if parts else (), strict=True):
        if not part[index] and part.any():
            raise DataError(
                f"The policy of {agent!r} chose an action that its action_mask forbids. Give the "
                "policy hooks=['action_mask'], when you build it or in hookrl.load."
            )


def new_game(env: Any, agents: Agents) -> games.Game:
    if agents.ids == NAMELESS:
        return games.SoloGame(env)
    return (TurnBasedGame if agents.turn_based else ParallelGame)(env, agents)


class _AgentsGame(games.Game):
    """Agents may wait for their turn, join late and leave early.

    Attributes:
        open: the latest observation and info of each agent that is in an episode.
        acting: the agents that act at the next step.
    """

    def __init__(self, env: Any, agents: Agents) -> None:
        super().__init__(env)
        self.attributes, self._agents = Attributes(env), agents
        self._places = {agent: place for place, agent in enumerate(agents)}
        self._gives_state = gives_state(env)
        self.open: dict[Any, tuple[Any, Any]] = {}
        self.acting: list[Any] = []
        self._state: Any = None
        self._last_state: Any = None

    def _begin(self, seed: int | None) -> None:
        self.open, self._state = {}, None
        self._open(seed)
        if not self.acting:
            raise DataError("After reset(), the environment has no agent that can act.")
        self._call_up()

    def step(self, replayed: Mapping[Any, Iterator[Any]] | None = None) -> None:
        actions = {x: next(replayed[x]) if replayed else self._choose(x) for x in self.acting}
        self.length += 1
        for agent, x in actions.items() if self.length <= games.MAX_ACTIONS else ():
            self._taken[agent].append(x if type(x) is int else games.copy_of_action(x))
        self._state = None
        self._play(actions)
        if self.acting and self.length != self.limit:
            self._call_up()
        else:
            self._infos |= {agent: copy_of_info(info) for agent, (_, info) in self.open.items()}
            self._finish(was_cut=bool(self.acting))

    def _open(self, seed: int | None) -> None:
        """Reset the environment, and set `acting`."""
        raise NotImplementedError

    def _play(self, actions: dict[Any, Any]) -> None:
        """Step it, pass on what that brings, and set `acting`, which is empty once it is over."""
        raise NotImplementedError

    def _observations(self) -> Mapping[Any, Any]:
        """What every agent sees now."""
        raise NotImplementedError

    def _call_up(self) -> None:
        for agent in self.acting:
            self.seats[agent].mark(ACTS)

    def _choose(self, agent: Any) -> Any:
        action = self.seats[agent].action(*self.open[agent])
        refuse_forbidden(agent, action, self._agents.action_spaces[agent], *self.open[agent])
        return action

    def _hear(self, agent: Any, obs: Any, reward: Any, ends: tuple[Any, Any], info: Any) -> None:
        """Pass on what an agent was given. `ends` is its termination and its truncation."""
        if agent not in self._places:
            raise DataError(f"The environment's agent {agent!r} is not among its possible_agents.")
        seat, has_ended = self.seats[agent], any(ends)
        try:
            if agent in self.open:
                info_with_columns = self._with_columns(agent, info, has_ended)
                seat.complete(obs, reward, ends, info_with_columns, _no_method)
            elif not has_ended:
                seat.start(obs, self._with_columns(agent, info), _no_method)
            self._returns[agent] = self._returns.get(agent, 0.0) + as_float(reward)
        except DataError as error:
            raise for_agent(agent, error) from None
        if has_ended:
            self.open.pop(agent, None)
            self._infos[agent] = copy_of_info(info)
        else:
            self.open[agent] = obs, info

    def _with_columns(self, agent: Any, info: Any, has_ended: bool = False) -> Any:
        wanted = self.seats[agent].columns
        if not (wanted and is_mapping(info)):
            return info
        return {
            **info,
            AGENT_INDEX: self._places[agent],
            GLOBAL_STATE: self._global_state(has_ended) if GLOBAL_STATE in wanted else None,
            ENV_EPS_ID: self.number if self.limit is None else -1,
        }

    def _global_state(self, has_ended: bool) -> Any:
        if self._state is not None:
            return self._state
        try:
            if self._gives_state:
                self._state = _flat_state(self.env, self._agents)
            else:
                self._state = _joined_observations(self._agents, self._observations())
        except Exception:
            # Many games take their world apart at the end, and have no state after it.
            if not has_ended:
                raise
            return self._last_state
        self._last_state = self._state
        return self._state

    def _check_exits(self, ended: Collection[Any]) -> None:
        """`ended` has those that ended at this step. Once all have, `env.agents` doesn't matter."""
        for agent in ended if self.acting else ():
            if agent in self.env.agents:
                raise DataError(
                    f"The agent {agent!r} was terminated or truncated, and is still in env.agents. "
                    "Remove it from that list at the same step, or don't end its episode."
                )
        for agent in self.open.keys() - set(self.env.agents):
            raise DataError(
                f"The agent {agent!r} left env.agents, but was neither terminated nor truncated."
            )

    def _generators(self) -> dict[str, Any]:
        """Among its attributes and theirs in turn, as PettingZoo has no one place for them."""
        found = dict(vars(self.env.unwrapped))
        for name, attribute in list(found.items()):
            holder = attribute.unwrapped if hasattr(type(attribute), "unwrapped") else attribute
            found |= {f"{name}.{key}": x for key, x in getattr(holder, "__dict__", {}).items()}
        kinds = np.random.Generator, np.random.RandomState
        return {name: value for name, value in found.items() if isinstance(value, kinds)}

    def _random_state(self) -> Any:
        return {
            name: x.bit_generator.state if hasattr(x, "bit_generator") else x.get_state(False)
            for name, x in self._generators().items()
        }

    def _set_random_state(self, state: Any) -> None:
        self.env.reset(seed=0)  # Some make their generators only when they are seeded.
        for name, generator in self._generators().items():
            if name in state and hasattr(generator, "bit_generator"):
                generator.bit_generator.state = state[name]
            elif name in state:
                generator.set_state(state[name])


class ParallelGame(_AgentsGame):
    """A step completes a transition of each agent that acted in it.

    An agent whose mask allows nothing waits, and its transition lasts until it can act again.
    """

    def _open(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        self._seen, infos = _dicts(result, "reset", _FROM_RESET)
        # The reward of each waiting agent, since it last acted.
        self._owed: dict[Any, float] = {}
        for agent in self.env.agents:
            obs = _of(agent, self._seen, "observation")
            self._hear_unless_waiting(agent, obs, 0.0, _GOES_ON, infos.get(agent, {}))
        self._find_acting()

    def _play(self, actions: dict[Any, Any]) -> None:
        for agent in self._owed:
            actions[agent] = idle_action(self._agents.action_spaces[agent])
        result = self.env.step(actions)
        self._seen, rewards, terminations, truncations, infos = _dicts(result, "step", _FROM_STEP)
        acted, ended = self.acting, []
        for agent in dict.fromkeys([*self.open, *self._owed, *self.env.agents]):
            ends = _ends(agent, terminations.get(agent), truncations.get(agent))
            if ends[0] and agent not in self._seen:  # Nothing is chosen after a termination.
                obs = self.open.get(agent, [None])[0]
            else:
                obs = _of(agent, self._seen, "observation")
            reward = _of(agent, rewards, "reward") if agent in acted else rewards.get(agent, 0.0)
            self._hear_unless_waiting(agent, obs, reward, ends, infos.get(agent, {}))
            if any(ends):
                ended.append(agent)
        self._find_acting()
        self._check_exits(ended)
        if self.acting and self.acting != acted:
            for agent in acted:
                self.seats[agent].mark(RECAST)

    def _hear_unless_waiting(
        self, agent: Any, obs: Any, reward: Any, ends: tuple[bool, bool], info: Any
    ) -> None:
        if agent in self._owed:
            reward = as_float(reward) + self._owed.pop(agent)
        if any(ends) or not must_wait(self._agents.action_spaces.get(agent), obs, info):
            self._hear(agent, obs, reward, ends, info)
        elif all(seat.may_wait for seat in self.seats.values()):
            self._owed[agent] = as_float(reward)
        else:
            raise DataError(
                f"The action mask of {agent!r} allows nothing, and a hook needs agents that act at "
                "the same time. Allow it an action that does nothing."
            )

    def _find_acting(self) -> None:
        self.acting = [agent for agent in self.open if agent not in self._owed]
        if self._owed and not self.acting:
            raise DataError(
                f"The action masks of {list(self._owed)} allow nothing, and no other agent can "
                "act. End their episodes, or allow an action that does nothing."
            )

    def _observations(self) -> Mapping[Any, Any]:
        return self._seen


class TurnBasedGame(_AgentsGame):
    """A transition runs from an agent's turn to its next turn, or to its end."""

    def _open(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._go_to_next_turn()

    def _play(self, actions: dict[Any, Any]) -> None:
        (action,) = actions.values()
        self.env.step(action)
        self._go_to_next_turn()

    def _go_to_next_turn(self) -> None:
        """Each agent that has ended gets its last reward on the way, and steps `None`."""
        self.acting, ended = [], set()
        while self.env.agents and not self.acting:
            agent = self.env.agent_selection
            if agent in ended:
                raise DataError(f"The agent {agent!r} is still selected after its step(None).")
            obs, reward, terminated, truncated, info = self.env.last()
            ends = _ends(agent, terminated, truncated)
            if obs is None and ends[0]:
                obs = self.open.get(agent, [None])[0]
            self._hear(agent, obs, reward, ends, info)
            if agent in self.open:
                self.acting = [agent]
            else:
                ended.add(agent)
                self.env.step(None)
        flags = self.env.terminations, self.env.truncations
        self._check_exits([x for x in ended if any(_ends(x, *(each.get(x) for each in flags)))])

    def _observations(self) -> Mapping[Any, Any]:
        return {agent: self.env.observe(agent) for agent in self.env.agents}


def _ends(agent: Any, terminated: Any, truncated: Any) -> tuple[bool, bool]:
    try:
        return read_ends(terminated, truncated)
    except DataError as error:
        raise for_agent(agent, error) from None


def _dicts(result: Any, method: str, names: tuple[str, ...]) -> tuple[Mapping[Any, Any], ...]:
    if not isinstance(result, tuple):
        fault = f"It gave a {type(result).__name__}."
    elif len(result) != len(names):
        fault = f"It gave {len(result)} values."
    elif all(map(is_mapping, result)):
        return result
    else:
        name, value = next(x for x in zip(names, result, strict=True) if not is_mapping(x[1]))
        fault = f"Its {name} are {reprlib.repr(value)}."
    raise DataError(
        f"The environment's {method}() must return ({', '.join(names)}), each as a dict by "
        f"agent. {fault}"
    )


def _of(agent: Any, values: Mapping[Any, Any], what: str) -> Any:
    if agent not in values:
        raise DataError(f"The environment gave no {what} for the agent {agent!r}.")
    return values[agent]


def _no_method(name: str) -> None:
    """An environment's method cannot be asked about one agent."""


def gives_state(env: Any) -> bool:
    """PettingZoo's own `state` only raises, and many environments have an array of that name."""
    import pettingzoo

    root = env.unwrapped
    inherited = pettingzoo.AECEnv.state, pettingzoo.ParallelEnv.state
    return callable(root.state) and type(root).state not in inherited


def _flat_state(env: Any, agents: Agents) -> Any:
    """`env.state()` as a vector."""
    space = getattr(env, "state_space", None)
    if space is None or isinstance(space, spaces.Box):
        state = np.array(env.state(), np.float32).ravel()
    else:
        state = np.array(spaces.flatten(space, env.state()), np.float32)
    if state.shape != agents.state_space.shape:
        raise DataError(
            f"The environment's state() gave {state.size} values, and its state_space or its "
            f"first state has {agents.state_space.shape[0]}."
        )
    return state


def _joined_observations(agents: Agents, observations: Mapping[Any, Any]) -> Any:
    """What stands for the state of an environment that gives none."""
    parts: list[Any] = []
    for agent, space in agents.observation_spaces.items():
        if observations.get(agent) is None:
            parts.append(np.zeros(spaces.flatdim(space)))
        else:
            try:
                parts.append(spaces.flatten(space, observations[agent]))
            except (LookupError, TypeError, ValueError) as error:
                raise DataError(f"The observation of {agent!r} is outside {space}.") from error
    return np.concatenate(parts, dtype=np.float32)
