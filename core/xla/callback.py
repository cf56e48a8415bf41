"""Lets an XLA program call Python. This rests on symbols that TensorFlow does not promise.

Everything that could differ between builds is here, and is proved by `unavailable` before use.
"""

import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

_GLOBAL = "_ZN3xla24CustomCallTargetRegistry6GlobalEv"
_REGISTER = (
    "_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt7__cxx1112basic_stringIcSt11char_traits"
    "IcESaIcEEEPvS8_"
)
_POINTERS = ctypes.POINTER(ctypes.c_void_p)
# void(void* out, void** ins, const char* opaque, size_t length, void* status)
_Target = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _POINTERS)
_numbers = itertools.count()
_pinned_threads: set[int] = set()


class _String(ctypes.Structure):
    """libstdc++'s C++11 `std::string`, for reading only."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_char * 16))


def _register(name: str, target: Any) -> None:
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib()) / "libtensorflow_cc.so.2"))
    registry, register = library[_GLOBAL], library[_REGISTER]
    registry.restype = ctypes.c_void_p
    register.argtypes, register.restype = [ctypes.c_void_p] * 4, None
    symbol, platform = (_String(text.encode(), len(text)) for text in (name, "Host"))
    register(registry(), ctypes.byref(symbol), target, ctypes.byref(platform))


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
        reads = [(i, array.ctypes.data, array.nbytes) for i, array in enumerate(inputs)]
        writes = [(i, array.ctypes.data, array.nbytes) for i, array in enumerate(outputs)]
        # Holding the GIL through so short a copy is cheaper than releasing it.
        copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
            ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
        )
        thread_id = threading.get_ident

        def target(out: int, ins: Any) -> None:
            if thread_id() not in _pinned_threads:
                _pin_thread()
            for i, address, size in reads:
                copy(address, ins[i], size)
            function()
            results = [out] if len(writes) == 1 else ctypes.cast(out, _POINTERS)
            for i, address, size in writes:
                copy(results[i], address, size)

        self._target = _Target(target)
        _register(self._name, self._target)

    def __call__(self, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        from tensorflow.compiler.tf2xla.python import xla

        specs = [tf.TensorSpec(array.shape, array.dtype) for array in self._arrays[1]]
        return list(xla.custom_call_v2(self._name, operands, specs, has_side_effect=True))


def _pin_thread() -> None:
    """Keep this thread's Python state, which ctypes would build and free at every call."""
    _pinned_threads.add(threading.get_ident())
    ctypes.pythonapi.PyGILState_Ensure()


@functools.cache
def unavailable() -> str | None:
    """Why the callback cannot be used in this process, or `None` if it passes a self-test."""
    if sys.platform != "linux":
        return f"the XLA callback needs Linux, and this is {sys.platform}"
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


def why_no_callback() -> str | None:
    """`unavailable`, for the devices that this process has."""
    if tf.config.list_logical_devices("GPU"):
        return "the callback into Python works only on a CPU"
    return unavailable()
