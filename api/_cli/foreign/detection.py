"""Tells whose keys a config file has."""

from collections.abc import Mapping
from typing import Any

from hookrl._cli.foreign import rl_zoo, rllib
from hookrl._cli.foreign.translation import Translated, has_key
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.options import Config


def translate(
    file: ConfigFile,
    algorithm: str,
    config: Config,
    env_id: str | None,
    steps: int | None,
    flags: Mapping[str, Any] | None = None,
) -> Translated | None:
    """`None` for a file of hookrl's own. `config` has the algorithm's defaults.

    `flags` are the keys that the command sets, on which a translated value may depend.
    """
    unknown = [key for key in file.values if not has_key(config, key)]
    algorithm, env_id, flags = algorithm.rpartition(":")[2], env_id or "", flags or {}
    if entries := rl_zoo.entries(unknown):
        return rl_zoo.translate(file, entries, algorithm, config, env_id, steps, flags)
    if rllib.is_theirs(file, unknown, env_id):
        return rllib.translate(file, algorithm, config, env_id, flags)
    return None
