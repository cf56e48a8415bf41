"""Compare variants across tasks and seeds, in tables and figures."""

import argparse
from pathlib import Path

import hookrl
from hookrl._cli import common
from hookrl.core.base.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=Path, nargs="+", metavar="DIR", help="sweeps, runs, or folders of runs"
    )
    common.add_repeatable(
        parser,
        "--out",
        "FILE",
        "a table as .md, .csv or .tex, the figures as .png, .svg or .pdf, or a folder for them all",
    )
    common.add_repeatable(
        parser,
        "--reference",
        "TASK=LOW,HIGH",
        "the scores that count as 0 and 1 (default: the lowest and the highest of its runs)",
    )
    parser.add_argument(
        "--metric", help="a column of metrics.csv to score by (default: the final mean return)"
    )
    parser.add_argument(
        "--x", choices=["steps", "seconds"], default="steps", help="what curves are drawn against"
    )
    parser.add_argument(
        "--label", action="append", metavar="TEXT", help="a name for each DIR in turn; repeatable"
    )
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    references = {}
    for text in arguments.reference:
        task, _, scores = text.rpartition("=")  # A task's name may have keywords.
        if not task:
            raise ConfigError(f"--reference takes TASK=LOW,HIGH, and was given {text!r}.")
        references[task.strip()] = common.parse_setting(scores.strip())
    comparison = hookrl.compare(
        arguments.folders, references=references, metric=arguments.metric, labels=arguments.label
    )
    written = [file for path in arguments.out for file in comparison.save(path, arguments.x)]
    if arguments.json:
        common.print_json(comparison.to_dict())
    else:
        print(comparison, *(f"Wrote {file}." for file in written), sep="\n")
