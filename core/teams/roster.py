"""The policies that are trained, played and saved together, and which acts for which agent."""

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium import spaces

from hookrl.core.base.errors import CheckpointError, ConfigError, SpaceError, did_you_mean
from hookrl.core.config.options import laid_over, nest_dotted
from hookrl.core.envs.opening import FirstCopy
from hookrl.core.ops.variables import prefixed, preserved, read_values
from hookrl.core.parts.parts import Parts
from hookrl.core.parts.scopes import Teammate
from hookrl.core.policy.policy import Policy, parts_of
from hookrl.core.policy.saving import describe_checkpoint, describe_policy, save_checkpoint
from hookrl.core.spaces.agents import check_spaces, difference, id_from_json, id_to_json, need_names
from hookrl.core.storage.archive import write_archive

# The name of a policy that is in no team.
ALONE = "main"
# The ids of each policy's agents, by its name.
Shares = dict[str, tuple[Any, ...]]


class PolicyMapping:
    """`given` is a function of an agent's id, a dict, or `None` for the default.

    A function is asked once for each agent, and its answers are what a checkpoint keeps.
    """

    def __init__(self, given: Any, names: Collection[str]) -> None:
        if not (given is None or callable(given) or isinstance(given, Mapping)):
            raise ConfigError(f"policy_mapping_fn must be a function or a dict, not {given!r}.")
        self._names, self._is_default = list(names), given is None
        self._function = given if callable(given) else None
        self._known: dict[Any, str] = {}
        for agent, name in given.items() if isinstance(given, Mapping) else ():
            self._known[agent] = self._checked(agent, name)

    def _checked(self, agent: Any, name: Any) -> str:
        if not isinstance(name, str) or name not in self._names:
            raise ConfigError(
                f"The agent {agent!r} is mapped to {name!r}, and the team has no such policy."
                + did_you_mean(str(name), self._names)
            )
        return name

    def __call__(self, agent: Any) -> str:
        if agent not in self._known:
            self._known[agent] = self._checked(agent, self._choose(agent))
        return self._known[agent]

    def _choose(self, agent: Any) -> Any:
        if self._function is not None:
            return self._function(agent)
        if self._is_default and str(agent) in self._names:
            return str(agent)
        if self._is_default and len(self._names) == 1:
            return self._names[0]
        known = [str(each) for each in self._known] or self._names
        raise ConfigError(
            f"No policy is mapped to the agent {agent!r}.{did_you_mean(str(agent), known)} For "
            f"another agent, make a hookrl.Team of the policies {self._names} with a "
            "policy_mapping_fn that covers it."
        )

    @property
    def is_unasked(self) -> bool:
        """Whether it is a function of which nothing is known yet."""
        return self._function is not None and not self._known

    def to_json(self) -> Any:
        if self._is_default:
            return None
        return [[id_to_json(agent), name] for agent, name in self._known.items()]


def mapping_from_json(data: Any) -> dict[Any, str] | None:
    return None if data is None else {id_from_json(agent): name for agent, name in data}


def keys_by_policy(config: Mapping[str, Any], names: Collection[str]) -> dict[str, dict[str, Any]]:
    """Keys under a policy's name are for that policy alone, and all others for every policy."""
    config = nest_dotted(config)
    own = {name: config[name] for name in names if isinstance(config.get(name), Mapping)}
    shared = {key: value for key, value in config.items() if key not in own}
    return {name: laid_over(shared, own.get(name, {})) for name in names}


@dataclasses.dataclass(frozen=True)
class Roster:
    """The engine's record of a `Team`. A policy that is given alone is a team of one.

    Attributes:
        trained: the names of the policies that learn.
        keeper: has a `slot` for whatever `train` and `evaluate` keep for their next calls.
    """

    policies: Mapping[str, Policy]
    mapping: PolicyMapping
    trained: tuple[str, ...]
    keeper: Any = dataclasses.field(default_factory=lambda: types.SimpleNamespace(slot=None))

    @classmethod
    def alone(cls, policy: Policy) -> "Roster":
        return cls({ALONE: policy}, PolicyMapping(None, [ALONE]), (ALONE,), parts_of(policy))

    @property
    def is_team(self) -> bool:
        """Whether results and files show its policies' names."""
        return not isinstance(self.keeper, Parts)

    @functools.cached_property
    def parts(self) -> dict[str, Parts]:
        return {name: parts_of(policy) for name, policy in self.policies.items()}

    @property
    def first(self) -> Parts:
        return next(iter(self.parts.values()))

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Meanwhile the steps of training alone move the policies' timesteps."""
        with contextlib.ExitStack() as stack:
            for activity in (parts.activity for parts in self.parts.values()):
                stack.callback(setattr, activity, "is_training", activity.is_training)
                activity.is_training = True
            yield

    def preserved(self) -> contextlib.AbstractContextManager[None]:
        """Put all variables of its policies back afterwards."""
        variables = (
            x for parts in self.parts.values() for x in parts.idle().state.variables().values()
        )
        return preserved({str(place): each for place, each in enumerate(variables)})

    def share_out(self, ids: Sequence[Any], given: object) -> Shares:
        """Each policy's agents, of those that `given` has. One without any is left out."""
        if self.is_team:
            need_names(ids, "A Team", given)
        shares = {name: tuple(x for x in ids if self.mapping(x) == name) for name in self.policies}
        return {name: own for name, own in shares.items() if own}

    def seat(self, first: FirstCopy, ids: Sequence[Any] = ()) -> Shares:
        """Share out those of an environment's agents, by default all, if they fit the policies."""
        shares = self.share_out(ids or first.agents.ids, first.env)
        for name, own in shares.items():
            parts, label = self.parts[name], f"policy {name!r}" if self.is_team else "policy"
            both = parts.codecs.spaces
            if parts.networks.pointed and _has_fewer(first.agents.action_spaces[own[0]], both[1]):
                both = both[0], first.agents.action_spaces[own[0]]
            check_spaces(first.agents, own, both, label)
            told = parts.agents if parts.reads_agents else None
            if told and (clause := difference(told, first.agents)):
                raise SpaceError(f"The {label} was built for {clause}.")
        return shares

    def members(self, shares: Shares) -> dict[str, Parts]:
        return {name: self.parts[name] for name in shares}

    def learners(self, shares: Shares, given: object) -> dict[str, Parts]:
        """The policies that learn and have agents. `given` is what those agents come from."""
        if not shares.keys() & set(self.trained):
            raise ConfigError("No agent has a policy that is among policies_to_train.")
        for name, parts in self.parts.items():
            if name in self.trained and name not in shares:
                parts.warn_once(f"No agent is mapped to {name!r}, so it is not trained.")
            elif name in shares and parts.reads_agents:
                reason = f"The policy's hooks read the agents {list(parts.agents or ())}, so it"
                need_names(shares[name], reason, given)
        self.link(shares)
        return {name: self.parts[name] for name in shares if name in self.trained}

    def link(self, shares: Mapping[str, Sequence[Any]]) -> None:
        """Let each policy's hooks find the others. A policy may have been in another team since."""
        by_agent: dict[Any, Teammate] = {}
        for name, ids in shares.items():
            teammate = Teammate(weakref.ref(self.policies[name]), self.parts[name].scopes)
            by_agent |= dict.fromkeys(ids, teammate)
        for parts in self.parts.values():
            parts.teammates.by_agent = by_agent


def describe_roster(roster: Roster) -> dict[str, Any]:
    """All that it takes to build its policies again, but for their variables, as JSON."""
    each = {n: describe_policy(x) for n, x in roster.parts.items()}
    return _as_team(roster, each) if roster.is_team else next(iter(each.values()))


def _as_team(roster: Roster, policies: Mapping[str, Any]) -> dict[str, Any]:
    for policy in roster.policies.values():
        for agent in policy.agents or ():
            with contextlib.suppress(ConfigError):  # That of a frozen policy's earlier game.
                roster.mapping(agent)
    if roster.mapping.is_unasked and len(policies) > 1:
        raise CheckpointError(
            "A checkpoint cannot hold the function policy_mapping_fn, only its answers, and it has "
            "not been asked about any agent yet. Give the mapping as a dict, or build the policies "
            "with agents=hookrl.describe_agents(env)."
        )
    mapping = None if roster.mapping.is_unasked else roster.mapping.to_json()
    team = {"mapping": mapping, "policies_to_train": list(roster.trained)}
    return {"team": team, "policies": policies}


def save_roster(
    roster: Roster,
    folder: Path,
    more: Mapping[str, Any] | None = None,
    more_arrays: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """`more` joins the manifest, and each group of `more_arrays` gets a file."""
    if not roster.is_team:
        save_checkpoint(roster.first.idle(), folder, more, more_arrays)
        return
    policies = {}
    values: dict[str, Any] = {}
    owners: dict[int, str] = {}
    for place, (name, each) in enumerate(roster.parts.items()):
        policies[name] = describe_checkpoint(each.idle())
        if (owner := owners.setdefault(id(each.networks.model), name)) != name:
            policies[name]["model_of"] = owner
        values |= prefixed(f"{place}/", read_values(each.state.variables()))
    manifest = {**_as_team(roster, policies), **(more or {})}
    write_archive(folder, manifest, {"policy": values, **(more_arrays or {})})


def _has_fewer(theirs: Any, ours: Any) -> bool:
    """A policy that points at elements can do with fewer actions than it has."""
    return isinstance(theirs, spaces.Discrete) and theirs.start == ours.start and theirs.n < ours.n
