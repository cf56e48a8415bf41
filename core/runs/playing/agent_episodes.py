"""Plays episodes of a PettingZoo environment: in every seat, or in one against an opponent."""

import copy
import statistics
from typing import Any, Literal

from hookrl.core.envs.multi_agent.agent_envs import AgentEnvs
from hookrl.core.envs.multi_agent.games import Score
from hookrl.core.envs.multi_agent.seats import RandomSeat
from hookrl.core.envs.opening import env_seeds
from hookrl.core.loop.wiring import lane_spec_for
from hookrl.core.runs.playing.episodes import Episodes, Played, Terms
from hookrl.core.runs.playing.lane_actor import LaneActor
from hookrl.core.teams.roster import Roster

Opponent = Roster | Literal["random"]


class AgentEpisodes(Episodes):
    """With an opponent, the roster acts for the agent `seat`, and the opponent for all others."""

    _envs: AgentEnvs

    def __init__(
        self,
        roster: Roster,
        envs: AgentEnvs,
        terms: Terms,
        seat: Any = None,
        against: Opponent | None = None,
    ) -> None:
        super().__init__(envs, terms)
        self._own = list(envs.agents) if against is None else [seat]
        self._theirs = [agent for agent in envs.agents if agent not in self._own]
        self._lane_actors: list[LaneActor] = []
        envs.unbind()
        self._seat(roster, self._own)
        if isinstance(against, Roster):
            self._seat(against, self._theirs)
        else:
            self._seat_random_players()
        for game in envs.games:
            game.is_training, game.limit = False, terms.limit
        self._reset_envs()
        for lane_actor in self._lane_actors:
            lane_actor.start()

    def _seat(self, roster: Roster, ids: list[Any]) -> None:
        for name, own in roster.seat(self._envs.agents, ids).items():
            internals = roster.internals[name]
            spec, lanes = lane_spec_for(internals.agent, own), self._envs.num_envs * len(own)
            self._lane_actors.append(LaneActor(internals.acting, spec, lanes))
            self._envs.bind(spec.codecs.actions, self._lane_actors[-1].arrays)

    def _seat_random_players(self) -> None:
        for place, agent in enumerate(self._theirs):
            seeds = env_seeds(self._envs.num_envs, self._terms.seed, place)
            for game, seed in zip(self._envs.games, seeds, strict=True):
                space = copy.deepcopy(self._envs.agents.action_spaces[agent])
                space.seed(seed)
                game.seats[agent] = RandomSeat(space)

    def step(self) -> None:
        waiting, actions = self.waiting(), []
        for stream, lane_actor in enumerate(self._lane_actors):
            actions += lane_actor.act(self._terms.explore, self._tick(stream))
        self._envs.step(actions)
        self._ticks += 1
        for lane_actor in self._lane_actors:
            lane_actor.take_in(self._ticks)
        for index, game in enumerate(self._envs.games):
            if game.score is not None and waiting[index]:
                self._played[index].append(self._as_played(game.score))
                if game.score.was_cut:
                    self._at_limit()

    def _as_played(self, score: Score) -> Played:
        returns = {agent: score.returns[agent] for agent in self._own if agent in score.returns}
        total = statistics.fmean(returns.values() or [0.0])
        infos = {agent: score.infos[agent] for agent in returns}
        if not self._theirs:
            return Played(total, score.length, [], infos, returns)
        theirs = [score.returns[agent] for agent in self._theirs if agent in score.returns]
        lead = total - max(theirs, default=0.0)
        return Played(total, score.length, [], infos, returns, lead)
