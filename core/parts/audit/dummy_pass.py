"""Runs every traced hook on a batch of zeros, to learn what they read, add and train."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, HookError, did_you_mean
from hookrl.core.batch.sample_batch import (
    PER_SEQUENCE,
    Contents,
    OtherBatches,
    SampleBatch,
    as_fragment,
    as_sequences,
    contents_of,
)
from hookrl.core.batch.schema import DERIVED, FROM_DATASET, Schema, is_stacked, shifts_of
from hookrl.core.hooks.checks import plugin_label
from hookrl.core.hooks.code import names_in
from hookrl.core.models.catalog import DIST_INPUTS, CatalogModel
from hookrl.core.models.distributions import distribution_for
from hookrl.core.ops.nests import row_specs, zeros
from hookrl.core.ops.transforms import dimensions
from hookrl.core.ops.variables import preserved
from hookrl.core.parts.audit.findings import DRAW_FROM_SEED, Inventory, conclude, routes
from hookrl.core.parts.audit.ledger import Ledger
from hookrl.core.parts.hook_caller import NeedsAutoGraphError
from hookrl.core.parts.parts import Findings, Parts
from hookrl.core.parts.scopes import Scope
from hookrl.core.replay.store import Span
from hookrl.core.replay.timeline import timeline_at
from hookrl.core.spaces.agents import has_spaces, spaces_of
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla import passes
from hookrl.core.xla.faster_ops import convolutions_in
from hookrl.core.xla.tracing import digest_of, watching_ops
from hookrl.core.xla.variables import inner_layers

_ENVS, _STEPS = 3, 5
# A minibatch has a multiple of this many rows, which few other axes have by chance.
_ODD_SIZE = 22


def run_dummy_pass(parts: Parts) -> None:
    """Fills in the schema and the findings, and settles which objectives each loss term serves."""
    objectives, targets = parts.learner.objectives, parts.networks.targets
    inventory = Inventory(parts.state, parts.hooks.plugins, objectives, targets)
    ledger = _first_attempt(parts, inventory)
    if better := routes(ledger, inventory.objectives):
        parts.caller.routes = better
        try:
            ledger = _attempt(parts, inventory)
        except HookError:  # Another hook needs the term's outputs sooner, which is a finding.
            parts.caller.routes = {}
            ledger = _attempt(parts, inventory)
    with parts.networks.key_reads.paused():
        conclude(parts, inventory, ledger)


def _first_attempt(parts: Parts, inventory: Inventory) -> Ledger:
    """A user's model gets integers standardised, unless it turns out to use them as indices."""
    layers = inner_layers(parts.state.things)
    integers = parts.networks.units.integers_for_own_models()
    if not (integers and any(hasattr(layer, "is_own_model") for layer in layers)):
        return _attempt(parts, inventory)
    if not any(isinstance(layer, keras.layers.Embedding) for layer in layers):
        with contextlib.suppress(HookError):
            return _attempt(parts, inventory)
    parts.networks.units.observations().for_own_models -= integers
    parts.findings.note(
        "observation_filter leaves the integer observations as they are for your model, which "
        "needs them as integers. Declare indices as Discrete or MultiDiscrete.",
        is_certain=False,
    )
    return _attempt(parts, inventory)


def _attempt(parts: Parts, inventory: Inventory) -> Ledger:
    """The hooks are traced and not run, but in eager mode, where their effects are undone."""
    findings = parts.findings
    ledgers: list[Ledger] = []

    def visit() -> None:
        ledger = inventory.new_ledger()
        parts.observer.ledger = parts.learner.ledger = ledger
        ledgers.append(ledger)
        with _noting_side_effects(parts, ledger):
            _visit_acting(parts)
            findings.acting_writes = {key: hook.label for key, (hook, _) in ledger.writers.items()}
            specs, fragment = _visit_postprocessing(parts)
            _visit_learning(parts, specs, ledger, findings)
        _credit_postprocessing(parts, fragment)

    parts.python_calls.is_dry = True
    parts.teammates.stand_in = StandIns(parts).policy
    try:
        with _noting_what_hooks_do_themselves(parts):
            if parts.config.execution == "eager":
                others = [each for *_, own in inventory.untracked for each in own]
                others = [*parts.state.variables().values(), parts.faults.code, *others]
                with preserved({str(i): each for i, each in enumerate(others)}):
                    visit()
            else:
                with _noting_frozen_draws(parts):
                    graph = _trace(parts, visit).graph
                findings.convolutions = convolutions_in(graph)
                findings.constants = None if parts.python_calls.is_used else digest_of(graph)
                refuse_kept_tensors(parts.hooks.plugins)
    finally:
        parts.python_calls.is_dry = False
        parts.teammates.stand_in = None
        parts.observer.ledger = parts.learner.ledger = None
    return ledgers[-1]


def _noting_side_effects(parts: Parts, ledger: Ledger) -> contextlib.AbstractContextManager[None]:
    def note_write(handle: Any) -> None:
        if hook := parts.caller.current:
            ledger.writers.setdefault(id(handle), (hook, handle))

    def note_draw() -> None:
        if hook := parts.caller.current:
            ledger.drawers.append(hook)

    return watching_ops(note_write, note_draw)


@contextlib.contextmanager
def _noting_frozen_draws(parts: Parts) -> Iterator[None]:
    def states() -> Any:
        return random.getstate(), [np.asarray(x).tobytes() for x in np.random.get_state()]

    before = states()
    yield
    if states() == before:
        return
    for name, spec in parts.hooks.specs.items():
        for hook in parts.hooks.implementations(name) if spec.rules.traced else ():
            if "random" in (names := names_in(hook)) and "call_python" not in names:
                parts.findings.note(
                    f"{hook.label} draws from NumPy's or Python's random numbers while it is "
                    f"traced, so every step would get the same unseeded draw. {DRAW_FROM_SEED}"
                )


@contextlib.contextmanager
def _noting_what_hooks_do_themselves(parts: Parts) -> Iterator[None]:
    """A hook may add `model.losses` or scale the loss, as with Keras. Twice would be wrong."""
    scopes, learner = parts.scopes, parts.learner

    def note_losses() -> None:
        if scopes.is_active and scopes.current.is_training:
            learner.adds_model_losses = False

    def noting(objective: Any, scale_loss: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def scale(loss: Any) -> Any:
            if scopes.current.is_training:
                objective.is_scaled_by_hooks = True
            return scale_loss(loss)

        return scale

    with contextlib.ExitStack() as stack:
        stack.enter_context(passes.noting_reads(note_losses))
        for objective in learner.objectives:
            scale = noting(objective, objective.optimizer.scale_loss)
            stack.enter_context(mock.patch.object(objective.optimizer, "scale_loss", scale))
        yield


def _trace(parts: Parts, function: Callable[[], None]) -> Any:
    parts.caller.may_rewrite = True
    try:
        while True:
            try:
                return tf.function(function, autograph=False).get_concrete_function()
            except NeedsAutoGraphError:
                continue
    finally:
        parts.caller.may_rewrite = False


def _visit_acting(parts: Parts) -> None:
    schema, model = parts.schema, parts.networks.model
    schema.decided = {"actions": parts.codecs.actions.specs}
    if recurrent := row_specs(parts.networks.initial_state(), 0):
        schema.decided["state_in"] = recurrent
        are_windows = model.state_windows() if isinstance(model, CatalogModel) else []
        schema.state_windows = {i: recurrent[i].shape[0] for i, x in enumerate(are_windows) if x}
    taken = {*schema.step_specs(), *schema.views, *DERIVED}
    if open_views := [n for n, x in schema.views.items() if x.data_col not in taken]:
        schema.decided |= _guess_acting_outputs(parts, open_views, taken)
    for explore in (False, True):
        batch, extra = _act_on_zeros(parts, explore)
        schema.acting_reads |= contents_of(batch).reads
    for name in taken & set(extra):
        raise HookError(f"extra_action_out_fn returns {name!r}, which is already a column.")
    schema.decided.update(row_specs(extra))


def _act_on_zeros(parts: Parts, explore: bool, **more: Any) -> tuple[SampleBatch, dict[str, Any]]:
    schema, timestep = parts.schema, parts.counters.timestep.read_value()
    columns = zeros(schema.acting_specs() | row_specs(schema.carried, 0), _ENVS) | more
    batch = parts.actor.history.as_batch(columns, zeros(schema.decided.get("state_in", []), _ENVS))
    noise = zeros(parts.exploration.state_specs, _ENVS)
    return batch, parts.actor.decide(batch, noise, Scope("", 0, timestep, explore))[0].extra


def _guess_acting_outputs(parts: Parts, views: list[str], taken: set[str]) -> dict[str, Any]:
    """A hook may make an output from a view of it, whose shape is not known until it has."""
    shapes = {name: [len(shifts_of(parts.schema.views[name]))] for name in views}
    shapes = {name: x if is_stacked(parts.schema.views[name]) else [] for name, x in shapes.items()}
    errors = []
    for dtype, tail in itertools.product((tf.float32, tf.int32), ([], [1])):
        guesses = {name: tf.zeros([_ENVS, *shapes[name], *tail], dtype) for name in views}
        try:
            extra = _act_on_zeros(parts, True, **guesses)[1]
        except HookError as error:
            errors.append(error)
        else:
            return dict(row_specs({name: extra[name] for name in extra.keys() - taken}))
    errors[0].add_note("If a hook reads its own output of the step before, use policy.add_state.")
    raise errors[0]


def _zero_columns(specs: dict[str, Any], rows: list[int], sequences: int) -> dict[str, Any]:
    columns = {
        name: zeros(spec, sequences) if name in PER_SEQUENCE else zeros(spec, *rows)
        for name, spec in specs.items()
    }
    # A hook may leave out what it can see to be needless without logs.
    return columns | ({FROM_DATASET: tf.ones(rows, tf.bool)} if FROM_DATASET in specs else {})


def _visit_postprocessing(parts: Parts) -> tuple[dict[str, Any], SampleBatch]:
    """The specs of the columns that come out of `postprocess_trajectory`, and its fragment."""
    schema = parts.schema
    schema.postprocessed = {}
    specs = schema.learning_specs()
    if not parts.learner.postprocesses:
        return specs, SampleBatch()

    def zero_fragment(specs: dict[str, Any]) -> SampleBatch:
        return as_fragment(_zero_columns(specs, [_STEPS, _ENVS], _ENVS))

    fragment = zero_fragment(specs)
    StandIns(parts).accompany(fragment, "fragment", zero_fragment)
    hooks = parts.hooks.implementations("postprocess_trajectory")
    if any("other_agent_batches" in each.arguments for each in hooks):
        contents_of(fragment).on_others()
    fragment = parts.learner.postprocess(parts.clipper(fragment))
    contents = contents_of(fragment)
    schema.fragment_reads = set(contents.reads)
    for name in set(fragment) - set(contents.origins):
        column = tree.map_structure(tf.convert_to_tensor, contents.columns[name])
        if any(leaf.shape[:2] != (_STEPS, _ENVS) for leaf in tree.flatten(column)):
            raise HookError(
                f"postprocess_trajectory sets {name!r} to {row_specs(column, 0)}, in a fragment "
                f"of [time, env] = {[_STEPS, _ENVS]}. A column must begin with those two axes."
            )
        specs[name] = schema.postprocessed[name] = row_specs(column, 2)
    kept = {name: spec for name, spec in specs.items() if name in {*fragment, "obs"}}
    return kept, fragment


def _visit_learning(
    parts: Parts, specs: dict[str, Any], ledger: Ledger, findings: Findings
) -> None:
    taken = _axes_in_use(parts, specs)
    unit = _ODD_SIZE * parts.learner.divisibility
    length = parts.networks.sequence_length
    sequences = next(n for n in itertools.count(unit, unit) if n * length not in taken)
    rows = sequences * length

    def note_square(x: tf.Tensor) -> None:
        if x.shape.rank and x.shape[:2] == [rows, rows] and parts.caller.current:
            ledger.squares.append(parts.caller.current)

    def zero_batch(specs: dict[str, Any]) -> SampleBatch:
        return as_sequences(_zero_columns(specs, [rows], sequences), length)

    batch = zero_batch(specs)
    StandIns(parts).accompany(batch, "train", zero_batch)
    contents_of(batch).on_mean = note_square
    relabelled = _visit_relabelling(parts, batch, rows)
    batch = parts.clipper(batch, done=parts.schema.postprocessed)
    findings.stats = list(parts.learner.update(batch, spread=False).stats)
    parts.schema.train_reads = set(contents_of(batch).reads)
    for name in parts.schema.train_reads:
        relabelled.note_read(name)
    if "discounts" in parts.schema.train_reads:
        relabelled.note_read("terminateds")


def _visit_relabelling(parts: Parts, batch: SampleBatch, rows: int) -> Contents:
    """Gives `batch` the columns that `relabel` adds. Returns the steps that the hooks changed."""
    schema = parts.schema
    schema.relabelled, schema.relabel_reads = {}, set()
    if not parts.learner.relabels:
        return Contents({})
    specs = schema.relabel_specs()

    def read(name: str, times: tf.Tensor, envs: tf.Tensor) -> Any:
        if name not in specs:
            raise DataError(f"The timeline has no column {name!r}.{did_you_mean(name, specs)}")
        schema.relabel_reads.add(name)
        return zeros(specs[name], *dimensions(times))

    steps, places = SampleBatch(zeros(specs, rows)), tf.zeros([rows], tf.int64)
    span = Span(places[:1], places[:1], places[:1] + 1)
    parts.learner.relabel(steps, timeline_at(places, places, places, span, read, 1))
    changed, shown = contents_of(steps), contents_of(batch)
    schema.relabel_reads |= changed.reads
    for name in changed.edits:
        column = tree.map_structure(tf.convert_to_tensor, changed.columns[name])
        if name in schema.postprocessed:
            raise HookError(
                f"relabel sets {name!r} from the raw steps, which would undo what "
                "postprocess_trajectory makes of it. Make both changes in one of the two."
            )
        if name in DERIVED and name != "weights":
            raise HookError(f"relabel sets {name!r}, which comes later. Set it in prepare_batch.")
        if any(leaf.shape[:1] != [rows] for leaf in tree.flatten(column)):
            raise HookError(f"relabel must give {name!r} one entry for each row.")
        if name not in specs:
            schema.relabelled[name] = row_specs(column)
            shown.columns[name], shown.origins[name] = zeros(row_specs(column), rows), name
    return changed


def _axes_in_use(parts: Parts, specs: dict[str, Any]) -> set[Any]:
    shaped = [*tree.flatten(specs), *parts.state.variables().values()]
    return {parts.networks.num_outputs, *(length for each in shaped for length in each.shape)}


def _credit_postprocessing(parts: Parts, fragment: SampleBatch) -> None:
    """A column of the fragment also has its effect if learning reads it from the store."""
    for name in {*parts.schema.train_reads, *parts.schema.relabel_reads, "valid"} - {"n_steps"}:
        contents_of(fragment).note_read(name)


def refuse_kept_tensors(holders: Iterable[object]) -> None:
    for holder in holders:
        for name, value in getattr(holder, "__dict__", {}).items():
            if tf.is_symbolic_tensor(value):
                raise HookError(
                    f"A traced hook left a tensor in {plugin_label(holder)}.{name}, where it is "
                    "of no use after tracing. Pass it on through `outputs`, or assign it to a "
                    "tracked variable."
                )


class StandIns:
    """An agent with the policy's own spaces is taken to have the policy itself.

    A policy that was not told its agents takes any id to be such an agent.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts, self._agents = parts, parts.agents

    def _other_codecs(self, other: Any) -> Codecs | None:
        """Those of an agent whose spaces are not the policy's."""
        agents, own = self._agents, self._parts.codecs
        if agents is None:
            return None
        if other not in agents.ids:
            raise KeyError(
                f"There is no agent {other!r}.{did_you_mean(str(other), map(str, agents))}"
            )
        is_alike = has_spaces(agents, other, *own.spaces)
        return None if is_alike else Codecs.of(*spaces_of(agents, other), self._parts.config)

    def policy(self, other: Any) -> Any:
        self._parts.schema.other_reads.runs_teammates = True
        codecs = self._other_codecs(other)
        return _StandIn(codecs, self._parts) if codecs else self._parts.hooks.policy()

    def accompany(
        self, batch: SampleBatch, use: str, zeros: Callable[[dict[str, Any]], SampleBatch]
    ) -> None:
        """Give a batch others from `zeros(specs)`, whose reads go to `other_reads.<use>`."""
        own, reads = self._parts.schema, set[str]()

        def note_asked() -> None:
            setattr(own.other_reads, use, reads)

        def make(other: Any) -> SampleBatch:
            if codecs := self._other_codecs(other):
                rows = zeros(
                    Schema(codecs.observations.specs, codecs.actions.specs).learning_specs()
                )
            else:
                rows = self._parts.clipper(zeros(own.learning_specs()))
            contents_of(rows).reads = reads
            return rows

        ids = ["another agent"] if self._agents is None else self._agents.ids
        contents = contents_of(batch)
        contents.others, contents.on_others = OtherBatches(ids, make), note_asked


class _StandIn:
    """A teammate with other spaces, whose models give zeros."""

    model = target_model = None

    def __init__(self, codecs: Codecs, asking: Parts) -> None:
        self.observation_space, self.action_space = codecs.spaces
        self.config, self.agents = asking.config, asking.agents
        self._dist_class, self.num_outputs = distribution_for(
            codecs.actions.policy_space, asking.algorithm
        )

    def forward(self, batch: SampleBatch, model: Any = None, **options: Any) -> dict[str, Any]:
        return {DIST_INPUTS: tf.zeros([contents_of(batch).rows(), self.num_outputs])}

    def distribution(self, batch: SampleBatch, model: Any = None, next: bool = False) -> Any:
        return self._dist_class(self.forward(batch)[DIST_INPUTS])

    def __getattr__(self, name: str) -> Any:
        raise HookError(
            f"A teammate with other spaces doesn't exist yet while a policy is built, so it has no "
            f"{name}. Use its distribution, forward, model, target_model, config or spaces."
        )
