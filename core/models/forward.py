"""Calls a model on a batch: gathers its inputs, and unrolls it if it is recurrent."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError
from hookrl.core.batch.sample_batch import INSIDE, Contents, SampleBatch, contents_of
from hookrl.core.batch.schema import ViewRequirement
from hookrl.core.models.catalog import DIST_INPUTS, CatalogModel, column_specs
from hookrl.core.models.encoder import LeafEncoder
from hookrl.core.models.units import standardizing_layers
from hookrl.core.ops.nests import reshape_head, swap_head, where_rows
from hookrl.core.ops.transforms import dimensions
from hookrl.core.xla.compiling import is_tracing_for_xla
from hookrl.core.xla.passes import SharedPasses
from hookrl.core.xla.recurrence import states_before

# The models that start from whole numbers or bools, as in `[0, 0]`, and go on with floats.
_WITH_FLOAT_STATE: "weakref.WeakSet[Any]" = weakref.WeakSet()


def initial_state(model: Any) -> list[tf.Tensor]:
    """A recurrent model's state at an episode's start, without a batch axis; else empty."""
    given = model.get_initial_state() if hasattr(model, "get_initial_state") else []
    return [
        tf.cast(part, tf.float32) if part.dtype.is_floating or model in _WITH_FLOAT_STATE else part
        for part in map(tf.convert_to_tensor, given)
    ]


def first_pass(model: Any, zero_batch: Callable[[], SampleBatch]) -> dict[str, Any]:
    """`run_model`, to build a model and to settle the dtypes of its state."""
    if all(part.dtype.is_floating for part in initial_state(model)):
        return run_model(model, zero_batch(), False)
    try:
        return run_model(model, zero_batch(), False)
    except Exception as error:  # TensorFlow has many errors for operands of two dtypes.
        _WITH_FLOAT_STATE.add(model)
        try:
            return run_model(model, zero_batch(), False)
        except Exception:
            _WITH_FLOAT_STATE.discard(model)
            raise error from None


def model_inputs(model: Any, read: Callable[[str], Any]) -> Any:
    """The observation, or a dict of it and the other columns that the model asks for."""
    views = getattr(model, "view_requirements", None) or {}
    columns = {name: name for name in ("obs", *views, *column_specs(model))}
    # A critic values the actions that a hook has put in the batch, whatever it calls them.
    columns |= {name: "actions" for name in views if views[name] == ViewRequirement("actions")}
    if not (views or column_specs(model)):
        return read("obs")
    return {name: read(column) for name, column in columns.items()}


def _inputs_of(model: Any, contents: Contents) -> Any:
    """`model_inputs`, in which the zeros beyond an episode's ends stay zeros once standardised."""
    inputs = model_inputs(model, contents.read)
    for name, view in (getattr(model, "view_requirements", None) or {}).items():
        inside = contents.columns.get(name + INSIDE) if view.data_col == "obs" else None
        if inside is not None and (layers := standardizing_layers(model, "obs")):
            is_own = hasattr(layers[0], "is_own_model")
            inputs[name] = layers[0].column_statistics.padded(inputs[name], inside, is_own)
    return inputs


def run_model(
    model: Any,
    batch: SampleBatch,
    training: bool,
    after_encode: Callable[[], None] = lambda: None,
    in_order: SharedPasses | None = None,
) -> dict[str, Any]:
    """The model's outputs by name, one row for each of the batch's, and its `state_out`.

    `in_order` is given where the rows mostly follow each other, and no gradient is taken.
    """
    inputs, state = _inputs_of(model, contents_of(batch)), []
    previous, features, earlier = contents_of(batch).previous, None, None
    if in_order and is_tracing_for_xla() and _encodes_images(model):
        steps = previous or contents_of(batch)
        given, key = _inputs_of(model, steps), tree.flatten(model_inputs(model, steps.read))
        earlier = in_order.get(model, [model.towers, *key], training, lambda: model.encode(given))
        features = _encode_next(model, inputs, given, earlier) if previous else earlier
    if initial_state(model):
        features = features or _one_call()(run=lambda: _encode(model, inputs, training))
        after_encode()
        before, unrolled = _states_of(model, batch, earlier if previous else features, training)
        if unrolled and unrolled.outputs:
            remembered = {**features, "features": unrolled.outputs}
            outputs, state = model(remembered, unrolled.after, training=training, is_encoded=True)
        else:
            outputs, state = model(features, before, training=training)
        _check_dtypes(model, before, _full_precision(list(state)))
    elif features:
        outputs = model(features, training=training, is_encoded=True)
    else:
        outputs = model(inputs, training=training)
    return _named(model, outputs, state)


def run_together(
    model: Any, batches: Sequence[SampleBatch], training: bool, after_encode: Callable[[], None]
) -> dict[str, Any]:
    """`run_model` for the rows of several batches, one after another, in one pass."""

    def joined(parts: Iterable[Any]) -> Any:
        return tree.map_structure(lambda *leaves: tf.concat(leaves, 0), *parts)

    inputs = joined(_inputs_of(model, contents_of(each)) for each in batches)
    if not initial_state(model):
        return _named(model, model(inputs, training=training), [])
    features = _one_call()(run=lambda: _encode(model, inputs, training))
    after_encode()
    before = joined(_states_of(model, each, None, False)[0] for each in batches)
    return _named(model, *model(features, before, training=training))


def _named(model: Any, outputs: Any, state: Any) -> dict[str, Any]:
    if not (isinstance(outputs, Mapping) or tf.is_tensor(outputs)):
        raise HookError(
            f"The model {type(model).__name__} must return a tensor or a dict of them, not "
            f"{type(outputs).__name__}. A recurrent model needs a method get_initial_state."
        )
    named = outputs if isinstance(outputs, Mapping) else {DIST_INPUTS: outputs}
    return {**_full_precision(dict(named)), "state_out": _full_precision(list(state))}


def _check_dtypes(model: Any, before: list[Any], after: list[Any]) -> None:
    given, returned = ([part.dtype.name for part in tree.flatten(x)] for x in (before, after))
    if given != returned:
        raise HookError(
            f"The model {type(model).__name__} gets a state of {given}, as its get_initial_state "
            f"says, and returns one of {returned}. Return the same parts in the same dtypes."
        )


def run_encoder(model: Any, batch: SampleBatch, training: bool) -> Any:
    """What a catalog model's encoder gives, or the method `encode` of a user's model."""
    inputs = _inputs_of(model, contents_of(batch))
    if isinstance(model, CatalogModel):
        return _full_precision(model.features(inputs, training))
    if not hasattr(model, "encode"):
        raise HookError(
            f"policy.features needs a model from policy.build_model, or one with a method "
            f"encode(inputs, training), and {type(model).__name__} is neither."
        )
    return _full_precision(model.encode(inputs, training=training))


def _full_precision(outputs: Any) -> Any:
    """Under mixed precision a model gives half floats, and losses and stores take float32."""

    def widen(x: Any) -> Any:
        is_half = tf.is_tensor(x) and x.dtype in (tf.float16, tf.bfloat16)
        return tf.cast(x, tf.float32) if is_half else x

    return tree.map_structure(widen, outputs)


class _OneCall(keras.layers.Layer):
    """Keras drops a layer's `add_loss` terms whenever it is called outside any other layer."""

    def call(self, run: Callable[[], Any]) -> Any:
        return run()


@functools.cache
def _one_call() -> _OneCall:
    # It begins the paths of the weights, and a SavedModel refuses one that begins with `_`.
    return _OneCall(name="encoding")


def _encode(model: Any, inputs: Any, training: bool) -> Any:
    """The part of a recurrent model that needs no state runs on all steps at once."""
    return model.encode(inputs, training=training) if hasattr(model, "encode") else inputs


def _encodes_images(model: Any) -> bool:
    """With hookrl's own layers, in which each row's features depend on that row alone."""
    encoders = [tower.encoder for tower in model.towers] if isinstance(model, CatalogModel) else []
    return bool(encoders) and all(isinstance(x, LeafEncoder) and x.has_images for x in encoders)


def _encode_next(model: CatalogModel, inputs: Any, earlier: Any, encoded: Any) -> Any:
    """`model.encode(inputs)`. A row that equals the next of `earlier` is `encoded` already."""
    rows = tree.flatten(inputs)[0].shape[0]
    if rows is None:
        return model.encode(inputs)
    same = tf.ones([rows - 1], tf.bool)
    for own, other in zip(tree.flatten(inputs), tree.flatten(earlier), strict=True):
        same &= tf.reduce_all(own[:-1] == other[1:], list(range(1, own.shape.rank)))
    is_new, size = tf.cast(tf.concat([~same, [True]], 0), tf.int32), math.ceil(rows / 32)
    order = tf.pad(tf.argsort(-is_new), [(0, size)])

    def mend(done: tf.Tensor, *features: tf.Tensor) -> list[tf.Tensor]:
        chosen = tf.gather(order, done + tf.range(size))
        new = tree.flatten(model.encode(tree.map_structure(lambda x: tf.gather(x, chosen), inputs)))
        put = functools.partial(tf.tensor_scatter_nd_update, indices=chosen[:, None])
        return [done + size, *(put(x, updates=y) for x, y in zip(features, new, strict=True))]

    known, count = [tf.roll(x, -1, 0) for x in tree.flatten(encoded)], tf.reduce_sum(is_new)
    mended = tf.while_loop(lambda done, *_: done < count, mend, [0, *known])[1:]
    return tree.unflatten_as(encoded, mended)


class _Unrolled(NamedTuple):
    """The states around each step, and what the memories of a catalog model give at it."""

    before: list[Any]
    after: list[Any]
    outputs: list[Any]


def _states_of(model: Any, batch: SampleBatch, features: Any, training: bool) -> Any:
    """The recurrent state that goes into each row, and the rows' `_Unrolled` if it is known.

    For next observations, `features` are those of the steps that led to them, or `None`.
    """
    previous = contents_of(batch).previous
    steps = previous or contents_of(batch)
    length = steps.sequence_length
    if is_afresh := getattr(model, "starts_afresh", False):
        count = contents_of(batch).rows() // length
        state = [tf.repeat(part[None], count, 0) for part in initial_state(model)]
    else:
        state = list(steps.read("state_in"))
    if "t" not in steps.columns:
        return state, None
    sequences, first, earlier = dimensions(state[0])[0], state, []
    if "burn_in" in steps.columns:
        earlier = [_context(model, steps.columns["burn_in"])]
        state = [tf.stop_gradient(x[:, -1]) for x in _unroll(model, earlier[0], state, False).after]
    if features is None:
        features = _encode(model, _inputs_of(model, steps), False)
    timeline = reshape_head((features, steps.read("t")), 1, [sequences, length])
    if previous is None:
        rows = reshape_head(_unroll(model, timeline, state, training), 2, [sequences * length])
        return rows.before, rows
    # A next observation follows the last of its n steps, which may lie beyond the sequence.
    if "lookahead" in steps.columns:
        timeline = _in_turn(timeline, _context(model, steps.columns["lookahead"]))
    after = _unroll(model, timeline, state, False).after
    if is_afresh and isinstance(length, int):
        beyond = timeline[1].shape[1] + 1 - length
        after = _with_known_lengths(model, _in_turn(*earlier, timeline), first, after, beyond)
    if "lookahead" in steps.columns:
        last = tf.range(length) + tf.reshape(steps.read("n_steps"), [sequences, length]) - 1
        after = [tf.gather(part, tf.maximum(last, 0), batch_dims=1) for part in after]
    after = list(reshape_head(after, 2, [sequences * length]))
    if "n_steps" not in steps.columns:
        return after, None
    # A row of no steps leads to the first observation of an agent that joins a game.
    fresh = [part[None] for part in initial_state(model)]
    return list(where_rows(steps.columns["n_steps"] == 0, fresh, after)), None


def _in_turn(*timelines: Any) -> Any:
    return tree.map_structure(lambda *parts: tf.concat(parts, 1), *timelines)


def _with_known_lengths(model: Any, timeline: Any, first: Any, after: Any, beyond: int) -> Any:
    """`after`, whose last `beyond` states are from a memory that began as many steps later.

    A critic never learns from a memory as long as theirs. Its targets would all rest on those
    untaught values, so that it would look no further ahead than to the end of a sequence.
    """
    if not (count := min(beyond, timeline[1].shape[1] - beyond)):
        return after
    later = tree.map_structure(lambda x: x[:, beyond:], timeline)
    pairs = zip(after, _unroll(model, later, first, False).after, strict=True)
    return [tf.concat([own[:, :-count], shorter[:, -count:]], 1) for own, shorter in pairs]


def _context(model: Any, columns: dict[str, Any]) -> tuple[Any, tf.Tensor]:
    sequences, length = dimensions(columns["t"])
    rows = reshape_head(_inputs_of(model, Contents(columns)), 2, [sequences * length])
    return reshape_head(_encode(model, rows, False), 1, [sequences, length]), columns["t"]


def _unroll(model: Any, timeline: Any, state: list[Any], training: bool) -> _Unrolled:
    """Over a `[sequence, time]` pair of features and `t`."""
    if isinstance(model, CatalogModel) and model.compute_dtype == "float32":
        features, t = swap_head(timeline)
        outputs, after = model.unroll(features, state, t == 0)
        return _Unrolled(*swap_head((states_before(state, after, t == 0), after, outputs)))
    fresh = [part[None] for part in initial_state(model)]

    def step(carried: Any, now: Any) -> Any:
        before = where_rows(now[1] == 0, fresh, list(carried[1]))
        return before, _full_precision(list(model(now[0], before, training=training)[1]))

    before, after = swap_head(tf.scan(step, swap_head(timeline), initializer=(state, state)))
    return _Unrolled(before, after, [])
