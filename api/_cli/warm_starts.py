"""`--init-from`: builds a policy like a saved one, and copies that one's weights into it."""

from typing import Any

from hookrl._cli.teams import policies_of
from hookrl.core.base.errors import ConfigError


def keys_of(source: Any) -> dict[str, Any]:
    """Those that let all of its actor be copied."""
    from hookrl.core.policy.warm_start import ACTOR_KEYS

    config = next(iter(policies_of(source).values())).config
    model = config.model.to_dict()
    keys = {key: model[key] for key in ACTOR_KEYS}
    return {"model": keys, "observation_filter": config.observation_filter}


def copy_weights(target: Any, source: Any) -> str:
    """In a team, each policy takes the one of its name, or the only one. Returns what was done."""
    sources, copied, left = policies_of(source), 0, 0
    for name, policy in policies_of(target).items():
        if len(sources) > 1 and name not in sources:
            raise ConfigError(
                f"--init-from has the policies {', '.join(sources)}, and this run "
                + (f"has {name}." if name else "has one for all agents. Add --policies each.")
            )
        names = policy.warm_start(sources.get(name) or next(iter(sources.values())))
        copied, left = copied + len(names[0]), left + len(names[1])
    return f"copied {copied} weight arrays, and left {left} as they were"
