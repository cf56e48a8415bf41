"""`evaluate`: the returns of whole episodes."""

import collections
import statistics
from typing import Any

import numpy as np

from hookrl.core.base.errors import ConfigError
from hookrl.core.policy.policy import Policy
from hookrl.core.runs.playing.agent_episodes import Opponent
from hookrl.core.runs.playing.episodes import Played
from hookrl.core.runs.playing.eval_result import EvalResult
from hookrl.core.runs.playing.play import play
from hookrl.core.teams.team import Team, roster_of


def evaluate(
    policy: Policy | Team,
    env: Any,
    episodes: int = 10,
    *,
    explore: bool = False,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    against: Policy | Team | str | None = None,
) -> EvalResult:
    """Play `episodes` episodes. Nothing in the policy changes.

    Each copy of the environment plays a share that is fixed beforehand, so that episodes which end
    early are not favoured.

    Args:
        policy: the policy or the team to play.
        env: an id, an `Env`, a `VectorEnv`, a `TensorEnv`, a PettingZoo environment, or a function
            that makes one.
        episodes: how many.
        explore: whether to explore as in training.
        seed: seeds the episodes. Default: the policy's seed.
        max_episode_steps: an episode that has not ended by then is cut, with a warning. By default
            none is cut, and one that lasts a million steps without a `TimeLimit` is an error.
        against: a policy, a team, or `"random"` for random legal actions. `policy` then plays each
            seat in an equal share of the episodes, and this all other seats. The returns are
            those of `policy`, which wins if its return is above that of every other seat.
    """
    opponent: Opponent | None = None
    if isinstance(against, Policy | Team):
        opponent = roster_of(against)
    elif against == "random":
        opponent = "random"
    elif against is not None:
        raise ConfigError(f'against must be a policy, a team or "random", not {against!r}.')
    roster = roster_of(policy)
    return summary_of(
        play(roster, env, episodes, explore, seed, max_episode_steps, against=opponent)
    )


def summary_of(played: list[Played]) -> EvalResult:
    by_agent = collections.defaultdict(list)
    for episode in played:
        for agent, total in episode.agent_returns.items():
            by_agent[agent].append(total)
    signs = [np.sign(each.lead) for each in played if each.lead is not None]
    outcomes = {"wins": signs.count(1), "draws": signs.count(0), "losses": signs.count(-1)}
    return EvalResult(
        [each.total for each in played],
        [each.length for each in played],
        {agent: statistics.fmean(totals) for agent, totals in by_agent.items()},
        outcomes if signs else {},
        [each.info for each in played],
    )
