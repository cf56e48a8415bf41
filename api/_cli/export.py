"""Write a policy in a format that runs without hookrl."""

import argparse
import warnings
from pathlib import Path

import hookrl
from hookrl._cli import reopening
from hookrl.core.base.errors import HookRLWarning, warn
from hookrl.core.base.starting.quiet_import import native_output_hidden


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_folder(parser, best=True)
    parser.add_argument(
        "--format",
        choices=["saved_model", "onnx", "litert"],
        default="saved_model",
        help="what to write (default: saved_model)",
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
    # Hiding the converters' noise would hide warnings too.
    with warnings.catch_warnings(record=True) as caught, native_output_hidden():
        inputs = policy.export(arguments.out, format=arguments.format)
    for each in caught:
        if issubclass(each.category, HookRLWarning):
            warn(str(each.message))
    written = inputs if isinstance(policy, hookrl.Team) else {arguments.out: inputs}
    for path, specs in written.items():
        print(f"Wrote {path}, which agrees with the policy. Its inputs:")
        for name, spec in specs.items():
            print(f"  {name}  {spec.dtype.name}  {['batch', *spec.shape[1:]]}".replace("'", ""))
