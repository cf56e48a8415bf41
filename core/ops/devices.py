"""The device on which variables are made and functions run."""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

from hookrl.core.ops.context import holding

CPU, GPU = "/device:CPU:0", "/device:GPU:0"
# `None` leaves it to TensorFlow, which is all that a machine without a GPU needs.
_DEVICE: contextvars.ContextVar[str | None] = contextvars.ContextVar("device", default=None)


def has_gpu() -> bool:
    """Asking doesn't start TensorFlow's runtime, so its devices can still be configured."""
    return bool(tf.config.get_visible_devices("GPU"))


def let_gpu_memory_grow() -> None:
    """By default TensorFlow takes all of a GPU's memory. It is too late once an op has run."""
    for gpu in tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError, ValueError):
            if tf.config.experimental.get_memory_growth(gpu) is None:
                tf.config.experimental.set_memory_growth(gpu, True)


def current_device() -> str | None:
    return _DEVICE.get()


def is_on_cpu() -> bool:
    device = current_device()
    return not has_gpu() if device is None else device == CPU


def placed_on(device: str | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if device is None else _placed_on(device)


@contextlib.contextmanager
def _placed_on(device: str) -> Iterator[None]:
    with holding(_DEVICE, device), tf.device(device):
        yield
