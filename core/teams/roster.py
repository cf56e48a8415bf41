"""The policies that are trained or played together: those of a team, or a single one."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hookrl.core.base.errors import HookRLError, SpaceError
from hookrl.core.policy.internals import Internals
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.spaces.agents import Agents, difference, has_spaces
from hookrl.core.teams.mapping import PolicyMapping

# The ids of each policy's agents, by its name. One without any is left out.
Seating = dict[str, tuple[Any, ...]]
# The name of a policy that is in no team.
ALONE = "main"


@dataclasses.dataclass
class TeamSlot:
    """Has whatever `train` keeps of a team for its next call, as a policy's internals have."""

    slot: Any = None


@dataclasses.dataclass(frozen=True)
class Roster:
    """`trained` names the policies that learn, and `keeper.slot` is `train`'s."""

    policies: Mapping[str, Policy]
    mapping: PolicyMapping
    trained: tuple[str, ...]
    keeper: Internals | TeamSlot

    @classmethod
    def alone(cls, policy: Policy) -> "Roster":
        return cls({ALONE: policy}, PolicyMapping(None, [ALONE]), (ALONE,), internals_of(policy))

    @property
    def is_team(self) -> bool:
        return isinstance(self.keeper, TeamSlot)

    @property
    def first(self) -> Policy:
        return next(iter(self.policies.values()))

    @property
    def internals(self) -> dict[str, Internals]:
        return {name: internals_of(policy) for name, policy in self.policies.items()}

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """While training runs, its steps alone move the policies' timesteps."""
        with contextlib.ExitStack() as stack:
            for internals in self.internals.values():
                stack.enter_context(internals.acting.uncounted())
            yield

    def only_policy(self, env: Any) -> Policy:
        """For an environment or a dataset that has one agent."""
        if self.is_team:
            raise HookRLError(
                f"A Team needs a PettingZoo environment, and {env} is none. Use one of "
                "team.policies."
            )
        return self.first

    def seat(self, agents: Agents, ids: Iterable[Any] | None = None) -> Seating:
        """Share out those agents, by default all, and check that each fits its policy."""
        seating: dict[str, list[Any]] = {name: [] for name in self.policies}
        for agent in agents if ids is None else ids:
            seating[self.mapping(agent)].append(agent)
        for name, own in seating.items():
            if own:
                self._check_fit(name, own, agents)
        return {name: tuple(own) for name, own in seating.items() if own}

    def _check_fit(self, name: str, own: list[Any], agents: Agents) -> None:
        policy, label = self.policies[name], f"policy {name!r}" if self.is_team else "policy"
        spaces = policy.observation_space, policy.action_space
        fitting = [agent for agent in own if has_spaces(agents, agent, *spaces)]
        for agent in own:
            theirs = f"{agents.observation_spaces[agent]} and {agents.action_spaces[agent]}"
            if not fitting:
                raise SpaceError(
                    f"The {label} has the spaces {spaces[0]} and {spaces[1]}, and its agent "
                    f"{agent!r} has {theirs}."
                )
            if agent not in fitting:
                raise SpaceError(
                    f"The agents {fitting[0]!r} and {agent!r} cannot share one policy: the first "
                    f"has the spaces {spaces[0]} and {spaces[1]}, and the second {theirs}. Give "
                    "them a policy each in a hookrl.Team, or use --policies each."
                )
        parts = internals_of(policy).agent
        told = parts.teammates.agents
        if told not in (None, agents) and (parts.schema.agent_columns or parts.schema.other_reads):
            assert told is not None
            raise SpaceError(f"The {label} was built for {difference(told, agents)}.")
