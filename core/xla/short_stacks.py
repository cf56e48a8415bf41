"""Keeps libraries out of the Python stack that each traced op records.

XLA copies those stacks as it compiles and never frees them, which costs 14 MB for a small DQN.
"""

import functools
import sys

from tensorflow.python.util.tf_stack import StackTraceFilter

# Not tensorflow.python.framework.ops, which makes every op: an empty stack crashes the compiler.
_LEFT_OUT = (
    "concurrent.futures",
    "contextlib",
    "hookrl._cli",
    "hookrl.core.",
    "keras.src.backend.tensorflow.",
    "keras.src.layers.layer",
    "keras.src.ops.operation",
    "keras.src.utils.traceback_utils",
    "multiprocessing",
    "pluggy.",
    "tensorflow.python.eager.",
    "tensorflow.python.framework.func_graph",
    "tensorflow.python.framework.op_def_library",
    "tensorflow.python.ops.",
    "tensorflow.python.util.",
    "tree",
)


class ShortStacks(StackTraceFilter):
    """Enter it while tracing. The lines of hooks and models stay, for TensorFlow's errors."""

    def get_filtered_filenames(self) -> frozenset[str]:
        return _files()


@functools.cache
def _files() -> frozenset[str]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_LEFT_OUT)]
    return frozenset(vars(module).get("__file__") or "" for module in modules if module)
