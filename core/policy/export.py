"""Writes the greedy actor in a format that runs without hookrl, once it has proved the same."""

import contextlib
import tempfile
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.agent.parts import Agent
from hookrl.core.base.archive import writing
from hookrl.core.base.errors import HookRLError, did_you_mean, import_extra
from hookrl.core.ops.devices import CPU
from hookrl.core.ops.values import preserved
from hookrl.core.policy.export_graph import VALID, ExportGraph

Runner = Callable[[dict[str, Any]], dict[str, Any]]
_ROWS, _STEPS = 256, 3
# Rounding may break a tie between two actions the other way.
_AGREEMENT = 0.99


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


def export(agent: Agent, path: Path, format: str | None) -> Specs:
    """Returns the inputs' specs."""
    format = format or _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "saved_model")
    return _export_all({path: agent}, path, format)[path]


def export_by_name(agents: Mapping[str, Agent], folder: Path, format: str) -> dict[Path, Specs]:
    """Each under its name in a folder. Returns the inputs' specs by path."""
    paths = {}
    for name, agent in agents.items():
        # A name is the user's text, and must not lead out of the folder.
        stem = urllib.parse.quote(name, safe="").replace(".", "%2E")
        paths[folder / (stem + _SUFFIXES.get(format, ""))] = agent
    return _export_all(paths, folder, format)


def _export_all(agents: Mapping[Path, Agent], place: Path, format: str) -> dict[Path, Specs]:
    """All or none. The paths are `place`, or lie in it."""
    if format not in FORMATS:
        raise HookRLError(f"There is no export format {format!r}.{did_you_mean(format, FORMATS)}")
    for path in agents:
        if path.exists() or path.is_symlink():
            raise HookRLError(
                f"{path} exists, and is left as it is. Remove it, or choose another path."
            )
    nearest = next(each for each in (place, *place.absolute().parents) if each.is_dir())
    with (
        writing(place),
        tempfile.TemporaryDirectory(".export", ".", nearest, ignore_cleanup_errors=True) as scratch,
    ):
        drafts = {path: Path(scratch, str(number), "export") for number, path in enumerate(agents)}
        specs = {path: _write(agents[path], drafts[path], format) for path in agents}
        with contextlib.ExitStack() as undo:
            for path, draft in drafts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                undo.callback(draft.rename(path).rename, draft)
            undo.pop_all()
    return specs


def _write(agent: Agent, path: Path, format: str) -> Specs:
    graph = ExportGraph(
        agent.actor, agent.schema, agent.codecs, agent.faults, int(agent.counters.timestep)
    )
    path.parent.mkdir()
    with preserved(agent.state.variables()):
        try:
            run = FORMATS[format](graph, path)
            with tf.device(CPU):  # A GPU rounds its products more coarsely than an export does.
                _check(graph, run, format)
        except (HookRLError, OSError):
            raise
        except Exception as error:  # Each converter and runtime has exceptions of its own.
            raise HookRLError(
                f"The policy cannot be exported as {format}, so nothing was written. "
                f"{type(error).__name__}: {str(error)[:600]}"
            ) from error
    return {spec.name: spec for spec in graph.specs}


def _check(graph: ExportGraph, run: Runner, format: str) -> None:
    inputs = graph.sample_inputs(_ROWS)
    for _ in range(_STEPS):
        expected = graph.concrete(*(tf.constant(inputs[spec.name]) for spec in graph.specs))
        actual = run(inputs)
        valid = expected[VALID].numpy()
        for name, value in expected.items():
            wanted, got = np.asarray(value, float), np.asarray(actual[name], float)
            same = wanted.shape == got.shape and np.isclose(got, wanted, rtol=1e-3, atol=1e-4)
            if wanted.shape == got.shape and name != VALID and valid.any():
                same = np.asarray(same)[valid]  # Runtimes differ in what they make of NaN.
            needed = _AGREEMENT if value.dtype.is_integer else 1
            if np.mean(same) < needed:
                raise HookRLError(
                    f"The {format} export's {name} differs from the policy's. Nothing was written."
                )
        inputs = {name: np.roll(value, 1, 0) for name, value in inputs.items()}
        inputs |= {
            n.replace("_out", ""): x.numpy() for n, x in expected.items() if n.startswith("state_")
        }
