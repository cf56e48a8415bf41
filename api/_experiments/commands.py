"""`sweep` and `tune` for Python, which do what their commands do."""

import argparse
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hookrl._cli import sweep as sweep_command
from hookrl._cli import tune as tune_command
from hookrl._experiments.comparison import Comparison, compare
from hookrl._experiments.sweeps import cells_of, run_sweep
from hookrl._experiments.tuning.search import run_study
from hookrl._experiments.workers import Failure
from hookrl.core.base.errors import ConfigError, HookRLError, did_you_mean
from hookrl.core.config.values import whole_number

_Path = str | os.PathLike[str]


def sweep(
    algorithms: str | Sequence[str],
    envs: Any = None,
    *,
    out: _Path,
    seeds: Iterable[int] = range(5),
    vary: Mapping[str, Sequence[Any]] | None = None,
    steps: int | None = None,
    config: Mapping[str, Any] | _Path | None = None,
    hooks: Sequence[Any] = (),
    progress: bool = False,
    **flags: Any,
) -> Comparison:
    """Train every combination across the cores, and compare them. The same call goes on with it.

    If some runs fail, the others are finished, and an error then names those.

    Args:
        algorithms: a name or `file.py:Class`, or a list of those.
        envs: an id or a function that makes an environment, or a list of those.
        out: the sweep's folder, new or its own.
        seeds: a run of each combination for each.
        vary: a list of values for each config key. Under `"hooks"`, each value is a hook, a list of
            hooks, or `None`.
        steps: the length of each run. Default: the preset's, or else 100,000.
        config: the keys that all runs have, or the path of a file of them.
        hooks: those that all runs have. Each run gets its own copy.
        progress: whether to show the runs that are done, running and left.
        flags: any other flag of `hookrl sweep`, such as `jobs=4` or `env_kwargs={"g": 9.8}`.
    """
    arguments = _arguments(sweep_command, out, config, hooks, progress, {**flags, "steps": steps})
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise ConfigError(f"seeds must be a list or a range, such as range(5), not {seeds!r}.")
    arguments.seeds = list(dict.fromkeys(whole_number(seed, "seeds", 0) for seed in seeds))
    cells = cells_of(_as_list(algorithms), _as_list(envs), vary or {})
    if not (cells and arguments.seeds):
        raise ConfigError("A sweep needs at least one algorithm, one environment and one seed.")
    results = run_sweep(arguments, cells)
    if failed := [f"{run}: {x.cause}" for run, x in results.items() if isinstance(x, Failure)]:
        raise HookRLError("\n".join([f"These runs failed, and the others are in {out}:", *failed]))
    return compare(out)


def tune(
    algorithm: str,
    env: Any = None,
    *,
    out: _Path,
    trials: int = 20,
    search: Mapping[str, Any] | None = None,
    steps: int | None = None,
    config: Mapping[str, Any] | _Path | None = None,
    hooks: Sequence[Any] = (),
    progress: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Search for the best config, as `hookrl tune` does. Returns what its `--json` prints.

    That has the winner's `config`, and its `scores` on new `seeds` with their `mean`. `search` has
    a list of choices or a range, such as `"log:1e-5..1e-2"`, for each key, and `trials` is the
    total to reach. The other arguments are those of `sweep`.
    """
    flags |= {"steps": steps, "trials": trials, "search": search or {}}
    arguments = _arguments(tune_command, out, config, hooks, progress, flags)
    arguments.algorithm, arguments.env = algorithm, env
    return run_study(arguments)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _arguments(
    command: Any, out: _Path, config: Any, hooks: Any, progress: bool, flags: dict[str, Any]
) -> argparse.Namespace:
    """The command's own defaults, and its checks of numbers and paths."""
    command.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(["--out=.", "algorithm"])
    known = {x.dest: x for x in parser._actions if x.option_strings}  # noqa: SLF001
    flags |= {"set" if isinstance(config, Mapping) else "config": config, "hook": hooks, "out": out}
    for name, value in flags.items():
        if name not in known:
            raise ConfigError(f"There is no flag {name}.{did_you_mean(name, known)}")
        if isinstance(known[name].default, list):
            value = [*getattr(arguments, name), *_as_list(value)]
        elif value is not None and callable(parse := known[name].type):
            try:
                value = parse(value)
            except argparse.ArgumentTypeError as error:
                raise ConfigError(str(error)) from None
        setattr(arguments, name, value)
    arguments.progress = progress
    return arguments
