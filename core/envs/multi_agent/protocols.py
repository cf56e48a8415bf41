"""PettingZoo's two protocols: all agents at once, and one after another."""

import reprlib
from collections.abc import Mapping
from typing import Any

from hookrl.core.base.errors import DataError
from hookrl.core.envs.multi_agent.games import Game
from hookrl.core.envs.multi_agent.seats import is_mapping

_GOES_ON = (False, False)
_FROM_RESET = ("observations", "infos")
_FROM_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


class ParallelGame(Game):
    """A step completes a transition of each agent that acted in it."""

    def _begin(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        self._seen, infos = _dicts(result, "reset", _FROM_RESET)
        self._gone: set[Any] = set()
        for agent in self.env.agents:
            self._hear(
                agent, _of(agent, self._seen, "observation"), 0.0, _GOES_ON, infos.get(agent, {})
            )
        self.acting = list(self.open)

    def play(self, actions: dict[Any, Any]) -> Any:
        return self.env.step(actions)

    def _advance(self, result: Any) -> None:
        self._seen, rewards, terminations, truncations, infos = _dicts(result, "step", _FROM_STEP)
        # Some environments leave an agent that has ended in their list.
        self._gone.intersection_update(self.env.agents)
        joining = [
            each for each in self.env.agents if each not in self.open and each not in self._gone
        ]
        for agent in [*self.open, *joining]:
            ends = terminations.get(agent, False), truncations.get(agent, False)
            if ends[0] and agent not in self._seen:  # Nothing is chosen after a termination.
                obs = self.open.get(agent, [None])[0]
            else:
                obs = _of(agent, self._seen, "observation")
            reward = rewards.get(agent, 0.0) if agent in joining else _of(agent, rewards, "reward")
            self._hear(agent, obs, reward, ends, infos.get(agent, {}))
            if agent not in self.open:
                self._gone.add(agent)
        self._refuse_silent_exits()
        self.acting = list(self.open)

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
            if obs is None and terminated:
                obs = self.open.get(agent, [None])[0]
            self._hear(agent, obs, reward, (terminated, truncated), info)
            if agent in self.open:
                self.acting = [agent]
            else:
                ended.add(agent)
                self.env.step(None)
        self._refuse_silent_exits()

    def _observations(self) -> Mapping[Any, Any]:
        return {agent: self.env.observe(agent) for agent in self.env.agents}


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
