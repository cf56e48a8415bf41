"""`evaluate` and `collect`: the returns of whole episodes, and their steps as a dataset."""

import collections
import dataclasses
import math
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
from hookrl.core.policy.policy import Policy
from hookrl.core.runs.play import MAX_EPISODE_STEPS, Opponent, Played, Terms, play
from hookrl.core.runs.rules import Rule, play_rule
from hookrl.core.spaces.agents import Agents, spaces_of
from hookrl.core.spaces.padding import is_varying, joined_rows, padded_space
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
        baseline: the result of the `baseline` in the same episodes, if there was one.
    """

    returns: list[float]
    lengths: list[int]
    agent_returns: dict[Any, float] = dataclasses.field(default_factory=dict)
    outcomes: dict[str, int] = dataclasses.field(default_factory=dict)
    infos: list[dict[Any, Any]] = dataclasses.field(default_factory=list, compare=False, repr=False)
    baseline: "EvalResult | None" = None

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def difference(self) -> float | None:
        """By how much the mean return is above the baseline's."""
        return self.mean_return - self.baseline.mean_return if self.baseline else None

    @property
    def difference_interval(self) -> tuple[float, float] | None:
        """The 95% interval of `difference`, by Student's t on the pairs of episodes."""
        import scipy.stats

        if self.baseline is None:
            return None
        gains = np.subtract(self.returns, self.baseline.returns)
        reach = math.inf
        if len(gains) > 1:
            reach = scipy.stats.t.ppf(0.975, len(gains) - 1) * scipy.stats.sem(gains)
        return float(gains.mean() - reach), float(gains.mean() + reach)


def last_infos(evaluation: EvalResult) -> list[Any]:
    """One for each episode, or for each agent in each."""
    if evaluation.agent_returns:
        return [info for by_agent in evaluation.infos for info in by_agent.values()]
    return evaluation.infos


def evaluate(
    policy: Policy | Team | Rule,
    env: Any,
    episodes: int = 10,
    *,
    explore: bool = False,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    against: Policy | Team | str | None = None,
    baseline: Policy | Team | Rule | None = None,
) -> EvalResult:
    """Play `episodes` episodes. Nothing in the policy changes.

    Args:
        policy: the policy or the team to play. Or a rule, which is a function from an observation
            to an action. If that has a method `reset`, it is called before each episode.
        env: an id, an `Env`, a `VectorEnv`, a `TensorEnv`, a PettingZoo environment, or a function
            that makes one.
        episodes: how many.
        explore: whether to explore as in training.
        seed: episode `i` begins with `reset(seed=seed + i)`. Default: the policy's seed, or 0.
        max_episode_steps: an episode that has not ended by then is cut, with a warning. By default
            none is cut, and one that lasts a million steps without a `TimeLimit` is an error.
        against: a policy, a team, or `"random"` for random legal actions. `policy` then plays each
            seat in an equal share of the episodes, and this all other seats. The returns are
            those of `policy`, which wins if its return is above that of every other seat.
        baseline: a rule or another policy, which plays the same episodes.
    """
    opponent: Opponent | None = None
    if isinstance(against, Policy | Team):
        opponent = roster_of(against)
    elif against == "random":
        opponent = "random"
    elif against is not None:
        raise ConfigError(f'against must be a policy, a team or "random", not {against!r}.')
    settings = env, episodes, explore, seed_of(policy, seed), max_episode_steps
    subjects = [policy] if baseline is None else [policy, baseline]
    return compared(*(play_any(each, *settings, against=opponent) for each in subjects))


def compared(played: list[Played], baseline: list[Played] | None = None) -> EvalResult:
    return dataclasses.replace(
        summary_of(played), baseline=summary_of(baseline) if baseline else None
    )


def _is_rule(subject: Any) -> bool:
    return callable(subject) and not isinstance(subject, type)


def seed_of(subject: Any, seed: int | None) -> int:
    if seed is not None or _is_rule(subject):
        return seed or 0
    return roster_of(subject).first.config.seed or 0


def play_any(
    subject: Any, env: Any, episodes: int, explore: bool, seed: int, limit: Any, **more: Any
) -> list[Played]:
    if _is_rule(subject):
        terms = Terms.of(episodes, explore, seed, limit, MAX_EPISODE_STEPS)
        return play_rule(subject, env, terms, **more)
    return play(roster_of(subject), env, episodes, explore, seed, limit, **more)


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
    policy: Policy | Team | Rule,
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
    `info` columns that the policy reads, or for a rule any `action_mask`. A PettingZoo environment
    gives a dict of those by agent, each also with `env_episode`, `env_step` and the state. `out` is
    a new path to write them to as well: an `.npz` file, or with any other ending a Minari folder.
    """
    found = list[Agents]()
    info = roster_of(policy).first.schema.info if isinstance(policy, Policy | Team) else {}

    def check(agents: Agents) -> None:
        found.append(agents)
        if out is not None:
            keys = [key for space in spaces_of(agents, agents.ids[0]) for key in _keys(space)]
            varies = any(map(is_varying, agents.observation_spaces.values()))
            check_destination(Path(out), [*keys, *info], agents.ids, varies)

    settings = env, episodes, explore, seed_of(policy, seed), max_episode_steps
    played, (agents,) = play_any(policy, *settings, before_keeping=check), found
    steps = {agent: _columns(played, agent, spaces_of(agents, agent)[0]) for agent in agents}
    steps = {agent: own for agent, own in steps.items() if own}
    if out is not None:
        record = record_env(env)
        record = record and {**record, "id": record["id"].removeprefix(TENSOR_PREFIX)}
        columns = steps.get(None) or {str(agent): own for agent, own in steps.items()}
        named = None if None in steps else agents
        both = spaces_of(agents, agents.ids[0])
        write_dataset(Dataset(columns, *both, record, agents=named), Path(out))
    return steps.get(None, steps)


def _columns(played: list[Played], agent: Any, observation_space: Any) -> dict[str, Any]:
    """Empty for an agent that has never acted."""
    episodes = {n: x.steps[agent] for n, x in enumerate(played) if agent in x.steps}
    parts = list(episodes.values())
    if not any(len(each["rewards"]) for each in parts):
        return {}
    for each in parts:
        each["truncateds"][-1:] |= ~each["terminateds"][-1:]  # It may have been cut.
    parts = [{name: each[name] for name in set(each).intersection(*parts)} for each in parts]
    columns: dict[str, Any] = tree.map_structure(lambda *rows: joined_rows(rows), *parts)
    columns = dict(sorted(columns.items()))
    for name in ("obs", NEXT + "obs"):
        leaves = leaf_spaces(padded_space(observation_space))
        pairs = zip(tree.flatten(columns[name]), leaves, strict=True)
        columns[name] = tree.unflatten_as(
            columns[name], [x.astype(leaf.dtype) for x, leaf in pairs]
        )
    if CLOCK in columns:
        numbers = np.repeat(list(episodes), [len(each[CLOCK]) for each in parts])
        columns.update(zip(MOMENT, (numbers, columns.pop(CLOCK)), strict=True))
    return columns


def _keys(space: Any) -> list[Any]:
    """Those of all the `Dict` spaces in a space."""
    if isinstance(space, spaces.Dict):
        return [each for key, part in space.items() for each in (key, *_keys(part))]
    return [key for part in space for key in _keys(part)] if isinstance(space, spaces.Tuple) else []
