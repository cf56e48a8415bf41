"""The settings of XLA that can be given only through the environment, which it reads once."""

import os
import sys
from pathlib import Path

from hookrl.core.base.starting.cache_folder import cache_folder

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
