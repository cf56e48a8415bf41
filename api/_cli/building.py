"""Builds a policy from the flags of `train`, `tune` and `explain`."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common, environments, hook_files, teams, warm_starts
from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.base.startup import import_tensorflow, start_tensorflow
from hookrl.core.config import limits
from hookrl.core.config.options import laid_over
from hookrl.core.config.presets import DEFAULT_STEPS, Preset, find_preset
from hookrl.core.envs.ids import has_agents


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    common.add_repeatable(
        parser,
        "--set",
        "KEY=VALUE",
        "a config key, such as lr=1e-3 or model.fcnet_hiddens=[128,128]",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="config keys as YAML, TOML or JSON; or a file of the RL Zoo or of RLlib",
    )
    environments.add_flags(parser)
    parser.add_argument(
        "--dataset",
        metavar="PATH",
        help="train on an .npz, CSV or Parquet file, a Minari folder or a Minari id; ENV is then "
        "for evaluation",
    )
    parser.add_argument(
        "--demonstrations",
        metavar="PATH",
        help="a dataset that gives the share demonstration_fraction of each replayed batch",
    )
    common.add_table_flags(parser)
    parser.add_argument(
        "--policies",
        choices=["shared", "each"],
        default="shared",
        help="in a PettingZoo environment: one policy for all agents (default), or one for each, "
        "which --set AGENT.KEY=VALUE configures",
    )
    parser.add_argument("--no-preset", action="store_true", help="ignore the environment's preset")
    common.add_hook_flag(parser)
    parser.add_argument(
        "--init-from",
        type=Path,
        metavar="DIR",
        help="start from the layers and weights of a run or a checkpoint, of any algorithm",
    )


@dataclasses.dataclass(frozen=True)
class Built:
    """A policy or team, and what it trains on. A dataset may have no `env`.

    Attributes:
        steps: as the flags, a config file or the preset say, or else the default.
        given: the keys from `--config` and `--set`.
        notes: lines that say where its settings and weights came from.
    """

    policy: Any
    env: Any
    dataset: Any
    preset: Preset | None
    steps: int
    given: dict[str, Any]
    notes: list[str]
    demonstrations: Any = None

    @property
    def policies(self) -> dict[str, Any]:
        return teams.policies_of(self.policy)


def build(
    arguments: argparse.Namespace,
    keys: Mapping[str, Any] | None = None,
    steps: int | None = None,
    more_hooks: tuple[Any, ...] = (),
) -> Built:
    """The config is `keys` over `--set`, `--config`, `--init-from`, the preset and the defaults.

    The schedules of a preset or of the RL Zoo are stretched over `steps`. `more_hooks` are
    called after the user's.
    """
    from hookrl._cli.foreign.detection import translate
    from hookrl._cli.foreign.rl_zoo import check_wrappers
    from hookrl.core.config.files import read_config_file

    hook_files.check_names(arguments.algorithm, arguments.hook)
    file = read_config_file(arguments.config) if arguments.config else None
    flags = {**common.parse_settings(arguments.set, parse=common.parse_setting), **(keys or {})}
    with _located(file, flags):
        limits.check_config(laid_over(file.values if file else {}, flags))
    import_tensorflow()
    from hookrl.core.parts.build import excusing

    advice = None
    if arguments.algorithm == hook_files.AUTO:
        arguments, advice = _as_recommended(arguments, steps or DEFAULT_STEPS)
    dataset, demonstrations = (
        common.open_dataset(arguments, x) for x in ("dataset", "demonstrations")
    )
    hooks = [*more_hooks, *hook_files.load_hooks(arguments.hook)]
    policy_class = hookrl.get_policy(arguments.algorithm)
    algorithm = policy_class.algorithm
    foreign = file and translate(
        file, arguments.algorithm, algorithm.Config(), arguments.env, steps, flags
    )
    if foreign:
        check_wrappers(foreign, arguments.wrapper)
        file, steps = foreign.file, steps or foreign.steps
        hooks = [*(name for name in foreign.hooks if name not in arguments.hook), *hooks]
    env, spaces = _environment(arguments, dataset, foreign and foreign.env)
    if arguments.policies == "each" and not isinstance(spaces, teams.Lineup):
        raise ConfigError("--policies each needs a PettingZoo environment.")
    has_preset = hasattr(env, "id") and not (arguments.no_preset or dataset or foreign)
    preset = find_preset(algorithm.presets, env.id) if has_preset else None
    notes = [f"preset: {preset.name if preset else 'none'}"]
    if foreign:
        notes.append(f"config: {foreign.origin}")
    config = preset.stretched(steps, algorithm.Config) if preset else {}
    if advice:
        notes[0] = "\n".join(f"auto: {reason}" for reason in advice.reasons)
        config = laid_over(config, advice.config)
    if source := _source(arguments):
        config = laid_over(config, warm_starts.keys_of(source))
    inherited = laid_over(config, foreign.file.values) if foreign else config
    given = laid_over(file.values if file else {}, flags)
    config = laid_over(config, given)
    with _located(file, flags), excusing(inherited if source or foreign or advice else None):
        if isinstance(spaces, teams.Lineup):
            policy = teams.build(policy_class, spaces, config, hooks, arguments.policies == "each")
        else:
            policy = policy_class(spaces[0], spaces[1], config, hooks=hooks)
    if source:
        notes.append(f"from {arguments.init_from}: {warm_starts.copy_weights(policy, source)}")
    start_tensorflow()
    steps = steps or (preset and preset.steps) or DEFAULT_STEPS
    return Built(policy, env, dataset, preset, steps, given, notes, demonstrations)


def _as_recommended(arguments: argparse.Namespace, steps: int) -> tuple[argparse.Namespace, Any]:
    """The flags with what `auto` stands for, and the advice that it comes from."""
    from hookrl._recommending import advise

    if arguments.dataset:
        raise ConfigError("auto is for environments. On a dataset use iql, or bc without rewards.")
    advice = advise(_environment(arguments, None, None)[0], steps, bool(arguments.demonstrations))
    hooks = [*(name for name in advice.hooks if name not in arguments.hook), *arguments.hook]
    chosen = {"algorithm": advice.algorithm, "hook": hooks, "no_preset": True}
    chosen |= {"policies": "each"} if advice.has_unlike_agents else {}
    return argparse.Namespace(**vars(arguments) | chosen), advice


def _source(arguments: argparse.Namespace) -> Any:
    folder = arguments.init_from
    return None if folder is None else hook_files.load_with_own_hooks(folder, arguments.hook)


@contextlib.contextmanager
def _located(file: Any, flags: dict[str, Any]) -> Iterator[None]:
    """Add the file and line to an error about one of its keys."""
    try:
        yield
    except ConfigError as error:
        if file is None or error.key in flags:
            raise
        raise file.locate(error) from None


def _environment(arguments: argparse.Namespace, dataset: Any, in_file: Any) -> tuple[Any, Any]:
    """ENV, or else the one that the config file or the dataset names; and its spaces or agents."""
    from hookrl.core.envs.ids import EnvId, recorded_env
    from hookrl.core.spaces.as_json import same_space

    def spaces_of(env: Any) -> Any:
        probe = env()
        with contextlib.closing(probe):
            if has_agents(probe):
                return teams.line_up(probe)
            if hasattr(probe, "single_observation_space"):
                return probe.single_observation_space, probe.single_action_space
            return probe.observation_space, probe.action_space

    keywords = environments.parse_keywords(arguments.env_kwargs)
    if callable(arguments.env):  # From Python.
        if keywords or arguments.wrapper:
            raise ConfigError("env_kwargs and wrapper go with an id, and not with a function.")
        return arguments.env, spaces_of(arguments.env)
    if env_id := arguments.env or (in_file and in_file.id):
        keywords = {**in_file.keywords, **keywords} if in_file else keywords
        env = EnvId(env_id, keywords, tuple(arguments.wrapper))
        return env, spaces_of(env)
    if keywords or arguments.wrapper:
        flag = "--env-kwargs" if keywords else "--wrapper"
        raise ConfigError(f"{flag} needs ENV, such as CartPole-v1.")
    if dataset is None:
        raise ConfigError("Give ENV, such as CartPole-v1, or --dataset.")
    if dataset.of_agents:
        if dataset.agents is None:
            raise ConfigError("The dataset doesn't describe its agents, so give ENV as well.")
        with contextlib.suppress(hookrl.HookRLError):
            lineup = spaces_of(env := recorded_env(dataset.env, dataset.path))
            if isinstance(lineup, teams.Lineup) and lineup.agents == dataset.agents:
                return env, lineup
        return None, teams.lineup_of_dataset(dataset)
    spaces = dataset.spaces()
    with contextlib.suppress(hookrl.HookRLError):
        env = recorded_env(dataset.env, dataset.path)
        if all(map(same_space, spaces_of(env), spaces)):
            return env, spaces
    if dataset.observation_space is None:
        message = f"Without ENV, the spaces are taken to be {spaces[0]} and {spaces[1]}."
        warn(message)
    return None, spaces
