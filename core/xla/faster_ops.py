"""Swaps ops as they are traced, in any model or hook, for ones that XLA runs faster on a CPU.

Some matrix products change their shape. A convolution becomes a matrix of patches and one product,
as inside a loop XLA computes its gradients element by element.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.framework import op_callbacks

from hookrl.core.xla.control_flow import is_part_of

_MOST_TERMS, _LEAST_ROWS = 4, 128
# Multiplications for one image. The first layer of the Nature CNN has 3 million on Atari.
_MOST_FOR_SMALL = 2**18
_MOST_PATCH_VALUES = 2**19
_PLAIN_TYPES = ("Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput")
_OTHER_TYPES = ("Conv3D", "Conv3DBackpropInputV2", "DepthwiseConv2dNative", "Conv")


def product(op: tf.Operation) -> tf.Tensor | None:
    left, right = op.inputs
    if left.dtype != tf.float32 or not all(x.shape.is_fully_defined() for x in op.inputs):
        return None
    if op.get_attr("transpose_a"):
        return None if op.get_attr("transpose_b") else summed_over_rows(left, right)
    rows, terms = left.shape
    if 0 < terms <= _MOST_TERMS and rows >= _LEAST_ROWS:
        return _sum_of_outer_products(left, right, op.get_attr("transpose_b"))
    if op.get_attr("transpose_b") and 8 * rows <= right.shape[0]:
        # XLA copies the right operand at every call, so that should be the small one.
        return tf.transpose(kept(tf.matmul(right, kept(tf.transpose(left)))))
    return None


def _softmax(op: tf.Operation) -> tf.Tensor | None:
    """XLA would join all layers before it into one kernel, which is slow for many rows."""
    if (op.inputs[0].shape[0] or 0) < _LEAST_ROWS:
        return None
    return getattr(tf.raw_ops, op.type)(logits=kept(op.inputs[0]))


def summed_over_rows(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """`leftᵀ · right`, as in a layer's gradient. XLA's fast product takes no transposed `left`."""
    (rows, height), width = left.shape, right.shape[1]
    if rows is not None and rows * height <= (rows + height) * width:
        return tf.matmul(kept(tf.transpose(left)), right)
    return tf.transpose(kept(tf.matmul(kept(tf.transpose(right)), left)))


def kept(matrix: tf.Tensor) -> tf.Tensor:
    """The same values, in memory. Else XLA would fold what makes them into what reads them."""
    from tensorflow.compiler.tf2xla.python import xla

    # The gradient of a hook's own loop or branch is taken from the ops that it ends up with.
    graph = tf.compat.v1.get_default_graph()
    with graph.gradient_override_map({"XlaOptimizationBarrier": "Identity"}):
        (same,) = xla.optimization_barrier(matrix)
    return tf.ensure_shape(same, matrix.shape)


def _sum_of_outer_products(left: tf.Tensor, right: tf.Tensor, is_transposed: bool) -> tf.Tensor:
    """It joins the kernel that adds the bias."""
    terms = left.shape[1]
    rows = tf.unstack(right, axis=1 if is_transposed else 0)
    return tf.add_n([x * row for x, row in zip(tf.split(left, terms, 1), rows, strict=True)])


class Convolutions(enum.IntEnum):
    """The hardest kind in a graph. The rare ones are those that have no rewrite here."""

    NONE_OR_SMALL, LARGE, RARE = range(3)


class _Axis(NamedTuple):
    """The height or the width of a convolution. `before` is the padding at its start."""

    size: int
    kernel: int
    stride: int
    before: int
    outputs: int

    @property
    def reach(self) -> int:
        """How much of the padded image the windows cover."""
        return (self.outputs - 1) * self.stride + self.kernel


class _Geometry(NamedTuple):
    height: _Axis
    width: _Axis
    channels: int
    filters: int

    @property
    def patch_size(self) -> int:
        return self.height.kernel * self.width.kernel * self.channels

    @property
    def values_in_patches(self) -> int:
        """Those of one image."""
        return self.height.outputs * self.width.outputs * self.patch_size

    @property
    def is_small(self) -> bool:
        return self.values_in_patches * self.filters <= _MOST_FOR_SMALL


def convolutions_in(graph: tf.Graph) -> Convolutions:
    hardest = Convolutions.NONE_OR_SMALL
    for op in graph.get_operations():
        if op.type in _OTHER_TYPES or _calls_a_convolution(op):
            return Convolutions.RARE
        if op.type in _PLAIN_TYPES:
            if (geometry := _geometry(op)) is None:
                return Convolutions.RARE
            if not geometry.is_small:
                hardest = Convolutions.LARGE
    return hardest


def _calls_a_convolution(op: tf.Operation) -> bool:
    """Keras runs a grouped one in a `tf.function` of its own, in which nothing is rewritten."""
    if not op.type.endswith("PartitionedCall"):
        return False
    called = op.graph._get_function(op.get_attr("f").name).cached_definition  # noqa: SLF001
    return any(node.op in (*_PLAIN_TYPES, *_OTHER_TYPES) for node in called.node_def)


def _geometry(op: tf.Operation) -> _Geometry | None:
    """`None` unless the op is a plain convolution, or a gradient of one, of known sizes."""
    image = (op.outputs[0] if op.type == "Conv2DBackpropInput" else op.inputs[0]).shape[1:]
    kernel = (op.outputs[0] if op.type == "Conv2DBackpropFilter" else op.inputs[1]).shape
    padding = op.get_attr("padding")
    is_plain = (
        op.get_attr("data_format") == b"NHWC"
        and set(op.get_attr("dilations")) == {1}
        and padding in (b"VALID", b"SAME")
        and image.is_fully_defined()
        and kernel.is_fully_defined()
        and image[2] == kernel[2]
    )
    if not is_plain:
        return None
    strides = op.get_attr("strides")[1:3]
    height, width = (_axis(image[i], kernel[i], strides[i], padding == b"SAME") for i in range(2))
    return _Geometry(height, width, kernel[2], kernel[3])


def _axis(size: int, kernel: int, stride: int, is_padded: bool) -> _Axis:
    if not is_padded:
        return _Axis(size, kernel, stride, 0, (size - kernel) // stride + 1)
    outputs = math.ceil(size / stride)
    missing = max(0, (outputs - 1) * stride + kernel - size)
    return _Axis(size, kernel, stride, missing // 2, outputs)


def _convolution(op: tf.Operation) -> tf.Tensor | None:
    if (geometry := _geometry(op)) is None:
        return None
    images, kernel = op.inputs
    if not geometry.is_small:  # XLA's own is as fast then, and needs no memory for the patches.
        return _with_more_channels(images, kernel, geometry)
    # Joined with the next layer's product, it would be computed anew for each part of that.
    rows = kept(tf.matmul(_patches(images, geometry), tf.reshape(kernel, [-1, geometry.filters])))
    return tf.reshape(rows, [-1, geometry.height.outputs, geometry.width.outputs, geometry.filters])


def kernel_gradient(op: tf.Operation) -> tf.Tensor | None:
    if (geometry := _geometry(op)) is None:
        return None
    images, _, gradient = op.inputs

    def of(images: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(gradient, [-1, geometry.filters])
        return tf.reshape(summed_over_rows(_patches(images, geometry), rows), op.outputs[0].shape)

    count = _number_of_parts(images.shape[0], geometry)
    if count == 1:
        return of(images, gradient)
    parts = [tf.reshape(x, [count, -1, *x.shape[1:]]) for x in (images, gradient)]

    def add(index: tf.Tensor, total: tf.Tensor) -> list[tf.Tensor]:
        return [index + 1, total + of(*(tf.gather(x, index) for x in parts))]

    zeros = tf.zeros(op.outputs[0].shape, images.dtype)
    _, total = tf.while_loop(lambda index, _: index < count, add, [0, zeros])
    return total


def _number_of_parts(batch: int | None, geometry: _Geometry) -> int:
    """Into how many equal parts to cut a batch, so that the patches of each are small.

    Large ones leave the processor's cache, and their memory is mapped anew at every call.
    """
    if not batch:
        return 1
    fitting = max(1, _MOST_PATCH_VALUES // geometry.values_in_patches)
    return next(n for n in range(1, batch + 1) if batch % n == 0 and batch // n <= fitting)


def image_gradient(op: tf.Operation) -> tf.Tensor | None:
    if (geometry := _geometry(op)) is None:
        return None
    _, kernel, gradient = op.inputs
    rows, kernel = (tf.reshape(x, [-1, geometry.filters]) for x in (gradient, kernel))
    patches = tf.matmul(rows, kernel, transpose_b=True)
    height, width = geometry.height, geometry.width
    patches = tf.reshape(patches, [-1, height.outputs, width.outputs, geometry.patch_size])
    return _added_up(_added_up(patches, 1, height), 2, width)


def _with_more_channels(images: Any, kernel: Any, geometry: _Geometry) -> tf.Tensor | None:
    """XLA's convolution is four times as slow on colours as on a multiple of four channels."""
    if geometry.channels == 1 or geometry.channels % 4 == 0:
        return None
    runs, width = _in_runs(images, geometry)
    spare = -runs.shape[3] % 4
    kernel = tf.reshape(kernel, [geometry.height.kernel, width.kernel, -1, geometry.filters])
    runs, kernel = _padded(runs, 3, 0, spare), _padded(kernel, 2, 0, spare)
    return tf.nn.conv2d(kept(runs), kernel, [geometry.height.stride, width.stride], "VALID")


def _in_runs(images: tf.Tensor, geometry: _Geometry) -> tuple[tf.Tensor, _Axis]:
    """Padded images in which neighbours that share all windows are one pixel, and their width."""
    height, width = geometry.height, geometry.width
    images = _covered(_covered(images, 1, height), 2, width)
    run = math.gcd(width.kernel, width.stride)
    width = _Axis(width.reach // run, width.kernel // run, width.stride // run, 0, width.outputs)
    return tf.reshape(images, [-1, height.reach, width.size, run * geometry.channels]), width


def _patches(images: tf.Tensor, geometry: _Geometry) -> tf.Tensor:
    """A row for each output pixel, in the order of the kernel's weights."""
    runs, width = _in_runs(images, geometry)
    for number, axis in ((2, width), (1, geometry.height)):
        runs, span = kept(runs), axis.reach - axis.kernel + 1
        parts = [_part(runs, number, slice(i, i + span, axis.stride)) for i in range(axis.kernel)]
        runs = tf.concat(parts, 3)
    return tf.reshape(kept(runs), [-1, geometry.patch_size])


def _covered(images: tf.Tensor, number: int, axis: _Axis) -> tf.Tensor:
    """Along one axis, the padded images as far as the windows reach."""
    images = _padded(images, number, axis.before, max(0, axis.reach - axis.before - axis.size))
    return _part(images, number, slice(axis.reach))


def _added_up(windows: tf.Tensor, number: int, axis: _Axis) -> tf.Tensor:
    """Along one axis, each pixel gets the sum of its places in all windows."""
    parts = tf.split(windows, axis.kernel, 3)
    length = math.ceil(max(axis.reach, axis.before + axis.size) / axis.stride)
    # The pixels that are a whole number of strides apart are summed together.
    phases = []
    for phase in range(axis.stride):
        own = parts[phase :: axis.stride] or [tf.zeros_like(parts[0])]
        shifted = [_padded(x, number, i, length - axis.outputs - i) for i, x in enumerate(own)]
        phases.append(tf.add_n(shifted))
    shape = [-1, *parts[0].shape[1:]]
    shape[number] = length * axis.stride
    pixels = tf.reshape(tf.stack(phases, number + 1), shape)
    return _part(pixels, number, slice(axis.before, axis.before + axis.size))


def _padded(images: tf.Tensor, number: int, before: int, after: int) -> tf.Tensor:
    if not (before or after):
        return images
    return tf.pad(images, [(before, after) if i == number else (0, 0) for i in range(4)])


def _part(images: tf.Tensor, number: int, part: slice) -> tf.Tensor:
    return images[:, part] if number == 1 else images[:, :, part]


# Each takes an op, and gives a tensor in place of its output, or `None` to leave it.
_REWRITES: dict[str, Callable[[tf.Operation], tf.Tensor | None]] = {
    "Conv2D": _convolution,
    "Conv2DBackpropFilter": kernel_gradient,
    "Conv2DBackpropInput": image_gradient,
    "LogSoftmax": _softmax,
    "MatMul": product,
    "Softmax": _softmax,
}


@contextlib.contextmanager
def ops_rewritten() -> Iterator[None]:
    """Enter it inside a function that only XLA will run.

    A tape still sees the usual op, so its gradients are the usual ops, and are swapped too.
    """
    whole = tf.compat.v1.get_default_graph()

    def swap(
        op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        if op_type not in _REWRITES or not is_part_of(graph, whole):
            return outputs
        with stop_recording():
            faster = _REWRITES[op_type](outputs[0].op)
        return outputs if faster is None else [faster]

    op_callbacks.add_op_callback(swap)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(swap)
