"""Lets an XLA program call Python, through C++ symbols that TensorFlow does not promise.

`self_test` proves before use that this build allows it.
"""

import ctypes
import functools
import hashlib
import itertools
import platform
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.cache_folder import read_entry, write_entry
from hookrl.core.base.errors import DataError, HookError
from hookrl.core.ops.devices import is_on_cpu
from hookrl.core.ops.transforms import dimensions
from hookrl.core.xla.compiling import is_tracing_for_xla
from hookrl.core.xla.faults import Faults

_GLOBAL = "_ZN3xla24CustomCallTargetRegistry6GlobalEv"
_REGISTER = "_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt"
_LIBCXX_STRING = "3__112basic_stringIcNS{0}_11char_traitsIcEENS{0}_9allocatorIcEEE"
_POINTERS = ctypes.POINTER(ctypes.c_void_p)
# void(void* out, void** ins, const char* opaque, size_t length, void* status)
_Target = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _POINTERS)
# Indexed by address.
_ALL_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
_numbers = itertools.count()
_pinned_threads: set[int] = set()
_PASSED, _FAILED = b"passed", b"failed"
_CHILD = (
    "import sys; from hookrl.core.xla.callback import self_test; sys.exit(self_test() is not None)"
)
_CHILD_SECONDS = 180
_HAS_RAISED = "A function that policy.call_python called has failed."


class _LibstdcxxString(ctypes.Structure):
    """libstdc++'s C++11 `std::string`, for reading only."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_char * 16))


def libstdcxx_string(text: str) -> Any:
    return _LibstdcxxString(text.encode(), len(text))


def libcxx_string(text: str, library: str = "libc++.1.dylib") -> Any:
    """libc++ fills it itself, as its layout differs between processors. Zeros are empty in all."""
    string = (ctypes.c_size_t * 3)()
    assign = ctypes.CDLL(library)[f"_ZNSt{_LIBCXX_STRING.format('')}6assignEPKcm"]
    assign.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t]
    assign(ctypes.byref(string), text.encode(), len(text))
    return string


class Build(NamedTuple):
    """What differs between TensorFlow's wheels. That for Windows exports neither symbol."""

    library: str
    register: str
    string: Callable[[str], Any]


BUILDS = {
    "linux": Build(
        "libtensorflow_cc.so.2",
        f"{_REGISTER}7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEPvS8_",
        libstdcxx_string,
    ),
    "darwin": Build(
        "libtensorflow_cc.2.dylib", f"{_REGISTER}{_LIBCXX_STRING.format(1)}EPvS9_", libcxx_string
    ),
}


def register(name: str, target: Any) -> None:
    build = BUILDS[sys.platform]
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib()) / build.library))
    registry, add = library[_GLOBAL], library[build.register]
    registry.restype = ctypes.c_void_p
    add.argtypes, add.restype = [ctypes.c_void_p] * 4, None
    symbol, platform = build.string(name), build.string("Host")
    add(registry(), ctypes.byref(symbol), target, ctypes.byref(platform))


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


def why_no_callback() -> str | None:
    """`unavailable`, for the device that is in use."""
    return unavailable() if is_on_cpu() else "the callback into Python works only on a CPU"


@functools.cache
def unavailable() -> str | None:
    """Why the callback cannot be used in this process, or `None` if it passes its self-test."""
    if sys.platform not in BUILDS:
        return f"the XLA callback needs Linux or macOS, and this is {sys.platform}"
    if sys.platform != "linux" and not passes_in_a_child():
        return "the XLA callback failed its self-test"
    with tf.init_scope():
        return self_test()


def passes_in_a_child() -> bool:
    """A crash there harms nobody. The answer is remembered for this build and system."""
    build = f"{_CHILD} {tf.__version__} {tf.sysconfig.get_lib()} {platform.platform()}"
    key = "callback-" + hashlib.sha256(build.encode()).hexdigest()[:16]
    if (answer := read_entry(key).get("answer")) is None:
        try:
            command = [sys.executable, "-P", "-c", _CHILD]
            child = subprocess.run(command, capture_output=True, timeout=_CHILD_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return False  # That says nothing about the next time.
        answer = _FAILED if child.returncode else _PASSED
        write_entry(key, {"answer": answer})
    return answer == _PASSED


class PythonCalls:
    """An exception of the function stops training like a failed check, and is then raised.

    Attributes:
        is_dry: whether to give zeros and call nothing, as in the dummy pass.
        is_muted: the same for graphs that have their calls, while one is run only to compile it.
    """

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self.is_dry = self.is_muted = self.is_used = False
        self._callbacks: list[Callback] = []  # XLA has only their addresses.

    def __call__(self, function: Callable[..., Any], arguments: Sequence[Any], specs: Any) -> Any:
        inputs = [tf.convert_to_tensor(leaf) for leaf in tree.flatten(arguments)]
        wanted = tree.flatten(specs)
        if not (wanted and all(isinstance(spec, tf.TensorSpec) for spec in wanted)):
            raise HookError(f"result_specs must be a tf.TensorSpec or a nest of them: {specs!r}.")
        shapes = [_shape(spec, inputs) for spec in wanted]
        self.is_used = True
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
        self._faults.check(tf.reshape(fine, []), _HAS_RAISED)
        return tree.unflatten_as(specs, [tf.stop_gradient(result) for result in results])

    def _guarded(self, function: Any, structure: Any, specs: Any, *arrays: Any) -> list[Any]:
        """The leaves of the function's result, or zeros if it failed; and whether it didn't."""
        wanted = tree.flatten(specs)
        results = [np.zeros(_shape(spec, arrays), spec.dtype.as_numpy_dtype) for spec in wanted]
        if self.is_muted:
            return [*results, np.array(True)]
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
