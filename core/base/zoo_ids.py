"""Tells PettingZoo's environments from others, and makes them from their ids."""

import sys
from collections.abc import Mapping
from typing import Any

from hookrl.core.base.errors import HookRLError

# The packages of the extra `pettingzoo`. Only these are imported on a run folder's word.
ZOO_MODULES = ("pettingzoo", "mpe2")


def has_agents(env: Any) -> bool:
    """Whether an object is a PettingZoo environment. None can be before that is imported."""
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def is_turn_based(env: Any) -> bool:
    return isinstance(env, sys.modules["pettingzoo"].AECEnv)


def zoo_ids() -> dict[str, str]:
    """Each registered id with its kind. Where an id has both, the parallel one wins."""
    zoo = sys.modules.get("pettingzoo")
    if zoo is None:
        return {}
    turn_based = dict.fromkeys(getattr(zoo, "aec_registry", ()), "aec")
    return turn_based | dict.fromkeys(getattr(zoo, "parallel_registry", ()), "parallel")


def make_zoo_env(name: str, keywords: Mapping[str, Any]) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(zoo_ids()[name], name, **keywords)
    except FailedToImport as error:
        raise HookRLError(f"Cannot make {name}: {error}") from error
