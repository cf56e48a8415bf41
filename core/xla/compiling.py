"""Turns functions of tensors into graphs, and into XLA programs where they compile."""

import contextlib
import contextvars
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError, warn
from hookrl.core.ops.context import holding
from hookrl.core.ops.devices import current_device, is_on_cpu, placed_on
from hookrl.core.ops.nests import path_name, zeros
from hookrl.core.ops.run_time import AS_INPUT, Input, run_time_number
from hookrl.core.xla.control_flow import is_part_of, results_when
from hookrl.core.xla.faster_ops import ops_rewritten
from hookrl.core.xla.programs import note_program, note_thread, served_from_cache
from hookrl.core.xla.tracing import ShortStacks, hook_named_in

_ROOM = 512  # Any more stay constants.
COMPILE_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
)
_TRACES_BEFORE_WARNING = 3
_FOR_XLA = contextvars.ContextVar("for_xla", default=False)
_ALIGNMENT = 64  # TensorFlow's kernels need it of memory that they are lent.


def new_table() -> tf.Variable:
    return tf.Variable(np.zeros(_ROOM), trainable=False)


@contextlib.contextmanager
def numbers_as_inputs(table: tf.Variable) -> Iterator[None]:
    """Enter it inside the function. Places go by order, so the graph is the same for any values."""
    whole = tf.compat.v1.get_default_graph()
    values: list[float] = []

    def as_input(value: float) -> Input | None:
        if len(values) == _ROOM or not is_part_of(tf.compat.v1.get_default_graph(), whole):
            return None
        values.append(float(value))
        place = len(values) - 1
        return table.sparse_read(place), lambda new: table.scatter_nd_update([[place]], [new])

    with holding(AS_INPUT, as_input):
        yield
    with tf.init_scope():
        table.assign(np.pad(values, (0, _ROOM - len(values))))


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
            path = itertools.dropwhile(lambda part: isinstance(part, int), changed[0])
            cause = f"{path_name('batch', tuple(path))} was {old} and is now {new}"
        warn(f"{self._name} has been traced {len(self._graphs)} times, which is slow: {cause}.")


def _as_tensor(x: Any) -> Any:
    return None if x is None else tf.convert_to_tensor(x)


def as_one_kernel(action: Callable[[], Any], specs: Any) -> Any:
    """What `action()` gives, which is a nest of tensors with those specs.

    XLA makes one kernel of a loop that touches little memory, so this is a loop of one turn.
    """
    if not (is_tracing_for_xla() and is_on_cpu()):
        return action()
    always = run_time_number(1) > 0  # XLA would unroll the loop if it knew.
    results = results_when(always, lambda: tree.flatten(action()), tree.flatten(zeros(specs)))
    return tree.unflatten_as(specs, results)


class DirectCall:
    """Write into `arrays`, then call. `function` takes their tensors and returns a list.

    This takes a third of the usual time, as it skips Python layers of TensorFlow through names that
    it does not promise. The usual call stands in wherever one is missing. `change(graph)` gives the
    graph to run.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        like: Sequence[Any],
        eager: bool,
        jit: bool = True,
        needs_xla: bool = False,
        change: Callable[[Any], Any] = _as_it_is,
    ) -> None:
        self.arrays = [_aligned(array) for array in like]
        caller_of = functools.partial(_caller_of, self.arrays, change)
        self._compiled = Compiled(function, eager, jit, needs_xla, caller_of)
        self._device = current_device()

    def __call__(self) -> Sequence[tf.Tensor]:
        if self._device is None:
            return self._call()
        with placed_on(self._device):
            return self._call()

    def _call(self) -> Sequence[tf.Tensor]:
        if type(self._compiled.run) is _Shortcut:
            note_thread()
            return self._compiled.run.execute()
        return self._compiled(*(tf.constant(array.copy()) for array in self.arrays))

    def values(self) -> list[Any]:
        """Call it, and give its results as NumPy values that must not be changed."""
        return [result._numpy() for result in self()]  # noqa: SLF001


def _caller_of(arrays: Sequence[Any], change: Callable[[Any], Any], graph: Any) -> Any:
    """The first call goes the same way as the rest, as XLA would compile once for each way."""
    graph = change(graph)
    if not is_on_cpu():
        return graph  # A GPU would keep its first copy of each array.
    try:
        return _Shortcut(graph, arrays)
    except (ImportError, AttributeError):
        return graph


class _Shortcut:
    """Runs a graph on the memory of some arrays, whatever it is called with."""

    def __init__(self, graph: Any, arrays: Sequence[Any]) -> None:
        from tensorflow.python.eager.context import context
        from tensorflow.python.eager.execute import quick_execute

        self.graph = graph  # TensorFlow forgets its name once it is freed.
        shared = [tf.experimental.dlpack.from_dlpack(x.__dlpack__()) for x in arrays]
        inputs = [*shared, *graph.captured_inputs]
        self.execute = functools.partial(
            quick_execute, graph.inference_fn.name, len(graph.outputs), inputs, None, context()
        )

    def __call__(self, *_: tf.Tensor) -> Any:
        return self.execute()


def _aligned(like: Any) -> Any:
    memory = np.zeros(like.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
