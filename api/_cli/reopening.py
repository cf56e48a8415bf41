"""What the commands that open a saved run share."""

import argparse
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common, environments, hook_files
from hookrl.core.base.startup import start_tensorflow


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


def add_playing_flags(parser: argparse.ArgumentParser) -> None:
    add_folder(parser, best=True)
    common.add_count(parser, "--episodes", 1, "how many to play (default: 10)", 10)
    common.add_count(parser, "--seed", 0, "seeds the episodes")
    limit = "cut each episode there (default: as in the run's evaluations)"
    common.add_count(parser, "--max-episode-steps", 1, limit)
    environments.add_saved_flags(parser)
    common.add_json_flag(parser)


def description(folder: Path) -> dict[str, Any]:
    """What a run folder or a checkpoint says of itself."""
    from hookrl.core.storage.archive import read_manifest
    from hookrl.core.storage.run_layout import is_run, open_checkpoint, read_run

    return read_run(folder) if is_run(folder) else open_checkpoint(folder, read_manifest)


def episode_limit(arguments: argparse.Namespace) -> Any:
    saved = description(arguments.folder).get("eval_max_episode_steps")
    return arguments.max_episode_steps or saved


def saved_environment(arguments: argparse.Namespace) -> Any:
    return environments.saved_env(arguments, description(arguments.folder))


def load_policy(arguments: argparse.Namespace) -> Any:
    start_tensorflow()
    return hookrl.load(arguments.folder, hook_files.load_hooks(arguments.hook), best=arguments.best)
