"""Builds a policy from the flags of `train` and `explain`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common
from hookrl.core.base.config import merge, nest_dotted
from hookrl.core.base.errors import ConfigError
from hookrl.core.base.presets import Preset, find_preset
from hookrl.registry.discovery import find
from hookrl.registry.policies import algorithms


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a config key, such as lr=1e-3 or model.fcnet_hiddens=[128,128]; repeatable",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="config keys, as YAML, TOML or JSON"
    )
    common.add_env_kwargs_flag(parser)
    parser.add_argument("--no-preset", action="store_true", help="ignore the environment's preset")
    common.add_hook_flag(parser)


@dataclasses.dataclass(frozen=True)
class Built:
    """A policy, its environment as `train` takes it, and the preset that shaped it."""

    policy: Any
    env: Any
    preset: Preset | None


def build(arguments: argparse.Namespace, seed: int | None = None) -> Built:
    """`--set` wins over `--config`, that over the preset, and that over the defaults."""
    from hookrl.core.base.config_files import read_config_file
    from hookrl.core.base.env_ids import TENSOR_PREFIX, EnvId

    find("algorithm", arguments.algorithm, algorithms())
    common.check_hook_names(arguments.hook)
    file = read_config_file(arguments.config) if arguments.config else None
    flags = {**common.parse_settings(arguments.set), **({} if seed is None else {"seed": seed})}
    given = _over(nest_dotted(file.values if file else {}), nest_dotted(flags))
    env = EnvId(arguments.env, common.parse_env_kwargs(arguments.env_kwargs))
    common.import_tensorflow()
    hooks = common.load_hooks(arguments.hook)
    probe = env()
    probe.close()
    policy_class = hookrl.get_policy(arguments.algorithm)
    algorithm = policy_class.algorithm
    preset = (
        None
        if arguments.no_preset
        else find_preset(algorithm.presets, arguments.env.removeprefix(TENSOR_PREFIX))
    )
    config = _over(nest_dotted(preset.config if preset else {}), given)
    try:
        policy = policy_class(probe.observation_space, probe.action_space, config, hooks=hooks)
    except ConfigError as error:
        if file is None or error.key in flags:
            raise
        raise file.locate(error) from None
    return Built(policy, env, preset)


def _over(base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`given` laid over `base`, less the keys of `base` that would mask it or clash with it."""
    if "lr" in given:
        base.pop("lr_schedule", None)
    old, new = (each.get("exploration_config") for each in (base, given))
    if (
        isinstance(old, dict)
        and isinstance(new, dict)
        and new.get("type") not in (None, old.get("type"))
    ):
        del base["exploration_config"]
    return merge(base, given)
