"""The environments that a command's flags describe, for a new run or for a saved one."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from hookrl._cli.common import add_repeatable, parse_settings, parse_value
from hookrl.core.base.errors import ConfigError, HookRLError
from hookrl.core.base.redacting import hidden_keys

if TYPE_CHECKING:  # Importing gymnasium would slow down --help.
    from hookrl.core.envs.ids import EnvId

ENV_HELP = "a gymnasium id, module:Env-v0, file.py:factory, or a PettingZoo id"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _add_keywords(parser, "--env-kwargs", "keywords for the environment, such as is_slippery=false")
    add_repeatable(
        parser,
        "--wrapper",
        "module:Class|file.py:Class",
        "wraps each copy, the first innermost, and may have arguments, as in "
        "'gymnasium.wrappers:TimeLimit(50)'",
    )


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--eval-env", metavar="ENV", help="another environment to evaluate in; it is wrapped too"
    )
    _add_keywords(parser, "--eval-env-kwargs", "keywords for the environment of evaluations")


def add_saved_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", metavar="ENV", help="the environment (default: the run's)")
    add_flags(parser)
    parser.add_argument(
        "--drop-wrappers", action="store_true", help="do without the run's wrappers that you omit"
    )


def _add_keywords(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    add_repeatable(parser, flag, "KEY=VALUE|JSON", help)


def parse_keywords(given: Sequence[Any], flag: str = "--env-kwargs") -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for text in given:
        value = parse_value(text) if isinstance(text, str) else dict(text)
        keywords |= value if isinstance(value, dict) else parse_settings([text], flag)
    return keywords


def new_eval_env(arguments: argparse.Namespace, env: "EnvId | None") -> "EnvId | None":
    """`None` if evaluations are to be in copies of `env`."""
    from hookrl.core.envs.ids import EnvId

    keywords = parse_keywords(arguments.eval_env_kwargs, "--eval-env-kwargs")
    if callable(arguments.eval_env) and not keywords:  # From Python.
        return cast(EnvId, arguments.eval_env)
    if arguments.eval_env is not None:
        return EnvId(arguments.eval_env, keywords, tuple(arguments.wrapper))
    if not keywords:
        return None
    if not isinstance(env, EnvId):
        raise ConfigError("--eval-env-kwargs needs ENV or --eval-env.")
    return dataclasses.replace(env, keywords={**env.keywords, **keywords})


def saved_env(arguments: argparse.Namespace, run: Mapping[str, Any]) -> "EnvId":
    """The environment of a run or a checkpoint, with what the flags change."""
    keywords = parse_keywords(arguments.env_kwargs)
    return _changed(arguments, run, run.get("env"), arguments.env, keywords)


def saved_eval_env(arguments: argparse.Namespace, run: Mapping[str, Any]) -> "EnvId | None":
    """Where a run that goes on is evaluated, if that is not in copies of its environment."""
    record = _eval_record(arguments, run)
    if record is None:
        changes_env = arguments.eval_env_kwargs and arguments.eval_env is None
        return new_eval_env(arguments, saved_env(arguments, run) if changes_env else None)
    env_id = run["env"].get("id") if isinstance(run.get("env"), dict) else None
    # It may have had its secrets from --env-kwargs.
    shared = parse_keywords(arguments.env_kwargs) if record["id"] == env_id else {}
    keywords = {key: shared[key] for key in hidden_keys(record["keywords"]) if key in shared}
    keywords |= parse_keywords(arguments.eval_env_kwargs, "--eval-env-kwargs")
    return _changed(arguments, run, record, arguments.eval_env, keywords)


def _eval_record(arguments: argparse.Namespace, run: Mapping[str, Any]) -> Any:
    """A run on a dataset has only one environment, and only `resume` needs a second one."""
    from hookrl.core.envs.ids import is_env_record

    is_needed = "eval_env" in arguments and run.get("eval_every") and not run.get("dataset")
    return run["eval_env"] if is_needed and is_env_record(run.get("eval_env")) else None


def _changed(
    arguments: argparse.Namespace,
    run: Mapping[str, Any],
    record: Any,
    given_id: str | None,
    keywords: dict[str, Any],
) -> "EnvId":
    """Keywords stay with their id. Secrets, and whatever would import code, must come again."""
    from hookrl.core.envs.ids import (
        EnvId,
        imports_unknown_code,
        is_env_record,
        recorded_env,
    )

    wrappers = tuple(arguments.wrapper)
    if not is_env_record(record):
        env_id = given_id or recorded_env(record, arguments.folder).id  # That names the cause.
        return EnvId(env_id, keywords, wrappers)
    lacks_id = given_id is None and imports_unknown_code(record["id"])
    left_out = set(map(_name, record.get("wrappers", ()))) - set(map(_name, wrappers))
    env_id = given_id or record["id"]
    kept = record["keywords"] if _name(env_id) == _name(record["id"]) else {}
    lacks_secret = set(hidden_keys(kept)) - keywords.keys()
    if lacks_id or lacks_secret or (left_out and not arguments.drop_wrappers):
        raise _asking_for_flags(arguments, run)
    return EnvId(env_id, {**kept, **keywords}, wrappers)


def _name(text: str) -> str:
    """Without its module or file, which may have moved, and without arguments."""
    from hookrl.core.base.user_code import Call

    return Call.parse(text).target.rpartition(":")[2] if ":" in text else text


def _asking_for_flags(arguments: argparse.Namespace, run: Mapping[str, Any]) -> HookRLError:
    from hookrl.core.envs.ids import asking_again, flags_for, is_env_record

    flags = flags_for(run["env"]) if is_env_record(run.get("env")) else []
    if record := _eval_record(arguments, run):
        flags += flags_for({**record, "wrappers": ()}, "--eval-env")
    return asking_again(arguments.folder, flags)
