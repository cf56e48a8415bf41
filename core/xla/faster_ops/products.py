"""Matrix products of the shapes that XLA is slow at on a CPU."""

import tensorflow as tf

_MOST_TERMS, _LEAST_ROWS = 4, 128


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
