"""What the commands that open a saved run share."""

import argparse
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common, hook_files
from hookrl.core.base.starting.quiet_import import start_tensorflow


def add_folder(parser: argparse.ArgumentParser, best: bool) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        metavar="DIR",
        help="a run folder or a checkpoint" if best else "a run folder",
    )
    if best:
        parser.add_argument("--best", action="store_true", help="its best policy, not its latest")
    common.add_hook_flag(parser)


def add_env_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", metavar="ENV", help="the environment (default: the run's)")
    common.add_env_kwargs_flag(parser)


def add_playing_flags(parser: argparse.ArgumentParser) -> None:
    add_folder(parser, best=True)
    episodes, seed = common.count("--episodes", 1), common.count("--seed", 0)
    parser.add_argument("--episodes", type=episodes, default=10, metavar="N", help="default: 10")
    parser.add_argument("--seed", type=seed, metavar="N", help="seeds the episodes")
    add_env_flags(parser)
    common.add_json_flag(parser)


def saved_environment(arguments: argparse.Namespace) -> Any:
    """`environment`, for a run folder or a checkpoint."""
    from hookrl.core.base.archive import read_manifest
    from hookrl.core.base.run_layout import is_run, open_checkpoint, read_run

    folder = arguments.folder
    described = read_run(folder) if is_run(folder) else open_checkpoint(folder, read_manifest)
    return environment(arguments, described.get("env"))


def environment(arguments: argparse.Namespace, record: dict[str, Any] | None) -> Any:
    """The run's environment, with what the flags change. Its keywords stay with its id."""
    from hookrl.core.base.env_ids import EnvId, is_env_record, recorded_env

    keywords = common.parse_env_kwargs(arguments.env_kwargs)
    if arguments.env is None:
        env = recorded_env(record, arguments.folder)
        return EnvId(env.id, {**env.keywords, **keywords})
    same = (
        record
        and is_env_record(record)
        and record["id"].rpartition(":")[2] == arguments.env.rpartition(":")[2]
    )
    return EnvId(arguments.env, {**(record["keywords"] if record and same else {}), **keywords})


def load_policy(arguments: argparse.Namespace) -> Any:
    start_tensorflow()
    return hookrl.load(arguments.folder, hook_files.load_hooks(arguments.hook), best=arguments.best)


def load_opponent(folder: Path, arguments: argparse.Namespace) -> Any:
    """It takes those of the `--hook`s that it was saved with."""
    from hookrl.core.base.archive import read_manifest
    from hookrl.core.base.run_layout import open_checkpoint, policies_in
    from hookrl.core.hooks.checks import plugin_label

    saved = policies_in(open_checkpoint(folder, read_manifest))
    had = {hook["name"] for policy in saved for hook in policy["hooks"]}
    given = hook_files.load_hooks(arguments.hook)
    return hookrl.load(folder, [hook for hook in given if plugin_label(hook) in had])
