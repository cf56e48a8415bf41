"""Frees the programs that XLA has compiled for the CPU, which TensorFlow would keep for ever."""

import ctypes
import gc
import sys

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

# TensorFlow's Hash64 of the C++ name of DeviceCompiler<xla::LocalExecutable, xla::LocalClient>.
_COMPILER_TYPE = 0x6B406BD7CBE180FF
_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


def free_programs() -> None:
    """Call it between runs. A program that is used again has to be compiled again."""
    gc.collect()
    # The compiler owns them all. It is a resource of the device, and is made anew when needed.
    proto = TensorProto(dtype=tf.resource.as_datatype_enum)
    proto.resource_handle_val.add(
        device=_CPU, container="localhost", name="xla_device_compiler", hash_code=_COMPILER_TYPE
    )
    with tf.device(_CPU):
        handle = tf.io.parse_tensor(proto.SerializeToString(), tf.resource)
        tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc would keep what the compiler has freed.
