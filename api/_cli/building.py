"""Builds a policy from the flags of `train` and `explain`."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common, hook_files, teams
from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.base.starting.quiet_import import import_tensorflow, start_tensorflow
from hookrl.core.base.zoo_ids import has_agents
from hookrl.core.config import limits
from hookrl.core.config.options import laid_over, nest_dotted
from hookrl.core.config.presets import Preset, find_preset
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
    parser.add_argument(
        "--dataset",
        metavar="PATH",
        help="train on an .npz file, a Minari folder or a Minari id; ENV is then for evaluation",
    )
    parser.add_argument(
        "--policies",
        choices=["shared", "each"],
        default="shared",
        help="in a PettingZoo environment: one policy for all agents (default), or one for each",
    )
    parser.add_argument("--no-preset", action="store_true", help="ignore the environment's preset")
    common.add_hook_flag(parser)


@dataclasses.dataclass(frozen=True)
class Built:
    """A policy or team, what it trains on, and its preset. A dataset may have no `env`."""

    policy: Any
    env: Any
    dataset: Any
    preset: Preset | None

    @property
    def policies(self) -> dict[str, Any]:
        return self.policy.policies if isinstance(self.policy, hookrl.Team) else {"": self.policy}


def build(
    arguments: argparse.Namespace, seed: int | None = None, steps: int | None = None
) -> Built:
    """`--set` wins over `--config`, that over the preset, and that over the defaults.

    The preset's schedules are stretched over `steps`.
    """
    from hookrl.core.base.env_ids import TENSOR_PREFIX
    from hookrl.core.config.files import read_config_file

    find("algorithm", arguments.algorithm, algorithms())
    hook_files.check_hook_names(arguments.hook)
    file = read_config_file(arguments.config) if arguments.config else None
    flags = {**common.parse_settings(arguments.set), **({} if seed is None else {"seed": seed})}
    given = laid_over(nest_dotted(file.values if file else {}), nest_dotted(flags))
    with _located(file, flags):
        limits.check_config(given)
    import_tensorflow()
    from hookrl.core.datasets.files import open_dataset

    dataset = None if arguments.dataset is None else open_dataset(arguments.dataset)
    hooks = hook_files.load_hooks(arguments.hook)
    env, spaces = _environment(arguments, dataset)
    if arguments.policies == "each" and not isinstance(spaces, teams.Lineup):
        raise ConfigError("--policies each needs a PettingZoo environment.")
    policy_class = hookrl.get_policy(arguments.algorithm)
    algorithm = policy_class.algorithm
    preset = (
        None
        if arguments.no_preset or dataset
        else find_preset(algorithm.presets, arguments.env.removeprefix(TENSOR_PREFIX))
    )
    config = laid_over(preset.stretched(steps, algorithm.Config) if preset else {}, given)
    with _located(file, flags):
        if isinstance(spaces, teams.Lineup):
            policy = teams.build(policy_class, spaces, config, hooks, arguments.policies == "each")
        else:
            policy = policy_class(spaces[0], spaces[1], config, hooks=hooks)
    start_tensorflow()
    return Built(policy, env, dataset, preset)


@contextlib.contextmanager
def _located(file: Any, flags: dict[str, Any]) -> Iterator[None]:
    """Add the file and line to an error about one of its keys."""
    try:
        yield
    except ConfigError as error:
        if file is None or error.key in flags:
            raise
        raise file.locate(error) from None


def _environment(arguments: argparse.Namespace, dataset: Any) -> tuple[Any, Any]:
    """ENV, or else the one that the dataset names if that can be made; and its spaces or agents."""
    from hookrl.core.base.env_ids import EnvId, recorded_env
    from hookrl.core.spaces.as_json import same_space

    def spaces_of(env: EnvId) -> Any:
        with contextlib.closing(env()) as probe:
            if has_agents(probe) and dataset is None:
                return teams.line_up(probe)
            if has_agents(probe):
                raise ConfigError("--dataset holds one agent's steps, so ENV must be gymnasium's.")
            return probe.observation_space, probe.action_space

    keywords = common.parse_env_kwargs(arguments.env_kwargs)
    if arguments.env is not None:
        env = EnvId(arguments.env, keywords)
        return env, spaces_of(env)
    if keywords:
        raise ConfigError("--env-kwargs needs ENV, such as CartPole-v1.")
    if dataset is None:
        raise ConfigError("Give ENV, such as CartPole-v1, or --dataset.")
    spaces = dataset.spaces()
    with contextlib.suppress(hookrl.HookRLError):
        env = recorded_env(dataset.env, dataset.path)
        if all(map(same_space, spaces_of(env), spaces)):
            return env, spaces
    if dataset.observation_space is None:
        message = f"Without ENV, the spaces are taken to be {spaces[0]} and {spaces[1]}."
        warn(message)
    return None, spaces
