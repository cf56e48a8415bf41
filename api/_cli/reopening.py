"""What the commands that open a saved run share."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common, environments, hook_files
from hookrl.core.base.errors import ConfigError
from hookrl.core.base.startup import start_tensorflow
from hookrl.core.base.user_code import Call, import_named


def add_folder(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help=help)
    parser.add_argument(
        "--algorithm", metavar="file.py:Class", help="its algorithm, if that came from a file"
    )
    common.add_hook_flag(parser)


def add_policy(parser: argparse.ArgumentParser, help: str = "a run folder or a checkpoint") -> None:
    """The flags that `load_policy` reads."""
    add_folder(parser, help)
    parser.add_argument("--best", action="store_true", help="its best policy, not its latest")
    example = "a config key to change, such as model.max_items=100"
    common.add_repeatable(parser, "--set", "KEY=VALUE", example)


def add_playing_flags(parser: argparse.ArgumentParser) -> None:
    add_policy(parser, "a run folder or a checkpoint; or with --env a rule, file.py:function")
    common.add_count(parser, "--episodes", 1, "how many to play (default: 10)", 10)
    common.add_count(parser, "--seed", 0, "episode i begins with reset(seed=N + i)")
    limit = "cut each episode there (default: as in the run's evaluations)"
    common.add_count(parser, "--max-episode-steps", 1, limit)
    environments.add_saved_flags(parser)
    common.add_json_flag(parser)


def description(folder: Path) -> dict[str, Any]:
    """What a run folder or a checkpoint says of itself."""
    from hookrl.core.storage.archive import read_manifest
    from hookrl.core.storage.run_layout import is_run, open_checkpoint, read_run

    if _is_rule(folder):
        return {}
    return read_run(folder) if is_run(folder) else open_checkpoint(folder, read_manifest)


def episode_limit(arguments: argparse.Namespace) -> Any:
    saved = description(arguments.folder).get("eval_max_episode_steps")
    return arguments.max_episode_steps or saved


def saved_environment(arguments: argparse.Namespace) -> Any:
    return environments.saved_env(arguments, description(arguments.folder))


def import_algorithm(arguments: argparse.Namespace) -> None:
    if arguments.algorithm is not None:
        hookrl.get_policy(arguments.algorithm)


def load_rule(text: str) -> Any:
    """`file.py:function`; or a class, or a function that makes the rule, with arguments."""
    call = Call.parse(text)
    found = import_named(call.target)
    return call() if call.target != text or inspect.isclass(found) else found


def load_other(text: str, hooks: Sequence[str]) -> Any:
    """A rule or a saved policy that a flag names."""
    if _is_rule(Path(text)):
        return load_rule(text)
    return hook_files.load_with_own_hooks(Path(text), hooks)


def _is_rule(path: Path) -> bool:
    return ".py:" in str(path) and not path.exists()


def load_policy(arguments: argparse.Namespace) -> Any:
    start_tensorflow()
    if _is_rule(arguments.folder):
        if arguments.set:
            raise ConfigError("--set changes the config of a policy, and a rule has none.")
        return load_rule(str(arguments.folder))
    import_algorithm(arguments)
    keys = common.parse_settings(arguments.set, parse=common.parse_setting)
    hooks = hook_files.load_hooks(arguments.hook)
    return hookrl.load(arguments.folder, hooks, best=arguments.best, config=keys)
