"""Lets an XLA program call Python. `self_test` proves before use that this build allows it."""

import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.xla.callbacks.registration import register

_POINTERS = ctypes.POINTER(ctypes.c_void_p)
# void(void* out, void** ins, const char* opaque, size_t length, void* status)
_Target = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _POINTERS)
# Indexed by address.
_ALL_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
_numbers = itertools.count()
_pinned_threads: set[int] = set()


class Callback:
    """An op that fills the arrays `inputs`, calls `function()`, and returns `outputs`.

    `function` must not raise, as ctypes would swallow the exception. XLA keeps and orders the
    calls only by their data: use a result, and let an operand depend on the call before.
    """

    def __init__(
        self, function: Callable[[], None], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self._name = f"hookrl_callback_{next(_numbers)}"
        self._arrays = inputs, outputs
        reads = [(i, _bytes_of(array), array.nbytes) for i, array in enumerate(inputs)]
        writes = [(i, _bytes_of(array), array.nbytes) for i, array in enumerate(outputs)]
        memory, thread_id = _ALL_MEMORY, threading.get_ident
        table_bytes = len(writes) * ctypes.sizeof(ctypes.c_void_p)

        # Slices of a view copy without the cost of a call through ctypes.
        def target(out: int, ins: Any) -> None:
            if thread_id() not in _pinned_threads:
                _pin_thread()
            for i, own, size in reads:
                address = ins[i]
                own[:] = memory[address : address + size]
            function()
            results = [out] if len(writes) == 1 else memory[out : out + table_bytes].cast("P")
            for i, own, size in writes:
                address = results[i]
                memory[address : address + size] = own

        self._target = _Target(target)
        register(self._name, self._target)

    def __call__(self, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        from tensorflow.compiler.tf2xla.python import xla

        specs = [tf.TensorSpec(array.shape, array.dtype) for array in self._arrays[1]]
        return list(xla.custom_call_v2(self._name, operands, specs, has_side_effect=True))


def _bytes_of(array: Any) -> memoryview:
    return _ALL_MEMORY[array.ctypes.data : array.ctypes.data + array.nbytes]


def _pin_thread() -> None:
    """Keep this thread's Python state, which ctypes would build and free at every call."""
    _pinned_threads.add(threading.get_ident())
    ctypes.pythonapi.PyGILState_Ensure()


def self_test() -> str | None:
    """Why the callback doesn't work, if it doesn't. A wrong guess about C++ would crash it."""
    given, doubled, halved = np.zeros(2, np.int32), np.zeros(2, np.int32), np.zeros(2, np.float32)

    def answer() -> None:
        doubled[:], halved[:] = given * 2, given / 2

    try:
        one = Callback(answer, [given], [doubled])
        two = Callback(answer, [given], [doubled, halved])
        test = tf.function(lambda x: two(one([x])), autograph=False, jit_compile=True)
        with tf.device("CPU:0"):
            results = [result.numpy().tolist() for result in test(tf.constant([1, 3]))]
    except (OSError, AttributeError, ImportError, tf.errors.OpError) as error:
        return f"this TensorFlow build lacks the XLA callback ({str(error).splitlines()[0][:120]})"
    return None if results == [[4, 12], [1, 3]] else "the XLA callback failed its self-test"
