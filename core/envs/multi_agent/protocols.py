"""PettingZoo's two protocols: all agents at once, and one after another."""

import reprlib
from collections.abc import Mapping
from typing import Any

from hookrl.core.base.errors import DataError
from hookrl.core.envs.multi_agent.games import Game, as_float
from hookrl.core.envs.multi_agent.masks import idle_action, is_mapping, must_wait
from hookrl.core.envs.step_check import read_flag

_GOES_ON = (False, False)
_FROM_RESET = ("observations", "infos")
_FROM_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


class ParallelGame(Game):
    """A step completes a transition of each agent that acted in it.

    An agent whose mask allows nothing waits, and its transition lasts until it can act again.
    """

    def _begin(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        self._seen, infos = _dicts(result, "reset", _FROM_RESET)
        # The reward of each waiting agent, since it last acted.
        self._owed: dict[Any, float] = {}
        for agent in self.env.agents:
            obs = _of(agent, self._seen, "observation")
            self._hear_unless_waiting(agent, obs, 0.0, _GOES_ON, infos.get(agent, {}))
        self._find_acting()

    def play(self, actions: dict[Any, Any]) -> Any:
        for agent in self._owed:
            actions[agent] = idle_action(self._agents.action_spaces[agent])
        return self.env.step(actions)

    def _advance(self, result: Any) -> None:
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
                self.seats[agent].recast()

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


class TurnBasedGame(Game):
    """A transition runs from an agent's turn to its next turn, or to its end."""

    def _begin(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._go_to_next_turn()

    def play(self, actions: dict[Any, Any]) -> None:
        (action,) = actions.values()
        self.env.step(action)

    def _advance(self, result: None) -> None:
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
        return read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
    except DataError as error:
        raise DataError(f"For the agent {agent!r}: {error}") from None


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
