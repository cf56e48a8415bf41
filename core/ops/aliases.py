"""Names for the annotations of hooks."""

from typing import Any, TypeAlias

import tensorflow as tf

Tensor: TypeAlias = tf.Tensor
"""A TensorFlow tensor."""

Seed: TypeAlias = Tensor
"""A hook's `seed`: an int32 tensor of shape `[2]`, for `hookrl.ops.random_uniform` and its kin."""

Outputs: TypeAlias = dict[str, Any]
"""A hook's `outputs`: a dict that lives for one update or one batch of actions."""
