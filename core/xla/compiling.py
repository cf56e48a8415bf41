"""Turns functions of tensors into graphs, and into XLA programs where they compile."""

import contextlib
import contextvars
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError, warn
from hookrl.core.ops.context import holding
from hookrl.core.ops.devices import current_device, is_on_cpu, placed_on
from hookrl.core.ops.nests import path_name
from hookrl.core.xla.faster_ops.rewriting import ops_rewritten
from hookrl.core.xla.hook_names import hook_named_in
from hookrl.core.xla.number_inputs import new_table, numbers_as_inputs
from hookrl.core.xla.programs.cache import served_from_cache
from hookrl.core.xla.programs.freeing import note_program, note_thread
from hookrl.core.xla.short_stacks import ShortStacks

COMPILE_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
)
_TRACES_BEFORE_WARNING = 3
_FOR_XLA = contextvars.ContextVar("for_xla", default=False)


def why_not_compiled(error: Exception) -> str:
    """One line on a failed XLA compilation that names the hook and the op."""
    text = str(error)
    op = re.search(r"No registered '(\w+)' OpKernel|device XLA_\w+: (\w+)", text)
    what = f"the op {op[1] or op[2]}" if op else "an op"
    return f"XLA cannot compile {what} in {hook_named_in(text) or 'the graph'}"


def _as_it_is(graph: Any) -> Any:
    return graph


class Compiled:
    """A function that is traced at its first call, and always takes tensors like those.

    With `jit`, XLA compiles it if it can. If not, it runs as a plain graph unless it `needs_xla`.
    `caller_of(graph)` gives what to call in the graph's place.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        eager: bool,
        jit: bool,
        needs_xla: bool = False,
        caller_of: Callable[[Any], Any] = _as_it_is,
    ) -> None:
        self._caller_of = caller_of
        self._function, self._jit, self._needs_xla = function, jit, needs_xla
        self.run: Callable[..., Any] | None = function if eager else None

    def __call__(self, *arguments: Any) -> Any:
        note_thread()
        if self.run is None and self._jit:
            try:
                self.run, result = compile_by_running(self._function, arguments, self._caller_of)
                return result
            except COMPILE_ERRORS:  # Compiling comes before running, so nothing has happened yet.
                if self._needs_xla:
                    raise
        if self.run is None:
            self.run = self._caller_of(trace(self._function, arguments))
        return self.run(*arguments)


def compile_by_running(
    function: Callable[..., Any], arguments: Any, caller_of: Callable[[Any], Any] = _as_it_is
) -> tuple[Any, Any]:
    """A function's XLA program, and the result of its first call."""
    table, rewriting = new_table(), ops_rewritten if is_on_cpu() else contextlib.nullcontext

    def for_xla(*given: Any) -> Any:
        with numbers_as_inputs(table), rewriting():
            return function(*given)

    program = trace(for_xla, arguments, jit=True)
    program.number_table = table  # A graph holds its variables only weakly.
    note_program(program)
    note_thread()
    run = caller_of(program)
    with served_from_cache(program):
        return run, run(*arguments)


def trace(function: Callable[..., Any], arguments: Any, jit: bool = False) -> Any:
    """The graph of a function for some tensors or specs."""
    traced = tf.function(lambda *given: function(*given), autograph=False, jit_compile=jit)
    with holding(_FOR_XLA, jit), ShortStacks():
        return traced.get_concrete_function(*arguments)


def is_tracing_for_xla() -> bool:
    return _FOR_XLA.get()


class BatchFunction:
    """A function of a user's batch, traced once for all batch sizes if the hooks allow it."""

    def __init__(self, name: str, function: Callable[..., Any], eager: bool) -> None:
        self._name, self._function, self._eager = name, function, eager
        self._any_size, self._device = True, current_device()
        self._graphs: dict[Any, Any] = {}

    def __call__(self, columns: Any, *constants: Any) -> Any:
        with placed_on(self._device):
            return self._call(tree.map_structure(_as_tensor, columns), *constants)

    def _call(self, columns: Any, *constants: Any) -> Any:
        if self._eager:
            return self._function(columns, *constants)
        specs = tree.map_structure(self._spec, columns)
        key = (tuple(tree.flatten_with_path(specs)), constants)
        if key not in self._graphs:
            try:
                self._graphs[key] = trace(lambda x: self._function(x, *constants), [specs])
            except HookError:
                if not self._any_size:
                    raise
                # A hook may need the batch's size as a Python number.
                self._any_size = False
                try:
                    return self._call(columns, *constants)
                except Exception:
                    self._any_size = True
                    raise
            self._warn_of_retracing()
        return self._graphs[key](columns)

    def _spec(self, x: Any) -> tf.TensorSpec | None:
        if x is None:
            return None
        any_size = self._any_size and x.shape.rank
        return tf.TensorSpec([None, *x.shape[1:]] if any_size else x.shape, x.dtype)

    def _warn_of_retracing(self) -> None:
        if len(self._graphs) != _TRACES_BEFORE_WARNING + 1:
            return
        before, now = (dict(leaves) for leaves, _ in list(self._graphs)[-2:])
        changed = [path for path in {**before, **now} if before.get(path) != now.get(path)]
        cause = "an argument changed"
        if changed:
            old, new = (leaves.get(changed[0], "missing") for leaves in (before, now))
            cause = f"{path_name('batch', changed[0])} was {old} and is now {new}"
        warn(f"{self._name} has been traced {len(self._graphs)} times, which is slow: {cause}.")


def _as_tensor(x: Any) -> Any:
    return None if x is None else tf.convert_to_tensor(x)
