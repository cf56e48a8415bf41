"""Plays a rule, which is a plain function from an observation to an action."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, HookRLError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import CLOCK
from hookrl.core.envs.agent_games import RandomSeat, action_mask, new_game
from hookrl.core.envs.games import Game, MethodCaller, Seat, as_float
from hookrl.core.envs.host_envs import env_seeds
from hookrl.core.envs.opening import first_copy
from hookrl.core.runs.play import Played, Terms, rounds
from hookrl.core.spaces.agents import GLOBAL_STATE, Agents, spaces_of
from hookrl.core.spaces.padding import ObservationReader, TooLargeError, joined_rows
from hookrl.core.spaces.reader import SpaceReader, leaf_spaces

Rule = Callable[[Any], Any]


def play_rule(
    rule: Rule,
    env: Any,
    terms: Terms,
    against: Any = None,
    before_keeping: Callable[[Agents], None] | None = None,
) -> list[Played]:
    """In one copy, episode after episode, as a rule may remember what it has seen."""
    if against not in (None, "random"):
        raise HookRLError('A rule can play against "random", but not against a policy.')
    with first_copy(env) as first:
        if isinstance(first.env, gym.vector.VectorEnv):
            raise HookRLError("A rule plays one environment at a time, so it takes no VectorEnv.")
    with contextlib.closing(first.env) if first.factory else contextlib.nullcontext():
        if before_keeping:
            before_keeping(first.agents)
        game, agents, played = new_game(first.env, first.agents), first.agents, []
        for own, share in rounds(first, terms.within(first.env), against):
            game.limit = share.limit
            for seed in range(share.seed, share.seed + share.episodes):
                seats = {x: _RuleSeat(rule, game, agents, x, bool(before_keeping)) for x in own}
                game.seats = dict(seats)
                for place, agent in enumerate(x for x in agents if x not in own):
                    space = agents.action_spaces[agent]
                    game.seats[agent] = RandomSeat(space, env_seeds(1, seed, place)[0])
                if callable(reset := getattr(rule, "reset", None)):
                    reset()
                game.reset(seed)
                while game.score is None:
                    game.step()
                share.check(game.score)
                steps = {agent: seat.columns_so_far() for agent, seat in seats.items() if seat.rows}
                played.append(Played(game.score, own, own != agents.ids, steps))
    return played


class _RuleSeat(Seat):
    """For one episode. If it `keeps` its steps, those have any action mask and state too."""

    def __init__(self, rule: Rule, game: Game, agents: Agents, agent: Any, keeps: bool) -> None:
        self._rule, self._game, self._keeps, self.rows = rule, game, keeps, list[Any]()
        self._is_named = agent is not None
        self.columns = frozenset([GLOBAL_STATE] if keeps and self._is_named else [])
        observations, actions = spaces_of(agents, agent)
        self._observations = ObservationReader(observations, spec=_spec)
        wide = functools.partial(_spec, dtype=tf.float64)
        self._actions = SpaceReader(actions, "The rule's action", wide)

    def start(self, obs: Any, info: Any, call: MethodCaller) -> None:
        self._obs, self._inputs = obs, self._kept(obs, info)

    def _kept(self, obs: Any, info: Any) -> dict[str, Any]:
        if not self._keeps:
            return {}
        more = {"action_mask": action_mask(None, info), GLOBAL_STATE: info.get(GLOBAL_STATE)}
        more = {name: np.array(x) for name, x in more.items() if x is not None}
        return {"obs": copy.deepcopy(self._read(obs)), **more}

    def _read(self, obs: Any) -> Any:
        """A rule has no limits, so they grow with what it sees."""
        reader = self._observations
        try:
            return reader.read(obs, batched=False)
        except TooLargeError as error:
            if error.limit is None:
                raise
            limits = reader.limits._replace(**{error.limit: error.count})
        self._observations = ObservationReader(reader.declared, limits, _spec)
        return self._read(obs)

    def action(self, obs: Any = None, info: Any = None) -> Any:
        chosen, leaves = self._rule(self._obs), leaf_spaces(self._actions.space)
        if self._actions.paths == [()] and np.size(chosen) == 1 == np.prod(leaves[0].shape):
            chosen = np.reshape(chosen, leaves[0].shape)
        parts = self._actions.arrays(chosen, batched=False)
        action = self._actions.nest(list(map(_inside, parts, leaves)))
        self._chosen = {"actions": copy.deepcopy(action)} if self._keeps else {}
        self._chosen |= {CLOCK: self._game.length} if self._is_named else {}
        return action

    def complete(self, obs: Any, reward: Any, ends: Any, info: Any, call: MethodCaller) -> None:
        before, self._obs, self._inputs = self._inputs, obs, self._kept(obs, info)
        if self._keeps:
            # A mask may be missing after the end.
            after = {NEXT + name: self._inputs.get(name, x) for name, x in before.items()}
            outcome = {"rewards": np.float32(as_float(reward)), "terminateds": ends[0]}
            self.rows.append({**before, **after, **self._chosen, **outcome, "truncateds": ends[1]})

    def columns_so_far(self) -> dict[str, Any]:
        names = [name for name in self.rows[0] if all(name in row for row in self.rows)]
        return {
            name: tree.map_structure(_stacked, *(row[name] for row in self.rows)) for name in names
        }


def _stacked(*rows: Any) -> Any:
    return joined_rows([np.asarray(row)[None] for row in rows])


def _spec(space: Any, dtype: Any = None) -> tf.TensorSpec:
    return tf.TensorSpec(space.shape, dtype or space.dtype)


def _inside(part: Any, space: Any) -> Any:
    """Amounts are clipped, as a policy's are. A choice that doesn't exist is a mistake."""
    if isinstance(space, gym.spaces.Box) and not np.isnan(part).any():
        part = np.clip(part, space.low, space.high)
        return np.asarray(part if space.dtype.kind == "f" else np.round(part), space.dtype)
    if (part != np.round(part)).any() or not space.contains(part.astype(space.dtype)):
        raise DataError(f"The rule chose {part}, which is not in {space}.")
    return int(part) if isinstance(space, gym.spaces.Discrete) else part.astype(space.dtype)
