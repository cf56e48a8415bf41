"""Watches hooks while they are traced: where their ops come from, and what those write or draw."""

import contextlib
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks, random_seed
from tensorflow.python.util.tf_stack import StackTraceFilter

Place = tuple[str, int]
_SCOPE_PATTERN = re.compile(r"hook\.([A-Za-z0-9_.]+?)\.end")
# Not tensorflow.python.framework.ops, which makes every op: an empty stack crashes the compiler.
_LEFT_OUT = (
    "concurrent.futures",
    "contextlib",
    "hookrl._cli",
    "hookrl._experiments",
    "hookrl.core.",
    "keras.src.backend.tensorflow.",
    "keras.src.layers.layer",
    "keras.src.ops.operation",
    "keras.src.utils.traceback_utils",
    "multiprocessing",
    "pluggy.",
    "tensorflow.python.eager.",
    "tensorflow.python.framework.func_graph",
    "tensorflow.python.framework.op_def_library",
    "tensorflow.python.ops.",
    "tensorflow.python.util.",
    "tree",
)
_WRITES = (
    "AssignVariableOp",
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatter",
    "ResourceStridedSliceAssign",
    "ResourceApply",
    "RngReadAndSkip",
)


class Rewritten:
    """A function or bound method after AutoGraph. Making it fails if its source can't be read."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._converted = tf.autograph.to_graph(getattr(function, "__func__", function))
        self._bound = [function.__self__] if inspect.ismethod(function) else []

    def __call__(self, *arguments: Any) -> Any:
        return self._converted(*self._bound, *arguments)

    def origins(self) -> dict[Place, Place]:
        """For each file and line of the rewrite, those that it was made from."""
        return {
            (place.filename, place.lineno): (origin.loc.filename, origin.loc.lineno)
            for place, origin in getattr(self._converted, "ag_source_map", {}).items()
        }


def hook_named_in(text: str) -> str | None:
    """The innermost hook whose name scope appears in the name of a node, in an error's text."""
    lines = [found for line in text.splitlines() if (found := _SCOPE_PATTERN.findall(line))]
    return str(lines[0][-1]) if lines else None


def ops_of_hook(label: str) -> Any:
    """A name scope to trace a hook in."""
    name = re.sub(r"[^A-Za-z0-9_.]", "_", label)
    return tf.name_scope(f"hook.{name}.end")


class ShortStacks(StackTraceFilter):
    """Enter it while tracing, to keep libraries out of the Python stack that each op records.

    XLA copies those stacks and never frees them, which costs 14 MB for a small DQN. The lines of
    hooks and models stay, for TensorFlow's errors.
    """

    def get_filtered_filenames(self) -> frozenset[str]:
        return _files()


@functools.cache
def _files() -> frozenset[str]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_LEFT_OUT)]
    return frozenset(vars(module).get("__file__") or "" for module in modules if module)


@contextlib.contextmanager
def watching_ops(on_write: Callable[[Any], None], on_draw: Callable[[], None]) -> Iterator[None]:
    """`on_write` gets the variable's handle. Ops count whether they are traced or run."""

    def watch(kind: str | bytes, inputs: Any, attributes: Any, *_: Any, **__: Any) -> None:
        if tf.compat.as_str(kind).startswith(_WRITES):
            on_write(_uncaptured(inputs[0]))
        elif "seed2" in (attributes or ())[::2]:  # Only the stateful random ops have it.
            on_draw()

    op_callbacks.add_op_callback(watch)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(watch)


def _uncaptured(handle: Any) -> Any:
    for outer, inner in handle.graph.captures if tf.is_symbolic_tensor(handle) else ():
        if inner is handle:
            return _uncaptured(outer)
    return handle


@contextlib.contextmanager
def seeded_draws(seed: int | None) -> Iterator[None]:
    """Seeds `tf.random`, unless the user has. That empties caches, so it waits for a draw."""
    get_seed = random_seed.get_seed

    def seeding(op_seed: int | None) -> Any:
        if op_seed is None and context.global_seed() is None:
            tf.random.set_seed(seed)
            stack.callback(tf.random.set_seed, None)
        return get_seed(op_seed)

    with contextlib.ExitStack() as stack, mock.patch.object(random_seed, "get_seed", seeding):
        yield


def digest_of(graph: Any) -> bytes | None:
    """Of a graph's kinds of op and its numbers. `None` if it may call Python, which it cannot see.

    Names are left out, as they count up in a process.
    """
    definition, digests = graph.as_graph_def(), []
    for nodes in [definition.node, *(each.node_def for each in definition.library.function)]:
        if any("PyFunc" in node.op for node in nodes):
            return None
        values = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
        parts = [x.SerializeToString() for x in values if x.dtype != tf.string.as_datatype_enum]
        digests.append(hashlib.sha256(b"".join([*parts, *(x.op.encode() for x in nodes)])).digest())
    captured = [x.numpy().tobytes() for x in graph.external_captures if x.dtype != tf.resource]
    return hashlib.sha256(b"".join([*sorted(digests), *captured])).digest()


@contextlib.contextmanager
def outside_the_graph() -> Iterator[None]:
    """Run eagerly in the middle of a traced hook, and make variables, which the hook may not."""
    with tf.init_scope():
        graph = tf.compat.v1.get_default_graph()
        creators, graph._variable_creator_stack = graph._variable_creator_stack, []  # noqa: SLF001
        try:
            yield
        finally:
            graph._variable_creator_stack = creators  # noqa: SLF001
