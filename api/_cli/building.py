"""Builds a policy from the flags of `train` and `explain`."""

import argparse
import dataclasses
from typing import Any

import hookrl
from hookrl._cli import common
from hookrl.core.base.config import merge, nest_dotted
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
    parser.add_argument("--no-preset", action="store_true", help="ignore the environment's preset")
    common.add_hook_flag(parser)


@dataclasses.dataclass(frozen=True)
class Built:
    """A policy, its environment as `train` takes it, and the preset that shaped it."""

    policy: Any
    env: Any
    preset: Preset | None


def build(arguments: argparse.Namespace, seed: int | None = None) -> Built:
    """`--set` wins over the preset, and the preset over the algorithm's defaults."""
    from hookrl.core.base.env_ids import make_env

    find("algorithm", arguments.algorithm, algorithms())
    common.check_hook_names(arguments.hook)
    given = nest_dotted(common.parse_settings(arguments.set))
    if seed is not None:
        given["seed"] = seed
    common.import_tensorflow()
    hooks = common.load_hooks(arguments.hook)
    probe = make_env(arguments.env)
    probe.close()
    policy_class = hookrl.get_policy(arguments.algorithm)
    algorithm = policy_class.algorithm
    preset = None if arguments.no_preset else find_preset(algorithm.presets, arguments.env)
    config = _over_preset(preset, given)
    policy = policy_class(probe.observation_space, probe.action_space, config, hooks=hooks)
    return Built(policy, arguments.env, preset)


def _over_preset(preset: Preset | None, given: dict[str, Any]) -> dict[str, Any]:
    base = nest_dotted(preset.config) if preset else {}
    # A preset's key must not mask, or clash with, another key that the user set.
    if "lr" in given:
        base.pop("lr_schedule", None)
    exploration = given.get("exploration_config")
    if isinstance(exploration, dict) and "type" in exploration:
        base.pop("exploration_config", None)
    return merge(base, given)
