"""Tells whose keys a config file has."""

from hookrl._cli.foreign import rl_zoo, rllib
from hookrl._cli.foreign.translation import Translated, has_key
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.options import Config


def translate(
    file: ConfigFile, algorithm: str, config: Config, env_id: str | None, steps: int | None
) -> Translated | None:
    """`None` for a file of hookrl's own. `config` has the algorithm's defaults."""
    unknown = [key for key in file.values if not has_key(config, key)]
    algorithm = algorithm.rpartition(":")[2]
    if entries := rl_zoo.entries(unknown):
        return rl_zoo.translate(file, entries, algorithm, config, env_id or "", steps)
    if rllib.is_theirs(unknown):
        return rllib.translate(file, algorithm, config)
    return None
