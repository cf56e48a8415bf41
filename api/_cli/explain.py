"""Show how an algorithm is put together: hooks, columns, objectives, models and config."""

import argparse
import json
import math
from collections.abc import Iterable
from typing import Any

import hookrl
from hookrl._cli import building, common
from hookrl.core.base.startup import import_tensorflow
from hookrl.core.config.options import leaf_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("algorithm", metavar="ALGORITHM", help="its name, as in hookrl list")
    parser.add_argument(
        "env",
        metavar="ENV",
        nargs="?",
        help="the environment (default: CartPole-v1, or Pendulum-v1 if it needs a Box)",
    )
    building.add_config_flags(parser)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    import_tensorflow()
    from hookrl.core.parts.build import excusing

    if arguments.env is None and arguments.dataset is None:
        from gymnasium.spaces import Discrete

        accepted = hookrl.get_policy(arguments.algorithm).algorithm.action_spaces
        discrete = not accepted or issubclass(Discrete, accepted)
        arguments.env, arguments.no_preset = "CartPole-v1" if discrete else "Pendulum-v1", True
    with excusing(faults=True):  # What would be refused is what there is to explain.
        built = building.build(arguments)
    report = {"env": arguments.env, "preset": built.preset and built.preset.name}
    execution = _execution(built)
    reports = {name: report | execution | _describe(x) for name, x in built.policies.items()}
    if arguments.json:
        common.print_json(reports.get("", {"policies": reports}))
        return
    for name, own in reports.items():
        if name:
            print(f"\npolicy: {name}")
        _show(own)


def _execution(built: building.Built) -> dict[str, str]:
    from hookrl.core.runs.session import open_session
    from hookrl.core.teams.team import roster_of

    roster = roster_of(built.policy)
    if built.dataset is None and roster.first.needs_dataset:
        return {"execution": "unknown", "execution_reason": "that depends on the --dataset"}
    program = open_session(roster, built.dataset or built.env, built.demonstrations).program
    return {"execution": program.mode, "execution_reason": program.reason}


def _size(variables: Iterable[Any]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _describe(policy: Any) -> dict[str, Any]:
    from hookrl.core.policy.policy import parts_of
    from hookrl.core.xla.variables import variables_of

    parts = parts_of(policy)
    schema, findings = parts.schema, parts.findings
    models = {"model": policy.model, "target_model": policy.target_model, **policy.tracked}
    config = [item for item in leaf_keys(policy.config) if item[0] != "extensions"]
    for plugin in parts.hooks.plugins:
        if isinstance(plugin, hookrl.Extension):
            config += leaf_keys(
                plugin.config, f"extensions.{getattr(plugin, 'name', type(plugin).__name__)}."
            )
    shown = hookrl.without_secrets({key: value for key, value, _ in config})
    return {
        "hooks": {name: parts.hooks.roles(name) for name in parts.hooks.specs},
        "columns": {
            "read in acting": sorted(schema.acting_reads),
            "read in postprocessing": sorted(schema.fragment_reads),
            "read in learning": sorted(schema.train_reads),
            "set by hooks": findings.columns_set,
            "stored": sorted({*schema.stored_specs(), *schema.postprocessed}),
        },
        "objectives": {
            each.name: {
                "parameters": _size(each.variables),
                "optimizer": type(each.optimizer).__name__,
                "every": each.every,
                "terms": [label for label, served in findings.terms.items() if each.name in served],
            }
            for each in parts.learner.objectives
        },
        "models": {name: _size(variables_of(x)) for name, x in models.items() if x is not None},
        "untrained": findings.untrained,
        "problems": findings.problems,
        "refused": findings.faults,
        "config": {key: {"value": shown[key], "doc": option.doc} for key, _, option in config},
    }


def _objective(described: dict[str, Any]) -> str:
    text = "{parameters:,} parameters, {optimizer}, every {every}".format(**described)
    return f"{text}, from {' + '.join(described['terms'])}"


def _show(report: dict[str, Any]) -> None:
    print(f"env: {report['env'] or 'none'}\npreset: {report['preset'] or 'none'}")
    print(f"execution: {report['execution']} ({report['execution_reason']})")
    print(f"trainable, but never trained: {', '.join(report['untrained']) or 'nothing'}")
    for problem in report["problems"]:
        refused = " (hookrl train refuses this)" if problem in report["refused"] else ""
        print(f"problem: {problem}{refused}")
    sections = {
        "hooks, in the order of their calls": [
            (name, ", ".join(f"{label} ({role})" for label, role in roles))
            for name, roles in report["hooks"].items()
            if roles
        ],
        "columns": [(use, ", ".join(names) or "none") for use, names in report["columns"].items()],
        "objectives": [(name, _objective(each)) for name, each in report["objectives"].items()],
        "models and tracked state": [
            (n, f"{size:,} values") for n, size in report["models"].items()
        ],
        "config": [
            (f"{key} = {json.dumps(each['value'])}", each["doc"])
            for key, each in report["config"].items()
        ],
    }
    for title, rows in sections.items():
        print(f"\n{title}")
        width = max(len(name) for name, _ in rows)
        for name, text in rows:
            print(f"  {name:{width}}  {text}".rstrip())
