"""Carry on a run from its latest checkpoint."""

import argparse
import warnings

import hookrl
from hookrl._cli import common, environments, hook_files, reopening
from hookrl._cli.train import show_result
from hookrl.core.base.startup import import_tensorflow, start_tensorflow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_folder(parser, "a run folder")
    common.add_count(
        parser, "--steps", 1, "the total to reach (default: what the run was started for)"
    )
    common.add_repeatable(
        parser, "--set", "KEY=VALUE", "a config key to change from here on, such as lr=1e-4"
    )
    environments.add_saved_flags(parser)
    parser.add_argument(
        "--change-env", action="store_true", help="go on in another environment than the run's"
    )
    parser.add_argument(
        "--change-hooks", action="store_true", help="go on with other arguments of its hooks"
    )
    environments.add_eval_flags(parser)
    every = "steps between evaluations from here on; 0 for none (default: the run's)"
    common.add_count(parser, "--eval-every", 0, every)
    parser.add_argument(
        "--dataset", metavar="PATH", help="the run's dataset, if its copy is damaged"
    )
    common.add_table_flags(parser)
    common.add_ray_flag(parser)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    from hookrl.core.storage.archive import read_manifest
    from hookrl.core.storage.run_layout import open_checkpoint, policies_in, read_run

    saved, env = read_run(arguments.folder), None
    if arguments.eval_every is not None:
        saved["eval_every"] = arguments.eval_every
    if arguments.dataset and not saved.get("dataset"):
        raise hookrl.HookRLError(
            f"{arguments.folder} was trained on an environment, not a dataset."
        )
    if saved.get("env") or arguments.env or not saved.get("dataset"):
        env = environments.saved_env(arguments, saved)
    eval_env = environments.saved_eval_env(arguments, saved)
    keys = common.parse_settings(arguments.set, parse=common.parse_setting)
    with warnings.catch_warnings(action="ignore"):  # `resume` names a damaged one.
        configs = [
            each["config"] for each in policies_in(open_checkpoint(arguments.folder, read_manifest))
        ]
    configs = [{**config, **keys} for config in configs]
    is_sharded = any(config.get("num_devices", 1) != 1 for config in configs)
    (import_tensorflow if is_sharded else start_tensorflow)()
    common.join_ray(arguments.ray_address, configs[0].get("num_env_runners", 0))
    reopening.import_algorithm(arguments)
    hooks, shown = hook_files.load_hooks(arguments.hook), not arguments.json
    dataset = common.open_dataset(arguments)
    if saved.get("dataset"):
        env, eval_env = dataset, eval_env or env
    result = hookrl.resume(
        arguments.folder,
        arguments.steps,
        env=env,
        eval_env=eval_env,
        eval_every=arguments.eval_every,
        change_env=arguments.change_env or arguments.drop_wrappers,
        change_hooks=arguments.change_hooks,
        hooks=hooks,
        progress=shown,
        config=keys,
    )
    show_result(result, arguments.json)
