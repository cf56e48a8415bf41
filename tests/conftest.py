import os

# Before TensorFlow is imported. Tests run in parallel, and their networks are tiny.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "hookrl",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking would compile for minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("hookrl")
