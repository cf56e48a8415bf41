"""Runs every traced hook on a batch of zeros, to learn what they read, add and train."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import keras
import tensorflow as tf
import tree

from hookrl.core.agent.audit import Audit
from hookrl.core.agent.findings import Findings, routes
from hookrl.core.agent.ledger import Ledger
from hookrl.core.agent.runtime import NeedsAutoGraphError, Scope
from hookrl.core.agent.state import preserved
from hookrl.core.base.errors import HookError
from hookrl.core.batch.sample_batch import PER_SEQUENCE, SampleBatch
from hookrl.core.batch.schema import DERIVED
from hookrl.core.hooks.checks import plugin_label
from hookrl.core.models.forward import initial_state
from hookrl.core.ops.nests import row_specs, zeros
from hookrl.core.xla import model_losses
from hookrl.core.xla.variables import layers_of
from hookrl.core.xla.writes import write_marks

if TYPE_CHECKING:
    from hookrl.core.agent.engine import Engine

_ENVS, _STEPS = 3, 5
# A minibatch has a multiple of this many rows, which few other axes have by chance.
_ODD_SIZE = 22


def run_dummy_pass(engine: "Engine") -> Findings:
    """Fills in the schema, and settles which objectives each loss term serves."""
    audit = Audit(engine)
    ledger, findings = _first_attempt(engine, audit)
    if better := routes(ledger, audit.objectives):
        engine.runtime.routes = better
        try:
            ledger, findings = _attempt(engine, audit, findings.problems)
        except HookError:  # Another hook needs the term's outputs sooner. The audit says so.
            engine.runtime.routes = {}
            ledger, findings = _attempt(engine, audit, findings.problems)
    audit.conclude(ledger, findings)
    return findings


def _first_attempt(engine: "Engine", audit: Audit) -> tuple[Ledger, Findings]:
    """Integers are standardised unless the model or a hook turns out to use them as indices."""
    if not engine.observation_filter.changes_integers:
        return _attempt(engine, audit, [])
    layers = [inner for each in layers_of(engine.state.things) for inner in _nested_layers(each)]
    if not any(isinstance(layer, keras.layers.Embedding) for layer in layers):
        with contextlib.suppress(HookError):
            return _attempt(engine, audit, [])
    engine.observation_filter.spare_integers()
    problem = (
        "observation_filter leaves the integer observations as they are, since the model or a hook "
        "needs them as integers. Declare indices as Discrete or MultiDiscrete."
    )
    return _attempt(engine, audit, [problem])


def _nested_layers(layer: Any) -> Iterator[Any]:
    yield layer
    for inner in getattr(layer, "layers", ()):
        yield from _nested_layers(inner)


def _attempt(engine: "Engine", audit: Audit, problems: list[str]) -> tuple[Ledger, Findings]:
    """The hooks are traced and not run, but in eager mode, where their effects are undone."""
    findings = Findings(problems=problems)
    ledgers: list[Ledger] = []

    def visit() -> None:
        engine.observer.ledger = ledger = audit.new_ledger()
        ledgers.append(ledger)
        before = write_marks(audit.watched)
        _visit_acting(engine)
        specs, fragment = _visit_postprocessing(engine)
        _visit_learning(engine, specs, ledger, findings)
        _credit_postprocessing(engine, fragment)
        marks = zip(audit.watched, before, write_marks(audit.watched), strict=True)
        ledger.written = {id(variable) for variable, old, new in marks if old != new}

    try:
        with _noting_what_hooks_do_themselves(engine):
            if engine.config.execution == "eager":
                with preserved({**engine.state.variables(), "fault": engine.runtime.faults.code}):
                    visit()
            else:
                graph = _trace(engine, visit).graph
                findings.op_types = {op.type for op in graph.get_operations()}
                _refuse_kept_tensors(engine)
    finally:
        engine.observer.ledger = None
    return ledgers[-1], findings


@contextlib.contextmanager
def _noting_what_hooks_do_themselves(engine: "Engine") -> Iterator[None]:
    """A hook may add `model.losses` or scale the loss, as with Keras. Twice would be wrong."""
    runtime, learner = engine.runtime, engine.learner

    def note_losses() -> None:
        if runtime.in_graph_call and runtime.scope.is_training:
            learner.adds_model_losses = False

    def noting(objective: Any, scale_loss: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def scale(loss: Any) -> Any:
            if runtime.scope.is_training:
                objective.is_scaled_by_hooks = True
            return scale_loss(loss)

        return scale

    with contextlib.ExitStack() as stack:
        stack.enter_context(model_losses.noting_reads(note_losses))
        for objective in learner.objectives:
            scale = noting(objective, objective.optimizer.scale_loss)
            stack.enter_context(mock.patch.object(objective.optimizer, "scale_loss", scale))
        yield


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


def _visit_postprocessing(engine: "Engine") -> tuple[dict[str, Any], SampleBatch]:
    """The specs of the columns that come out of `postprocess_trajectory`, and its fragment."""
    schema = engine.schema
    schema.postprocessed = {}
    specs = schema.learning_specs()
    if not engine.hooks.implementations("postprocess_trajectory"):
        return specs, SampleBatch()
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
    kept = {name: spec for name, spec in specs.items() if name in {*fragment, "obs"}}
    return kept, fragment


def _visit_learning(
    engine: "Engine", specs: dict[str, Any], ledger: Ledger, findings: Findings
) -> None:
    taken = _axes_in_use(engine, specs)
    unit = _ODD_SIZE * engine.divisibility
    sequences = next(
        n for n in itertools.count(unit, unit) if n * engine.sequence_length not in taken
    )
    rows = sequences * engine.sequence_length

    def note_square(x: tf.Tensor) -> None:
        if x.shape.rank and x.shape[:2] == [rows, rows] and engine.runtime.current:
            ledger.squares.append(engine.runtime.current)

    batch = _dummy_batch(specs, [rows], sequences)
    batch._sequence_length, batch._on_mean = engine.sequence_length, note_square
    batch = engine.normalize(batch, done=engine.schema.postprocessed)
    findings.stats = list(engine.learner.update(batch, spread=False).stats)
    engine.schema.train_reads = set(batch._reads)


def _axes_in_use(engine: "Engine", specs: dict[str, Any]) -> set[Any]:
    shaped = [*tree.flatten(specs), *engine.state.variables().values()]
    return {engine.num_outputs, *(length for each in shaped for length in each.shape)}


def _credit_postprocessing(engine: "Engine", fragment: SampleBatch) -> None:
    """A column of the fragment also has its effect if learning reads it from the store."""
    for name in {*engine.schema.train_reads, "valid"} - {"n_steps"}:
        fragment._note_read(name)


def _refuse_kept_tensors(engine: "Engine") -> None:
    for holder in [*engine.hooks.plugins, engine.policy]:
        for name, value in getattr(holder, "__dict__", {}).items():
            if tf.is_symbolic_tensor(value):
                raise HookError(
                    f"A traced hook left a tensor in {plugin_label(holder)}.{name}, where it is "
                    "of no use after tracing. Pass it on through `outputs`, or assign it to a "
                    "tracked variable."
                )
