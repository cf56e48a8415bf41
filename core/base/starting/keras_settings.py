"""Names the settings of Keras that keep a policy from being built. Imports no TensorFlow."""

import contextlib
import os
import sys
from collections.abc import Iterator

from hookrl.core.base.errors import HookRLError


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
