"""Write a policy in a format that runs without hookrl."""

import argparse
from pathlib import Path

import hookrl
from hookrl._cli import reopening
from hookrl.core.base.startup import native_output_hidden


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_policy(parser)
    parser.add_argument(
        "--format",
        choices=["saved_model", "onnx", "litert"],
        help="what to write (default: what the ending of --out names, or else saved_model)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="PATH",
        required=True,
        help="where to write it; for a team, a folder for each policy's",
    )


def run(arguments: argparse.Namespace) -> None:
    policy = reopening.load_policy(arguments)
    chosen = {"format": arguments.format} if arguments.format else {}
    with native_output_hidden():
        inputs = policy.export(arguments.out, **chosen)
    written = inputs if isinstance(policy, hookrl.Team) else {arguments.out: inputs}
    for path, specs in written.items():
        print(f"Wrote {path}, which agrees with the policy. Its inputs:")
        for name, spec in specs.items():
            print(f"  {name}  {spec.dtype.name}  {['batch', *spec.shape[1:]]}".replace("'", ""))
