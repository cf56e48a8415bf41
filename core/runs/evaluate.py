"""`evaluate` and `collect`: the returns of whole episodes, and their steps as a dataset."""

import collections
import dataclasses
import os
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import CLOCK
from hookrl.core.datasets.columns import MOMENT
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.datasets.files import check_destination, write_dataset
from hookrl.core.envs.ids import TENSOR_PREFIX, record_env
from hookrl.core.loop.backlog import LIVE
from hookrl.core.loop.collector import ENV_ACTIONS
from hookrl.core.policy.policy import Policy
from hookrl.core.runs.play import Opponent, Played, play
from hookrl.core.spaces.agents import Agents, spaces_of
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.teams.team import Team, roster_of


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """The episodes that were played.

    Attributes:
        returns: each one's sum of the environment's own rewards. With several agents, it is the
            mean over those that took part.
        lengths: each one's steps.
        agent_returns: each agent's mean return, in a PettingZoo environment.
        outcomes: against an opponent, the numbers of `"wins"`, `"draws"` and `"losses"`.
        infos: the `info` of each one's last step. In a PettingZoo environment, each is a dict of
            those by agent.
    """

    returns: list[float]
    lengths: list[int]
    agent_returns: dict[Any, float] = dataclasses.field(default_factory=dict)
    outcomes: dict[str, int] = dataclasses.field(default_factory=dict)
    infos: list[dict[Any, Any]] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))


def last_infos(evaluation: EvalResult) -> list[Any]:
    """One for each episode, or for each agent in each."""
    if evaluation.agent_returns:
        return [info for by_agent in evaluation.infos for info in by_agent.values()]
    return evaluation.infos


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
    totals, infos, signs = [], [], []
    by_agent = collections.defaultdict(list)
    for (returns, last, *_), own, *_ in played:
        ours = {agent: returns[agent] for agent in own if agent in returns}
        totals.append(statistics.fmean(ours.values() or [0.0]))
        infos.append(last.get(None, {agent: last[agent] for agent in ours}))
        signs.append(
            np.sign(totals[-1] - max((returns[x] for x in returns if x not in own), default=0))
        )
        for agent in ours.keys() - {None}:
            by_agent[agent].append(ours[agent])
    outcomes = {"wins": signs.count(1), "draws": signs.count(0), "losses": signs.count(-1)}
    means = {x: statistics.fmean(by_agent[x]) for each in played for x in each.own if x in by_agent}
    lengths = [each.score.length for each in played]
    return EvalResult(totals, lengths, means, outcomes if played[0].has_opponent else {}, infos)


def collect(
    policy: Policy | Team,
    env: Any,
    episodes: int = 10,
    *,
    out: str | os.PathLike[str] | None = None,
    explore: bool = False,
    seed: int | None = None,
    max_episode_steps: int | None = None,
) -> dict[Any, Any]:
    """Play episodes, and return their steps as a dataset. The other arguments are `evaluate`'s.

    The columns are `obs`, `actions`, `rewards`, `new_obs`, `terminateds`, `truncateds`, and the
    `info` columns that the policy reads. A PettingZoo environment gives a dict of those by agent,
    each also with `env_episode`, `env_step` and the state. `out` is a new path to write them to as
    well: an `.npz` file, or with any other ending a Minari folder.
    """
    roster, found = roster_of(policy), list[Agents]()

    def check(agents: Agents) -> None:
        found.append(agents)
        if out is not None:
            keys = [key for space in roster.first.codecs.spaces for key in _keys(space)]
            check_destination(Path(out), [*keys, *roster.first.schema.info], agents.ids)

    played = play(roster, env, episodes, explore, seed, max_episode_steps, before_keeping=check)
    (agents,) = found
    steps = {agent: _columns(played, agent, spaces_of(agents, agent)[0]) for agent in agents}
    steps = {agent: own for agent, own in steps.items() if len(own["rewards"])}
    if out is not None:
        record = record_env(env)
        record = record and {**record, "id": record["id"].removeprefix(TENSOR_PREFIX)}
        columns = steps.get(None) or {str(agent): own for agent, own in steps.items()}
        named = None if None in steps else agents
        write_dataset(
            Dataset(columns, *roster.first.codecs.spaces, record, agents=named), Path(out)
        )
    return steps.get(None, steps)


def _columns(played: list[Played], agent: Any, observation_space: Any) -> dict[str, Any]:
    parts = [episode.steps[agent] for episode in played]
    columns: dict[str, Any] = tree.map_structure(lambda *rows: np.concatenate(rows), *parts)
    columns["actions"], _ = columns.pop(ENV_ACTIONS), columns.pop(LIVE)
    for name in ("obs", NEXT + "obs"):
        pairs = zip(tree.flatten(columns[name]), leaf_spaces(observation_space), strict=True)
        columns[name] = tree.unflatten_as(
            columns[name], [x.astype(leaf.dtype) for x, leaf in pairs]
        )
    if CLOCK in columns:
        numbers = np.repeat(np.arange(len(parts)), [len(each[CLOCK]) for each in parts])
        columns.update(zip(MOMENT, (numbers, columns.pop(CLOCK)), strict=True))
    return columns


def _keys(space: Any) -> list[Any]:
    """Those of all the `Dict` spaces in a space."""
    if isinstance(space, spaces.Dict):
        return [each for key, part in space.items() for each in (key, *_keys(part))]
    return [key for part in space for key in _keys(part)] if isinstance(space, spaces.Tuple) else []
