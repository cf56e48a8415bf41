"""What is settled before TensorFlow runs anything: XLA's flags, Keras's backend, and silence.

XLA's settings can be given only through the environment, which it reads once.
"""

import contextlib
import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hookrl.core.base.cache_folder import cache_folder
from hookrl.core.base.errors import HookRLError

# XLA fails to compile if its cache is damaged or cannot be written, so it gets one in memory.
CACHE_IN_MEMORY = "ram://hookrl"
_CACHE_FLAGS = [
    f"--tf_xla_persistent_cache_directory={CACHE_IN_MEMORY}",
    "--tf_xla_persistent_cache_device_types=CPU",
]
COMPILER_FLAGS = [
    # A loop that touches fewer bytes than this becomes one kernel. The default is 1,024.
    f"--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold={2**19}",
    "--xla_cpu_prefer_vector_width=512",
]
# For each variable, what hookrl has put in front of the user's own text.
_added: dict[str, str] = {}
_VARIABLES = ("XLA_FLAGS", "TF_XLA_FLAGS")


def offer_flags() -> None:
    """Call it before TensorFlow runs an op. A flag that the user has set stays as it is."""
    wanted = {"XLA_FLAGS": COMPILER_FLAGS}
    # On Windows, TensorFlow joins the paths of the cache in memory in two ways.
    if sys.platform != "win32" and cache_folder() is not None:
        wanted["TF_XLA_FLAGS"] = _CACHE_FLAGS
    for variable, flags in wanted.items():
        own = os.environ.get(variable, "")
        if not _names_a_file(own) and not any(flag.partition("=")[0] in own for flag in flags):
            _added[variable] = " ".join(flags) + " "
            os.environ[variable] = _added[variable] + own


def _names_a_file(text: str) -> bool:
    return bool(text.strip()) and not text.strip().startswith("-")


def flags_in_force() -> str:
    """Ours and the user's. Call it before `withdraw_flags`."""
    texts = [os.environ.get(variable, "").strip() for variable in _VARIABLES]
    return " ".join(Path(x).read_text("latin-1") if _names_a_file(x) else x for x in texts)


def withdraw_flags() -> None:
    """Call it once XLA has read them, so that programs which this one starts don't get them."""
    for variable, added in _added.items():
        if own := os.environ.pop(variable, "").replace(added, ""):
            os.environ[variable] = own
    _added.clear()


def check_backend() -> None:
    """Before Keras is imported too, as that fails if the other backend is not installed."""
    keras = sys.modules.get("keras")
    backend = keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND")
    if backend and backend != "tensorflow":
        raise HookRLError(
            f"Keras is set to the backend {backend}, by KERAS_BACKEND or keras.json, and hookrl "
            "needs tensorflow. Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


@contextlib.contextmanager
def naming_precision() -> Iterator[None]:
    """An error about dtypes would blame a hook for what a global setting did."""
    try:
        yield
    except Exception as error:
        policy = sys.modules["keras"].config.dtype_policy()
        if policy.compute_dtype == "float32" or policy.compute_dtype not in str(error):
            raise
        raise HookRLError(
            f"The global dtype policy of Keras is {policy.name}, and this policy works only in "
            "float32. Call keras.mixed_precision.set_global_policy('float32') first. It failed "
            f"with: {error}"
        ) from error


@contextlib.contextmanager
def native_output_hidden() -> Iterator[None]:
    """Drop what is written to the standard error, by C++ too: no setting turns all of it off."""
    sys.stderr.flush()
    kept = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(kept, 2)
            os.close(kept)


def import_tensorflow() -> None:
    """Its runtime is left unstarted, so that `num_devices` can still split the CPU."""
    if "tensorflow" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        with native_output_hidden():
            importlib.import_module("tensorflow").config.list_physical_devices()


@functools.cache
def start_tensorflow() -> None:
    """Also compile something, as TensorFlow 2.20 announces the first time that it does."""
    import_tensorflow()
    tf = sys.modules["tensorflow"]
    with native_output_hidden():
        tf.function(tf.negative, autograph=False, jit_compile=True)(tf.constant(0.0))
