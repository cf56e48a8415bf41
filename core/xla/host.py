"""What a program gets of the machine while it runs: how many threads, and memory that stays."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_int, c_void_p
from pathlib import Path
from typing import Any

import tensorflow as tf

from hookrl.core.xla.callback import libstdcxx_string

# A mistake about C++ would crash, so these are the builds that have been tried.
_TRIED = ("2.22.",)
_THREADS = "TF_NUM_INTRAOP_THREADS"
_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_POOL_IS_TAKEN = threading.Lock()
# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX. The usual sizes are those up to which
# it adapts by itself.
_KEEPING, _USUAL = {-1: 2**31 - 1, -4: 0}, {-1: 2**26, -3: 2**25, -4: 2**16}


class _Device(ctypes.Structure):
    """`Eigen::ThreadPoolDevice`."""

    _fields_ = (("pool", c_void_p), ("threads", c_int))


class _Status(ctypes.Structure):
    """`absl::Status`, padded so that ctypes too takes it to be returned in memory."""

    _fields_ = (("words", c_void_p * 4),)


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """For direct calls from this thread. Small kernels take longer to hand over than to run.

    It changes nothing where it cannot, where the user has chosen, or while the pool is in use.
    """
    is_chosen = tf.config.threading.get_intra_op_parallelism_threads() or _THREADS in os.environ
    if (
        is_chosen
        or (limit := thread_limiter()) is None
        or not _POOL_IS_TAKEN.acquire(blocking=False)
    ):
        yield
        return
    limit(1)
    try:
        yield
    finally:
        limit(10**6)
        _POOL_IS_TAKEN.release()


@functools.cache
def thread_limiter() -> Callable[[int], None] | None:
    """Sets how many threads the caller's ops may use.

    TensorFlow has a device for each such limit, but they share one pool, all of which XLA uses. So
    this gives the device for one thread a pool of its own.
    """
    if sys.platform != "linux" or not tf.__version__.startswith(_TRIED):
        return None
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib()) / "libtensorflow_cc.so.2"))

    def function(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((name, library))

    try:
        limit = function("_ZN10tensorflow26SetPerThreadMaxParallelismEi", None, c_int)
        name = "_ZNK10tensorflow12EagerContext18FindDeviceFromNameEPKcPPNS_6DeviceE"
        find = function(name, _Status, *[c_void_p] * 3)
        name = "_ZN10tensorflow10DeviceBase16eigen_cpu_deviceEv"
        eigen_device = function(name, POINTER(_Device), c_void_p)
        system = function("_ZN3tsl3Env7DefaultEv", c_void_p)
        name = f"_ZN3tsl6thread10ThreadPoolC1EPNS_3EnvE{_STRING}i"
        construct = function(name, None, *[c_void_p] * 3, c_int)
        as_eigen = function("_ZNK3tsl6thread10ThreadPool17AsEigenThreadPoolEv", c_void_p, c_void_p)
    except AttributeError:
        return None
    cpu = c_void_p()
    find(_eager_context(), b"/job:localhost/replica:0/task:0/device:CPU:0", byref(cpu))
    if not cpu:
        return None
    limit(1)
    single = eigen_device(cpu).contents
    limit(10**6)
    usual = eigen_device(cpu).contents
    if not (single.pool == usual.pool and single.threads == 1 < usual.threads):
        return None
    pool = function("calloc", c_void_p, ctypes.c_size_t, ctypes.c_size_t)(1, 1024)
    construct(pool, system(), byref(libstdcxx_string("hookrl")), 1)
    single.pool = as_eigen(pool)
    return limit


def _eager_context() -> Any:
    from tensorflow.python.eager.context import context

    pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    handle = context()._handle  # noqa: SLF001
    return pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(handle, b"TFE_Context")


@contextlib.contextmanager
def keeping_memory() -> Iterator[None]:
    """glibc would map XLA's large temporaries anew at each call, and fault in every page."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
