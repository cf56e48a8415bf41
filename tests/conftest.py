import gc
import os
import signal
import tempfile

# Before TensorFlow is imported. Tests run in parallel, and their networks are tiny.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

# No tracker sends anything anywhere.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")

# Processes that tests start inherit it.
if "HOOKRL_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="hookrl-cache-", ignore_cleanup_errors=True)
    os.environ["HOOKRL_CACHE"] = _cache.name

import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, settings

from hookrl.core.ops.devices import let_gpu_memory_grow

# Tracing makes millions of objects, and by default the collector keeps scanning all of them.
gc.freeze()
gc.set_threshold(50_000)

# A shell's background job ignores Ctrl-C, and a test that sends one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

let_gpu_memory_grow()

# For `num_devices`. It has to come before any op runs.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

settings.register_profile(
    "hookrl",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking would compile for minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("hookrl")


@pytest.fixture(autouse=True)
def only_a_tests_own_hook_may_keep_xla_from_compiling(monkeypatch):
    """Else `auto` would hide an op of ours that XLA lacks by training stepwise."""
    from hookrl.core.loop import program

    def strict(error, explain=program.why_not_compiled):
        assert "Numpy.extra_loss" in explain(error), explain(error)
        return explain(error)

    monkeypatch.setattr(program, "why_not_compiled", strict)
