"""Plays one copy of a PettingZoo environment, and tells each agent's seat what it brings."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from hookrl.core.base.errors import DataError
from hookrl.core.batch.schema import AGENT_INDEX, ENV_EPS_ID, GLOBAL_STATE
from hookrl.core.envs.final_infos import copy_of_info
from hookrl.core.envs.journal import Journal
from hookrl.core.envs.multi_agent.describing import flat_state, gives_state, joined_observations
from hookrl.core.envs.multi_agent.masks import is_mapping, refuse_forbidden
from hookrl.core.envs.multi_agent.randomness import random_states
from hookrl.core.envs.multi_agent.seats import Seat
from hookrl.core.spaces.agents import Agents


class Score(NamedTuple):
    """A finished episode: the return and last `info` of each agent in it, and its steps."""

    returns: dict[Any, float]
    infos: dict[Any, Any]
    length: int
    was_cut: bool


class Game:
    """A copy that resets itself. Subclasses speak PettingZoo's two protocols.

    Attributes:
        seats: each agent's seat.
        open: the latest observation and info of each agent that is in an episode.
        acting: the agents that act at the next step.
        number: counts episodes, from the seed of the last seeded reset on.
        is_training: whether `env_eps_id` is that number, and not -1.
        limit: the steps after which an episode is cut, if any.
        score: that of the episode which the last step has ended, if it has.
    """

    def __init__(self, env: Any, agents: Agents) -> None:
        self.env, self._agents = env, agents
        self._places = {agent: place for place, agent in enumerate(agents)}
        self._gives_state = gives_state(env)
        self.seats: dict[Any, Seat] = {}
        self.open: dict[Any, tuple[Any, Any]] = {}
        self.acting: list[Any] = []
        self.number, self.is_training = 0, True
        self.limit: float | None = None
        self.score: Score | None = None
        self.journal = Journal(None, None, None)
        self._state: Any = None
        self._last_state: Any = None

    def reset(self, seed: int | None) -> None:
        self.number = (self.number + 1 if seed is None else seed) % 2**31
        self.journal = Journal(seed, random_states(self.env) if seed is None else None, [])
        self.open, self._state, self._length = {}, None, 0
        self._returns: dict[Any, float] = {}
        self._final_infos: dict[Any, Any] = {}
        self._begin(seed)
        if not self.acting:
            raise DataError("After reset(), the environment has no agent that can act.")
        self._call_up()

    def step(self, choose: Callable[[Any], Any] | None = None) -> None:
        """`choose(agent)` takes the place of the seats' actions."""
        self.take_in(self.play(self.actions(choose)))

    def actions(self, choose: Callable[[Any], Any] | None = None) -> dict[Any, Any]:
        """The first part of `step`."""
        actions = {agent: (choose or self._seat_action)(agent) for agent in self.acting}
        # The environment may change an array that it is given.
        self.journal.add({n: x if type(x) is int else copy.deepcopy(x) for n, x in actions.items()})
        return actions

    def play(self, actions: dict[Any, Any]) -> Any:
        """The second part, which is the environment's own step."""
        raise NotImplementedError

    def take_in(self, result: Any) -> None:
        """The last part, with what `play` has returned."""
        self._state, self.score = None, None
        self._length += 1
        self._advance(result)
        if self.acting and self._length != self.limit:
            self._call_up()
        else:
            for agent, (_, info) in self.open.items():
                self._keep_info(agent, info)
            self.score = Score(
                self._returns, self._final_infos, self._length, was_cut=bool(self.acting)
            )
            self.reset(None)

    def _begin(self, seed: int | None) -> None:
        """Reset the environment, and set `acting`."""
        raise NotImplementedError

    def _advance(self, result: Any) -> None:
        """Pass on what a step has brought, and set `acting`, which is empty once it is over."""
        raise NotImplementedError

    def _observations(self) -> Mapping[Any, Any]:
        """What every agent sees now."""
        raise NotImplementedError

    def _call_up(self) -> None:
        for agent in self.acting:
            self.seats[agent].call_up()

    def _seat_action(self, agent: Any) -> Any:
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
                seat.complete(obs, reward, *ends, self._with_columns(agent, info, has_ended))
            elif not has_ended:
                seat.start(obs, self._with_columns(agent, info))
        except DataError as error:
            raise DataError(f"For the agent {agent!r}: {error}") from None
        self._returns[agent] = self._returns.get(agent, 0.0) + as_float(reward)
        if has_ended:
            self.open.pop(agent, None)
            self._keep_info(agent, info)
        else:
            self.open[agent] = obs, info

    def _keep_info(self, agent: Any, info: Any) -> None:
        self._final_infos[agent] = copy_of_info(info) if is_mapping(info) else {}

    def _with_columns(self, agent: Any, info: Any, has_ended: bool = False) -> Any:
        wanted = self.seats[agent].columns
        if not (wanted and is_mapping(info)):
            return info
        return {
            **info,
            AGENT_INDEX: self._places[agent],
            GLOBAL_STATE: self._global_state(has_ended) if GLOBAL_STATE in wanted else None,
            ENV_EPS_ID: self.number if self.is_training else -1,
        }

    def _global_state(self, has_ended: bool) -> Any:
        if self._state is not None:
            return self._state
        try:
            if self._gives_state:
                self._state = flat_state(self.env, self._agents)
            else:
                self._state = joined_observations(self._agents, self._observations())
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


def as_float(reward: Any) -> float:
    return float(reward if isinstance(reward, float | int) else np.asarray(reward, float).item())
