"""What `train` and `tune` share: the flags of one run, and running it."""

import argparse
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import building, common, environments
from hookrl.core.config.presets import DEFAULT_STEPS

# A trained policy is compared with others by this many episodes.
FINAL_EPISODES = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("algorithm", metavar="ALGORITHM", help="its name, as in hookrl list")
    parser.add_argument("env", metavar="ENV", nargs="?", help=environments.ENV_HELP)
    steps = f"steps, or updates on a dataset (default: the preset's, else {DEFAULT_STEPS:,})"
    common.add_count(parser, "--steps", 1, steps)
    building.add_config_flags(parser)
    environments.add_eval_flags(parser)
    limit = "cut each evaluation episode there (default: never)"
    common.add_count(parser, "--eval-max-episode-steps", 1, limit)
    common.add_repeatable(
        parser, "--info-key", "KEY", "log the mean of this key of each episode's last info"
    )


def eval_env_of(arguments: argparse.Namespace, built: building.Built) -> Any:
    """Where the policy is evaluated. On a dataset that may be nowhere."""
    return environments.new_eval_env(arguments, built.env) or built.env


def train(
    arguments: argparse.Namespace, built: building.Built, out: Path | None, **settings: Any
) -> Any:
    """`settings` are further arguments of `hookrl.train`."""
    eval_env = eval_env_of(arguments, built)
    return hookrl.train(
        built.policy,
        built.dataset or built.env,
        built.steps,
        out=out,
        eval_env=eval_env if built.dataset or eval_env is not built.env else None,
        eval_max_episode_steps=arguments.eval_max_episode_steps,
        info_keys=arguments.info_key,
        **settings,
    )
