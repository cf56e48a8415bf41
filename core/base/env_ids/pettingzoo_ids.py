"""Tells PettingZoo's environments from others, and makes them from their ids."""

import sys
from collections.abc import Mapping
from typing import Any

from hookrl.core.base.errors import HookRLError

# The packages of the extra `pettingzoo`. Only these are imported on a run folder's word.
PETTINGZOO_MODULES = ("pettingzoo", "mpe2")


def has_agents(env: Any) -> bool:
    """Whether an object is a PettingZoo environment. None can be before that is imported."""
    package = sys.modules.get("pettingzoo")
    return package is not None and isinstance(env, package.AECEnv | package.ParallelEnv)


def is_turn_based(env: Any) -> bool:
    return isinstance(env, sys.modules["pettingzoo"].AECEnv)


def pettingzoo_ids() -> dict[str, str]:
    """Each registered id with its kind. Where an id has both, the parallel one wins."""
    package = sys.modules.get("pettingzoo")
    if package is None:
        return {}
    turn_based = dict.fromkeys(getattr(package, "aec_registry", ()), "aec")
    return turn_based | dict.fromkeys(getattr(package, "parallel_registry", ()), "parallel")


def make_pettingzoo_env(name: str, keywords: Mapping[str, Any]) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(pettingzoo_ids()[name], name, **keywords)
    except FailedToImport as error:
        raise HookRLError(f"Cannot make {name}: {error}") from error
