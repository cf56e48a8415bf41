"""Which policy acts for which agent, and which config keys are meant for it."""

from collections.abc import Collection, Mapping
from typing import Any

from hookrl.core.base.errors import ConfigError, did_you_mean
from hookrl.core.config.options import laid_over, nest_dotted
from hookrl.core.spaces.agents import id_from_json, id_to_json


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
