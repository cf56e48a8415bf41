"""Writes the greedy actor in a format that runs without hookrl, once it has proved the same."""

import contextlib
import re
import tempfile
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import HookRLError, did_you_mean, import_extra
from hookrl.core.batch.schema import Schema
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.ops.devices import CPU
from hookrl.core.ops.nests import zeros
from hookrl.core.ops.transforms import index_counts
from hookrl.core.ops.variables import preserved
from hookrl.core.parts.actor import Actor
from hookrl.core.parts.parts import Parts
from hookrl.core.parts.scopes import Scope
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.storage.archive import writing
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.tracing import hook_named_in

VALID = "valid"
Runner = Callable[[dict[str, Any]], dict[str, Any]]
_ROWS, _STEPS = 256, 3
# Rounding may break a tie between two actions the other way.
_AGREEMENT = 0.99
# A planner enlarges rounding. Its export may be off by so many times what a last bit changes.
_LAST_BITS = 30


def _names(root: str, paths: list[tuple[Any, ...]]) -> list[str]:
    """`obs`, or `obs_position_0`. A number tells apart keys that come out alike."""
    names: list[str] = []
    for path in paths:
        name = re.sub(r"[^a-z0-9_]", "_", "_".join(map(str, (root, *path))).lower())
        while name in names:
            name += f"_{len(names)}"
        names.append(name)
    return names


class ExportGraph:
    """Its state is kept relative to the initial state, so that an episode starts from zeros."""

    def __init__(
        self, actor: Actor, schema: Schema, codecs: Codecs, faults: Faults, timestep: int
    ) -> None:
        self._actor, self._codecs, self._faults, self._timestep = actor, codecs, faults, timestep
        # Greedy actions have no noise to remember.
        memory = actor.history.initial_memory()
        self._initial = [np.array(part) for part in tree.flatten(memory._replace(noise=[]))]
        names = _names("obs", self._codecs.observations.paths)
        self._spaces = dict(zip(names, leaf_spaces(self._codecs.observations.space), strict=True))
        read = {view.data_col if (view := schema.view_of(n)) else n for n in schema.acting_reads}
        self._trace(schema, read)
        # A central critic in the same model reads the state, and the actions don't need it.
        if unused := schema.agent_columns & self._unused_info():
            self._trace(schema, read - unused)
        self._refuse_python()

    def _trace(self, schema: Schema, read: set[str]) -> None:
        keys = [key for key in schema.info if key in read]
        self._info = dict(zip(_names("info", [(key,) for key in keys]), keys, strict=True))
        parts = {**self._spaces, **{name: schema.inputs[key] for name, key in self._info.items()}}
        if "rewards" in read:
            parts["prev_reward"] = tf.TensorSpec([])
        parts |= {f"state_{i}": part for i, part in enumerate(self._initial)}
        self.specs = [tf.TensorSpec([None, *x.shape], x.dtype, name) for name, x in parts.items()]
        self.function = tf.function(self._act, input_signature=self.specs, autograph=False)
        self.concrete = self.function.get_concrete_function()

    def _unused_info(self) -> set[str]:
        """The `info` columns on which no action or state depends."""
        outputs = zip(sorted(self.concrete.structured_outputs), self.concrete.outputs, strict=True)
        reached, waiting = set(), [tensor.op for name, tensor in outputs if name != VALID]
        while waiting:
            if (op := waiting.pop()) not in reached:
                reached.add(op)
                waiting += [tensor.op for tensor in op.inputs]
        inputs = zip(self.specs, self.concrete.inputs, strict=False)
        unused = {spec.name for spec, tensor in inputs if tensor.op not in reached}
        return {key for name, key in self._info.items() if name in unused}

    def _act(self, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given: dict[str, tf.Tensor] = {}
        checks: list[tf.Tensor] = []
        for spec, tensor in zip(self.specs, tensors, strict=True):
            given[spec.name] = _mended(tensor, self._spaces.get(spec.name), checks)
        rows = tf.shape(tensors[0])[0]
        inputs = zeros(self._actor.history.input_specs(), rows)
        specs = zip(self._spaces, tree.flatten(self._codecs.observations.specs), strict=True)
        inputs["obs"] = self._codecs.observations.nest(
            [tf.cast(given[n], s.dtype) for n, s in specs]
        )
        inputs |= {key: given[name] for name, key in self._info.items()}
        inputs["prev_rewards"] = given.get("prev_reward", inputs["prev_rewards"])
        state = [
            _shifted(tf.cast(given[f"state_{i}"], part.dtype), part)
            for i, part in enumerate(self._initial)
        ]
        state += zeros(self._actor.history.noise_specs, rows)
        timestep = tf.constant(self._timestep, tf.int64)
        self._faults.collected = checks
        try:
            decision = self._actor.act(inputs, state, Scope("act", timestep, timestep))
        finally:
            self._faults.collected = None
        # The greatest of some NaNs is an index like any other.
        scores = tree.flatten(decision.extra.get(DIST_INPUTS, []))
        checks += [~tf.math.is_nan(x) for x in scores if x.dtype.is_floating]
        actions = tree.map_structure(lambda x: _mended(x, None, checks), decision.env_actions)
        names = _names("action", self._codecs.actions.reader.paths)
        outputs = dict(zip(names, tree.flatten(self._codecs.actions.clip(actions)), strict=True))
        outputs[VALID] = _rows_that_pass(checks, rows)
        for i, part in enumerate(self._initial):
            outputs[f"state_out_{i}"] = _shifted(decision.state[i], part, back=True)
        return outputs

    def _refuse_python(self) -> None:
        graph = self.concrete.graph.as_graph_def()
        for node in [*graph.node, *(n for f in graph.library.function for n in f.node_def)]:
            if "PyFunc" in node.op:
                raise HookRLError(
                    f"{hook_named_in(node.name) or 'The model'} calls Python while acting, which "
                    "no export can do. Write it with TensorFlow ops."
                )

    def sample_inputs(self, rows: int) -> dict[str, Any]:
        """Inputs for a check, with zeros as the state. The last row is invalid where it can be."""
        rng, inputs = np.random.default_rng(0), {}
        for spec in self.specs:
            shape, space = (rows, *spec.shape[1:]), self._spaces.get(spec.name)
            if spec.name.startswith("state_"):
                values = np.zeros(shape)
            elif isinstance(space, spaces.Box):
                low, high = space.low.astype(float), space.high.astype(float)
                narrow = (low > -1e3) & (high < 1e3)
                spread = rng.uniform(np.where(narrow, low, 0), np.where(narrow, high, 0), shape)
                values = np.where(narrow, spread, np.clip(rng.normal(size=shape), low, high))
                # Half the rows at the nearest bound or integer, so that masks have zeros too.
                values[::2] = np.clip(np.round(values[::2]), low, high)
            elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                values = space.start + rng.integers(index_counts(space), size=shape)
            else:
                values = rng.integers(2, size=shape)
            inputs[spec.name] = values.astype(spec.dtype.as_numpy_dtype)
            if spec.dtype.is_floating:
                inputs[spec.name][-1] = np.nan
        return inputs


def _mended(x: tf.Tensor, space: Any, checks: list[tf.Tensor]) -> tf.Tensor:
    """With a harmless value for each that is not finite, or is no index of `space`."""
    harmless: Any
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        x, first = tf.cast(x, tf.int64), np.asarray(space.start, np.int64)
        is_bad, harmless = (x < first) | (x > first + index_counts(space) - 1), first
    elif x.dtype.is_floating:
        x = tf.cast(x, tf.float32)
        # Unless its condition is this very op, ONNX gets `where` as a product, which keeps NaN.
        is_bad, harmless = tf.math.is_nan(x - x), np.float32(0)
        if isinstance(space, spaces.Box):
            harmless = np.clip(0, space.low, space.high).astype(np.float32)
    else:
        return x
    checks.append(~is_bad)
    return tf.where(is_bad, harmless, x)


def _rows_that_pass(checks: list[tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    """A check's axis of rows is the one of unknown length. Without one, it is of all rows."""
    passes = tf.ones([rows], tf.int32)
    for check in checks:
        if check.graph is not passes.graph:
            raise HookRLError(
                "An acting hook calls policy.check inside a branch or a loop, which an export "
                "cannot report. Call it outside, with a condition that covers both cases."
            )
        known = [axis for axis, length in enumerate(check.shape or ()) if length is not None]
        has_rows = check.shape.rank == len(known) + 1
        passes *= tf.reduce_min(tf.cast(check, tf.int32), known if has_rows else None)
    return passes > 0


def _shifted(x: tf.Tensor, offset: Any, back: bool = False) -> tf.Tensor:
    if not offset.any():
        return x
    if x.dtype == tf.bool:
        return tf.not_equal(x, offset)
    return x + (-offset if back else offset)


def _saved_model(graph: ExportGraph, path: Path) -> Runner:
    module = tf.Module()
    module.kept = list(graph.concrete.variables)
    tf.saved_model.save(module, str(path), signatures={"serving_default": graph.concrete})
    loaded = tf.saved_model.load(str(path))
    return lambda inputs: loaded.signatures["serving_default"](**inputs)


def _erfc_from_erf(graph: Any, node: Any, name: str, arguments: Any) -> Any:
    """TensorFlow's gelu uses `1 − erf`, for which ONNX has no op."""
    dtype = graph.get_dtype(node.input[0])
    one = graph.make_const(f"{name}/one", np.ones((), np.float32)).output[0]
    one = graph.make_node("Cast", [one], attr={"to": dtype}).output[0]
    erf = graph.make_node("Erf", [node.input[0]]).output[0]
    node.type = "Sub"
    graph.replace_inputs(node, [one, erf])
    return node


def _onnx(graph: ExportGraph, path: Path) -> Runner:
    converter = import_extra("tf2onnx", "onnx", "An ONNX export")
    runtime = import_extra("onnxruntime", "onnx", "An ONNX export")
    converter.convert.from_function(
        graph.function,
        graph.specs,
        opset=17,
        custom_op_handlers={"Erfc": (_erfc_from_erf, [])},
        output_path=str(path),
    )
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def _litert(graph: ExportGraph, path: Path) -> Runner:
    runtime = import_extra("ai_edge_litert.interpreter", "litert", "A LiteRT export")
    # Converting the concrete function itself gives wrong numbers without a word.
    source = path.with_name("source")
    _saved_model(graph, source)
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(source)).convert())
    runner = runtime.Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return lambda inputs: runner(**inputs)


FORMATS = {"saved_model": _saved_model, "onnx": _onnx, "litert": _litert}
_SUFFIXES = {"onnx": ".onnx", "litert": ".tflite"}
_FORMAT_BY_SUFFIX = {".onnx": "onnx", ".tflite": "litert", ".litert": "litert"}
Specs = dict[str, tf.TensorSpec]


def export(parts: Parts, path: Path, format: str | None) -> Specs:
    """Returns the inputs' specs."""
    format = format or _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "saved_model")
    return _export_all({path: parts}, path, format)[path]


def export_by_name(policies: Mapping[str, Parts], folder: Path, format: str) -> dict[Path, Specs]:
    """Each under its name in a folder. Returns the inputs' specs by path."""
    paths = {}
    for name, parts in policies.items():
        # A name is the user's text, and must not lead out of the folder.
        stem = urllib.parse.quote(name, safe="").replace(".", "%2E")
        paths[folder / (stem + _SUFFIXES.get(format, ""))] = parts
    return _export_all(paths, folder, format)


def _export_all(policies: Mapping[Path, Parts], place: Path, format: str) -> dict[Path, Specs]:
    """All or none. The paths are `place`, or lie in it."""
    if format not in FORMATS:
        raise HookRLError(f"There is no export format {format!r}.{did_you_mean(format, FORMATS)}")
    for path in policies:
        if path.exists() or path.is_symlink():
            raise HookRLError(
                f"{path} exists, and is left as it is. Remove it, or choose another path."
            )
    nearest = next(each for each in (place, *place.absolute().parents) if each.is_dir())
    with (
        writing(place),
        tempfile.TemporaryDirectory(".export", ".", nearest, ignore_cleanup_errors=True) as scratch,
    ):
        drafts = {
            path: Path(scratch, str(number), "export") for number, path in enumerate(policies)
        }
        specs = {path: _write(policies[path], drafts[path], format) for path in policies}
        with contextlib.ExitStack() as undo:
            for path, draft in drafts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                undo.callback(draft.rename(path).rename, draft)
            undo.pop_all()
    return specs


def _write(parts: Parts, path: Path, format: str) -> Specs:
    graph = ExportGraph(
        parts.actor, parts.schema, parts.codecs, parts.faults, int(parts.counters.timestep)
    )
    path.parent.mkdir()
    with preserved(variables := parts.state.variables()):
        try:
            run = FORMATS[format](graph, path)
            with tf.device(CPU):  # A GPU rounds its products more coarsely than an export does.
                _check(graph, run, format, variables)
        except (HookRLError, OSError):
            raise
        except Exception as error:  # Each converter and runtime has exceptions of its own.
            raise HookRLError(
                f"The policy cannot be exported as {format}, so nothing was written. "
                f"{type(error).__name__}: {str(error)[:600]}"
            ) from error
    return {spec.name: spec for spec in graph.specs}


def nudge(rows: Any) -> Any:
    """Each number, moved by a last bit that a float32 network still sees once it is centred."""
    if rows.dtype == np.float64:
        return rows - 2.0**-23 * (rows - np.nanmedian(rows, 0))
    return np.nextafter(rows, 0 * rows)


def _agrees(wanted: Any, got: Any, nudged: Any) -> bool:
    """`nudged` is what the policy gives if the last bit of each input is changed."""
    is_whole = wanted.dtype.kind in "iu"
    wanted, got, nudged = np.array([wanted, got, nudged], float)
    share = np.isclose(got, wanted, rtol=1e-3, atol=1e-4).mean()
    if is_whole:
        return bool(share >= _AGREEMENT)
    is_rounding = np.abs(got - wanted).sum() <= _LAST_BITS * np.abs(nudged - wanted).sum()
    return bool(share == 1 or (share > 0.5 and is_rounding))


def _check(graph: ExportGraph, run: Runner, format: str, variables: Any) -> None:
    def of_policy(inputs: dict[str, Any]) -> Any:
        return graph.concrete(*(tf.constant(inputs[spec.name]) for spec in graph.specs))

    inputs = graph.sample_inputs(_ROWS)
    for _ in range(_STEPS):
        floats = {n: nudge(x) for n, x in inputs.items() if x.dtype.kind == "f"}
        with preserved(variables):  # Acting may change some, and the export's must keep in step.
            nudged = of_policy(inputs | floats)
        expected, actual = of_policy(inputs), run(inputs)
        valid = expected[VALID].numpy()
        for name in expected:
            # Runtimes differ in what they make of NaN.
            rows = valid if name != VALID and valid.any() else slice(None)
            given = [np.asarray(each[name]) for each in (expected, actual, nudged)]
            if given[0].shape != given[1].shape or not _agrees(*(x[rows] for x in given)):
                raise HookRLError(
                    f"The {format} export's {name} differs from the policy's. Nothing was written."
                )
        inputs = {name: np.roll(value, 1, 0) for name, value in inputs.items()}
        inputs |= {
            n.replace("_out", ""): x.numpy() for n, x in expected.items() if n.startswith("state_")
        }
