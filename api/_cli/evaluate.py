"""Play episodes with a saved policy."""

import argparse
import contextlib
import statistics
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common, hook_files, reopening
from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.base.text import format_return


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_playing_flags(parser)
    parser.add_argument("--video", type=Path, metavar="FILE", help="record them, as .mp4 or .gif")
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE.csv",
        help="write each step's observation, action, reward and value, for hookrl plot",
    )
    parser.add_argument(
        "--against",
        metavar="random|DIR",
        help="in a PettingZoo environment, play each seat against random moves or a saved policy",
    )
    parser.add_argument(
        "--baseline",
        metavar="file.py:function|DIR",
        help="a rule or a saved policy that plays the same episodes",
    )
    parser.add_argument("--explore", action="store_true", help="explore as in training")
    common.add_repeatable(
        parser, "--info-key", "KEY", "also give the mean of this key of each episode's last info"
    )


def run(arguments: argparse.Namespace) -> None:
    from hookrl._cli.video import recording

    if arguments.trace and (arguments.trace.suffix.lower() != ".csv" or arguments.against):
        raise ConfigError("--trace needs a name that ends in .csv, and takes no --against.")
    env, policy = reopening.saved_environment(arguments), reopening.load_policy(arguments)
    against = arguments.against
    if against not in (None, "random"):
        against = hook_files.load_with_own_hooks(Path(against), arguments.hook)
    baseline = arguments.baseline and reopening.load_other(arguments.baseline, arguments.hook)
    with contextlib.ExitStack() as stack:
        if arguments.video:
            space = getattr(policy, "observation_space", None)
            env = stack.enter_context(recording(env, space, arguments.video))
        chosen = {name: getattr(arguments, name) for name in ("episodes", "explore", "seed")}
        chosen["max_episode_steps"] = reopening.episode_limit(arguments)
        if arguments.trace:
            result = _traced(arguments.trace, {"policy": policy, "baseline": baseline}, env, chosen)
        else:
            result = hookrl.evaluate(policy, env, against=against, baseline=baseline, **chosen)
    means = _info_means(arguments, result)
    if arguments.json:
        report = {name: getattr(result, name) for name in ("mean_return", "returns", "lengths")}
        if result.agent_returns:
            report["agent_returns"] = {str(n): x for n, x in result.agent_returns.items()}
        if result.baseline:
            report["baseline"] = {
                x: getattr(result.baseline, x) for x in ("mean_return", "returns")
            }
            report |= {x: getattr(result, x) for x in ("difference", "difference_interval")}
        common.print_json(report | result.outcomes | {f"{key}_mean": x for key, x in means.items()})
        return
    mean, spread = result.mean_return, statistics.pstdev(result.returns)
    score = f"{format_return(mean, beside=spread)} ± {format_return(spread, beside=mean)}"
    print(f"mean return {score} in {arguments.episodes} episodes")
    if result.baseline:
        _show_difference(result)
    for key, value in means.items():
        print(f"mean {key} {value:.4g}")
    for agent, own in result.agent_returns.items():
        print(f"  {agent}: {format_return(own)}")
    if result.outcomes:
        shares = (f"{n} {x} ({x / arguments.episodes:.0%})" for n, x in result.outcomes.items())
        print(", ".join(shares))


def _traced(path: Path, players: dict[str, Any], env: Any, chosen: dict[str, Any]) -> Any:
    from hookrl._traces import check_traceable, write_trace
    from hookrl.core.runs.evaluate import compared, play_any, seed_of

    seed = seed_of(players["policy"], chosen["seed"])
    settings = env, chosen["episodes"], chosen["explore"], seed, chosen["max_episode_steps"]
    played = {
        name: (each, play_any(each, *settings, before_keeping=check_traceable))
        for name, each in players.items()
        if each is not None
    }
    write_trace(path, played, seed)
    return compared(*(episodes for _, episodes in played.values()))


def _show_difference(result: Any) -> None:
    low, high = result.difference_interval
    verdict = "better" if low > 0 else "worse" if high < 0 else "not clearly better or worse"
    print(
        f"baseline {format_return(result.baseline.mean_return)} in the same episodes",
        f"difference {format_return(result.difference)}, 95% interval {format_return(low)} to "
        f"{format_return(high)}: {verdict}",
        sep="\n",
    )


def _info_means(arguments: argparse.Namespace, result: Any) -> dict[str, float]:
    """Of the keys that are asked for, and of those that the run has logged."""
    from hookrl.core.runs.evaluate import last_infos
    from hookrl.core.runs.scores import InfoMeans

    logged = reopening.description(arguments.folder).get("info_keys")
    means = InfoMeans()
    means.watch([*(logged if isinstance(logged, list) else ()), *arguments.info_key])
    found = means.of_episodes(last_infos(result))
    for doubt in means.doubts().values():
        warn(doubt)
    return found
