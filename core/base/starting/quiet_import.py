"""Imports TensorFlow without its start-up messages, in processes that are hookrl's own."""

import contextlib
import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator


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
