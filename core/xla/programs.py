"""What becomes of compiled programs: they are cached on disk, and freed in memory.

TensorFlow would keep each for ever, with hundreds of memory mappings, and XLA crashes once the
process has none left. They can be freed only all together, so one that is still in use is compiled
again at its next call.
"""

import contextlib
import ctypes
import functools
import gc
import hashlib
import platform
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from hookrl.core.base.cache_folder import cache_folder, read_entry, write_entry
from hookrl.core.base.errors import HookRLError
from hookrl.core.base.startup import CACHE_IN_MEMORY, flags_in_force, withdraw_flags

_cache_lock = threading.RLock()
# TensorFlow's Hash64 of the C++ name of DeviceCompiler<xla::LocalExecutable, xla::LocalClient>.
_COMPILER_TYPE = 0x6B406BD7CBE180FF
_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_RESERVE = 3000  # Enough mappings for a few more programs.
_LOOK_EVERY = 8

# Those compiled since the last freeing, and the threads that have ever run one.
_programs: list[weakref.ref[Any]] = []
_threads: set[int] = set()
_lock = threading.RLock()


@contextlib.contextmanager
def served_from_cache(function: Any) -> Iterator[None]:
    """Enter it around the first call of a concrete function.

    The key only says what to offer. XLA takes a program if it was made from the same computation.
    """
    if cache_folder() is None:
        yield
    else:
        key = _key(function)
        stored = read_entry(key)
        with _cache_lock:
            _put_into_memory(stored)
        try:
            yield
        finally:
            with _cache_lock:
                programs = _take_out_of_memory()
        if new := {name: programs[name] for name in programs.keys() - stored.keys()}:
            write_entry(key, new)
    withdraw_flags()


def _put_into_memory(programs: dict[str, bytes]) -> None:
    for name, program in programs.items():
        with tf.io.gfile.GFile(f"{CACHE_IN_MEMORY}/{name}", "wb") as file:
            file.write(program)


def _take_out_of_memory() -> dict[str, bytes]:
    programs = {}
    for path in tf.io.gfile.glob(f"{CACHE_IN_MEMORY}/*.pb"):
        with tf.io.gfile.GFile(path, "rb") as file:
            programs[path.rpartition("/")[2]] = file.read()
        tf.io.gfile.remove(path)
    return programs


def _key(function: Any) -> str:
    graph = function.graph.as_graph_def().SerializeToString(deterministic=True)
    return hashlib.sha256(f"{_machine()} {function.name}".encode() + graph).hexdigest()[:32]


@functools.cache
def _machine() -> str:
    """What machine code depends on. A home folder may be shared by machines that differ."""
    processor = platform.node()
    if (described := Path("/proc/cpuinfo")).exists():
        lines = described.read_text().splitlines()
        processor = next((x for x in lines if x.startswith(("flags", "Features"))), processor)
    build = f"{tf.__version__} {tf.version.GIT_VERSION}"
    return f"{build} {platform.machine()} {processor} {flags_in_force()}"


def note_thread() -> None:
    """Call it before a program runs."""
    if threading.get_ident() not in _threads:
        with _lock:
            _threads.add(threading.get_ident())


def note_program(program: Any) -> None:
    """Call it before a program is compiled. Frees the others if most of them have been dropped."""
    with _lock:
        if _programs and len(_programs) % _LOOK_EVERY == 0:
            gc.collect()
            if 2 * sum(each() is None for each in _programs) >= len(_programs):
                free_programs()
        make_room()
        _programs.append(weakref.ref(program))


def make_room() -> None:
    """Free all programs, dropped or not, if the next few would not fit."""
    if not _MOST_MAPPINGS.exists():
        return
    limit = int(_MOST_MAPPINGS.read_text())

    def is_full() -> bool:
        return _MAPPINGS.read_bytes().count(b"\n") > limit - _RESERVE

    if is_full() and (not free_programs() or is_full()):
        raise HookRLError(
            f"This process has used nearly all of its {limit:,} memory mappings, and XLA would "
            "crash if it compiled more. They cannot be freed while other threads use policies. "
            "Train in several processes instead, or raise vm.max_map_count."
        )


def free_programs() -> bool:
    """Returns whether it could. Freeing a program that is running would crash the process."""
    with _lock:
        if _may_be_running():
            return False
        _destroy_compiler()
        _programs.clear()
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc would keep what the compiler has freed.
    return True


def _may_be_running() -> bool:
    """A program may have called the present code, and another thread may start one at any time."""
    stacks = sys._current_frames()  # noqa: SLF001
    frames = [frame for top in stacks.values() for frame, _ in traceback.walk_stack(top)]
    is_in_graph = any(frame.f_code.co_name == "quick_execute" for frame in frames)
    return is_in_graph or bool(_threads & stacks.keys() - {threading.get_ident()})


def _destroy_compiler() -> None:
    # The compiler owns them all. It is a resource of the device, and is made anew when needed.
    proto = TensorProto(dtype=tf.resource.as_datatype_enum)
    proto.resource_handle_val.add(
        device=_CPU, container="localhost", name="xla_device_compiler", hash_code=_COMPILER_TYPE
    )
    with tf.init_scope(), tf.device(_CPU):
        handle = tf.io.parse_tensor(proto.SerializeToString(), tf.resource)
        tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)
