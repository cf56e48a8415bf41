"""Lets a traced hook call NumPy code: directly, as an op of a graph, or from inside XLA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, HookError
from hookrl.core.ops.transforms import dimensions
from hookrl.core.xla.callbacks.availability import why_no_callback
from hookrl.core.xla.callbacks.callback import Callback
from hookrl.core.xla.compiling import is_tracing_for_xla
from hookrl.core.xla.faults import Faults

_FAILED = "A function that policy.call_python called has failed."


class PythonCalls:
    """An exception of the function stops training like a failed check, and is then raised.

    Attributes:
        is_dry: whether to give zeros and call nothing, as in the dummy pass.
    """

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self.is_dry = False
        self._callbacks: list[Callback] = []  # XLA has only their addresses.

    def __call__(self, function: Callable[..., Any], arguments: Sequence[Any], specs: Any) -> Any:
        inputs = [tf.convert_to_tensor(leaf) for leaf in tree.flatten(arguments)]
        wanted = tree.flatten(specs)
        if not (wanted and all(isinstance(spec, tf.TensorSpec) for spec in wanted)):
            raise HookError(f"result_specs must be a tf.TensorSpec or a nest of them: {specs!r}.")
        shapes = [_shape(spec, inputs) for spec in wanted]
        if self.is_dry:
            return tree.unflatten_as(
                specs, [tf.zeros(x, s.dtype) for x, s in zip(shapes, wanted, strict=True)]
            )
        # Only the structure is kept, and no tensor.
        guarded = functools.partial(
            self._guarded, function, tree.map_structure(lambda _: None, arguments), specs
        )
        is_static = all(x.shape.is_fully_defined() for x in inputs)
        if is_static and is_tracing_for_xla() and why_no_callback() is None:
            *results, fine = self._from_xla(guarded, inputs, shapes, wanted)
        else:
            dtypes = [*(spec.dtype for spec in wanted), tf.bool]
            *results, fine = tf.numpy_function(guarded, inputs, dtypes)
            results = [tf.reshape(x, shape) for x, shape in zip(results, shapes, strict=True)]
        self._faults.check(tf.reshape(fine, []), _FAILED)
        return tree.unflatten_as(specs, [tf.stop_gradient(result) for result in results])

    def _guarded(self, function: Any, structure: Any, specs: Any, *arrays: Any) -> list[Any]:
        """The leaves of the function's result, or zeros if it failed; and whether it didn't."""
        wanted = tree.flatten(specs)
        results = [np.zeros(_shape(spec, arrays), spec.dtype.as_numpy_dtype) for spec in wanted]
        try:
            given = function(*tree.unflatten_as(structure, [np.array(x) for x in arrays]))
            for result, leaf in zip(results, tree.flatten_up_to(specs, given), strict=True):
                if np.shape(leaf) != result.shape:
                    raise DataError(
                        f"A function that policy.call_python called gave the shape "
                        f"{np.shape(leaf)}, and its spec asks for {result.shape}."
                    )
                result[...] = leaf
        except BaseException as error:  # Raised again once the program has stopped.
            self._faults.cause = self._faults.cause or error
            return [*results, np.array(False)]
        return [*results, np.array(True)]

    def _from_xla(
        self, guarded: Any, inputs: list[Any], shapes: list[Any], wanted: list[Any]
    ) -> list[Any]:
        given = [np.zeros(x.shape, x.dtype.as_numpy_dtype) for x in inputs]
        results = [np.zeros(x, s.dtype.as_numpy_dtype) for x, s in zip(shapes, wanted, strict=True)]
        results.append(np.array(True))

        def call() -> None:
            for result, value in zip(results, guarded(*given), strict=True):
                result[...] = value

        self._callbacks.append(Callback(call, given, results))
        return self._callbacks[-1]([tf.stop_gradient(x) for x in inputs])


def _shape(spec: tf.TensorSpec, inputs: Sequence[Any]) -> list[Any]:
    """`None` as the first size stands for the rows of the first argument."""
    shape = spec.shape.as_list()
    if shape and shape[0] is None and inputs and len(inputs[0].shape):
        shape[0] = dimensions(inputs[0])[0] if tf.is_tensor(inputs[0]) else len(inputs[0])
    if any(size is None for size in shape):
        raise HookError(f"Only the rows of a result of call_python may be None: {spec}.")
    return shape
