"""Runs every traced hook on a batch of zeros, to learn which columns they read and add."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError
from hookrl.core.data.batch import PER_SEQUENCE, SampleBatch
from hookrl.core.data.nests import row_specs, zeros
from hookrl.core.data.schema import DERIVED
from hookrl.core.graph.forward import initial_state
from hookrl.core.graph.runtime import NeedsAutoGraphError, Scope
from hookrl.core.graph.state import preserved
from hookrl.core.hooks.checks import plugin_label

if TYPE_CHECKING:
    from hookrl.core.graph.engine import Engine

_ENVS, _STEPS = 3, 5


@dataclasses.dataclass
class Findings:
    """What the dummy pass found, beside what it wrote into the schema."""

    stats: list[str] = dataclasses.field(default_factory=list)
    op_types: set[str] = dataclasses.field(default_factory=set)


def run_dummy_pass(engine: "Engine") -> Findings:
    """The hooks are traced and not run, but in eager mode, where their effects are undone."""
    findings = Findings()

    def visit() -> None:
        _visit_acting(engine)
        _visit_learning(engine, _visit_postprocessing(engine), findings)

    if engine.config.execution == "eager":
        with preserved({**engine.state.variables(), "fault": engine.runtime.faults.code}):
            visit()
    else:
        graph = _trace(engine, visit).graph
        findings.op_types = {op.type for op in graph.get_operations()}
        _refuse_kept_tensors(engine)
    return findings


def _trace(engine: "Engine", function: Callable[[], None]) -> Any:
    engine.runtime.may_rewrite = True
    try:
        while True:
            try:
                return tf.function(function, autograph=False).get_concrete_function()
            except NeedsAutoGraphError:
                continue
    finally:
        engine.runtime.may_rewrite = False


def _visit_acting(engine: "Engine") -> None:
    schema = engine.schema
    schema.decided = {"actions": engine.actions.specs}
    recurrent = row_specs(initial_state(engine.model), 0)
    if recurrent:
        schema.decided["state_in"] = recurrent
    taken = {*schema.step_specs(), *schema.views, *DERIVED}
    for explore in (False, True):
        batch = engine.actor.as_batch(zeros(schema.acting_specs(), _ENVS), zeros(recurrent, _ENVS))
        timestep = engine.timestep.read_value()
        noise = zeros(engine.exploration.state_specs, _ENVS)
        decision, _ = engine.actor.decide(batch, noise, Scope("", 0, timestep, explore))
        schema.acting_reads |= batch._reads
    for name in taken & set(decision.extra):
        raise HookError(f"extra_action_out_fn returns {name!r}, which is already a column.")
    schema.decided.update(row_specs(decision.extra))


def _dummy_batch(specs: dict[str, Any], rows: list[int], sequences: int) -> SampleBatch:
    return SampleBatch(
        {
            name: zeros(spec, *([sequences] if name in PER_SEQUENCE else rows))
            for name, spec in specs.items()
        }
    )


def _visit_postprocessing(engine: "Engine") -> dict[str, Any]:
    """The specs of the columns that come out of `postprocess_trajectory`."""
    schema = engine.schema
    specs = schema.learning_specs()
    if not engine.hooks.implementations("postprocess_trajectory"):
        return specs
    fragment = _dummy_batch(specs, [_STEPS, _ENVS], _ENVS)
    fragment._is_fragment = True
    fragment = engine.learner.postprocess(fragment)
    schema.fragment_reads = set(fragment._reads)
    for name in set(fragment) - set(fragment._origins):
        column = tree.map_structure(tf.convert_to_tensor, fragment._columns[name])
        if any(leaf.shape[:2] != (_STEPS, _ENVS) for leaf in tree.flatten(column)):
            raise HookError(
                f"postprocess_trajectory sets {name!r} to {row_specs(column, 0)}, in a fragment "
                f"of [time, env] = {[_STEPS, _ENVS]}. A column must begin with those two axes."
            )
        specs[name] = schema.postprocessed[name] = row_specs(column, 2)
    return {
        name: spec for name, spec in specs.items() if name in fragment._columns or name == "obs"
    }


def _visit_learning(engine: "Engine", specs: dict[str, Any], findings: Findings) -> None:
    sequences = 2 * engine.divisibility
    batch = _dummy_batch(specs, [sequences * engine.sequence_length], sequences)
    batch._sequence_length = engine.sequence_length
    findings.stats = list(engine.learner.update(batch, spread=False).stats)
    engine.schema.train_reads = set(batch._reads)


def _refuse_kept_tensors(engine: "Engine") -> None:
    for holder in [*engine.hooks.plugins, engine.policy]:
        for name, value in getattr(holder, "__dict__", {}).items():
            if tf.is_symbolic_tensor(value):
                raise HookError(
                    f"A traced hook left a tensor in {plugin_label(holder)}.{name}, where it is "
                    "of no use after tracing. Pass it on through `outputs`, or assign it to a "
                    "tracked variable."
                )
