"""`preset`, which gives a program the settings that the command line starts from."""

from typing import Any

from hookrl.core.config.options import nest_dotted
from hookrl.core.config.presets import DEFAULT_STEPS, find_preset
from hookrl.registry.policies import get_policy


def preset(algorithm: str, env_id: str) -> tuple[dict[str, Any], int]:
    """The `(config, steps)` that `hookrl train ALGORITHM ENV` would use.

    Without a preset for that environment, they are `{}` and 100,000. The config's schedules are
    made for those steps.
    """
    found = find_preset(get_policy(algorithm).algorithm.presets, env_id)
    if found is None:
        return {}, DEFAULT_STEPS
    return nest_dotted(found.config), found.steps or DEFAULT_STEPS
