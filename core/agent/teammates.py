"""The other policies of an environment, as a policy's hooks reach them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hookrl.core.agent.scopes import Scope, Scopes
from hookrl.core.base.errors import HookError, did_you_mean
from hookrl.core.spaces.agents import Agents


class Teammate(NamedTuple):
    """`policy()` gives it, by a weak reference, so that teammates don't keep each other alive."""

    policy: Callable[[], Any]
    scopes: Scopes


class Teammates:
    """Knows each agent's policy, from the start of a `train` with those agents.

    Attributes:
        agents: what the policy was told of them, if anything.
        stand_in: during the dummy pass, gives what takes the place of an agent's policy.
    """

    def __init__(self, agents: Agents | None, scopes: Scopes) -> None:
        self.agents, self._scopes = agents, scopes
        self.by_agent: Mapping[Any, Teammate] = {}
        self.stand_in: Callable[[Any], Any] | None = None

    def policy_of(self, agent: Any) -> Any:
        """Inside a traced hook, that policy's models can be run until the hook's scope ends."""
        if self.stand_in is not None:
            return self.stand_in(agent)
        if not self.by_agent:
            raise HookError("A policy has teammates only once it is trained with other agents.")
        if agent not in self.by_agent:
            hint = did_you_mean(str(agent), map(str, self.by_agent))
            raise HookError(f"There is no agent {agent!r}.{hint}")
        teammate = self.by_agent[agent]
        if self._scopes.is_active and not teammate.scopes.is_active:
            own = self._scopes.current
            scope = Scope(f"teammate/{own.name}", own.counter, own.timestep)
            own.guests.enter_context(teammate.scopes.entered(scope))
        return teammate.policy()
