"""Convolutions as shifted slices and one matrix product.

Inside a loop, XLA computes the gradients of a convolution on a CPU element by element.
"""

import enum
import math
from typing import NamedTuple

import tensorflow as tf

from hookrl.core.xla.faster_ops.products import summed_over_rows

# Multiplications for one image. The first layer of the Nature CNN has 3 million on Atari.
_MOST_FOR_SMALL = 2**18
_PLAIN_TYPES = ("Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput")
_OTHER_TYPES = ("Conv3D", "Conv3DBackpropInputV2", "DepthwiseConv2dNative", "Conv")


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
    def is_small(self) -> bool:
        patches = self.height.outputs * self.width.outputs
        return patches * self.patch_size * self.filters <= _MOST_FOR_SMALL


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


def forward(op: tf.Operation) -> tf.Tensor | None:
    """XLA's own is as fast for a large one, and needs no memory for the patches."""
    if (geometry := _geometry(op)) is None or not geometry.is_small:
        return None
    images, kernel = op.inputs
    rows = tf.matmul(_patches(images, geometry), tf.reshape(kernel, [-1, geometry.filters]))
    return tf.reshape(rows, [-1, geometry.height.outputs, geometry.width.outputs, geometry.filters])


def kernel_gradient(op: tf.Operation) -> tf.Tensor | None:
    if (geometry := _geometry(op)) is None:
        return None
    images, _, gradient = op.inputs
    rows = tf.reshape(gradient, [-1, geometry.filters])
    summed = summed_over_rows(_patches(images, geometry), rows)
    return tf.reshape(summed, op.outputs[0].shape)


def image_gradient(op: tf.Operation) -> tf.Tensor | None:
    if (geometry := _geometry(op)) is None:
        return None
    _, kernel, gradient = op.inputs
    rows, kernel = (tf.reshape(x, [-1, geometry.filters]) for x in (gradient, kernel))
    patches = tf.matmul(rows, kernel, transpose_b=True)
    height, width = geometry.height, geometry.width
    patches = tf.reshape(patches, [-1, height.outputs, width.outputs, geometry.patch_size])
    return _added_up(_added_up(patches, 1, height), 2, width)


def _patches(images: tf.Tensor, geometry: _Geometry) -> tf.Tensor:
    """A row for each output pixel, in the order of the kernel's weights."""
    patches = _windows(_windows(images, 2, geometry.width), 1, geometry.height)
    return tf.reshape(patches, [-1, geometry.patch_size])


def _windows(images: tf.Tensor, number: int, axis: _Axis) -> tf.Tensor:
    """Along one axis, the pixels of each window side by side as channels."""
    images = _padded(images, number, axis.before, max(0, axis.reach - axis.before - axis.size))
    span = axis.reach - axis.kernel + 1
    shifted = [_part(images, number, slice(i, i + span, axis.stride)) for i in range(axis.kernel)]
    return tf.concat(shifted, 3)


def _added_up(windows: tf.Tensor, number: int, axis: _Axis) -> tf.Tensor:
    """The transpose of `_windows`: each pixel gets the sum of its places in all windows."""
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
