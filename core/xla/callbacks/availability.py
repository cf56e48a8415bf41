"""Says whether XLA can call Python here."""

import functools
import hashlib
import platform
import subprocess
import sys

import tensorflow as tf

from hookrl.core.base.starting.cache_folder import read_entry, write_entry
from hookrl.core.ops.devices import is_on_cpu
from hookrl.core.xla.callbacks.callback import self_test
from hookrl.core.xla.callbacks.registration import BUILDS

_PASSED, _FAILED = b"passed", b"failed"
_CHILD = (
    "import sys; from hookrl.core.xla.callbacks.callback import self_test; "
    "sys.exit(self_test() is not None)"
)
_CHILD_SECONDS = 180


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
