"""What a policy has done so far, and the random numbers that follow from that."""

from typing import Any

import tensorflow as tf

from hookrl.core.ops.random import make_seed
from hookrl.core.ops.state_variables import zero_variable


class Counters:
    """The steps that a policy has acted, and the minibatches that it has learnt from.

    Attributes:
        planned: the length of its run, which is where the first call of `train` was to end.
    """

    def __init__(self) -> None:
        self.timestep = zero_variable([], tf.int64)
        self.num_grad_updates = zero_variable([], tf.int64)
        self.planned = zero_variable([], tf.int64)


class RandomStreams:
    """A seed is a hash of a stream's name and a counter, so there is no state to save.

    Attributes:
        identity: the config's seed. A runner adds its number, to draw other numbers than the rest.
    """

    def __init__(self, seed: int) -> None:
        self.identity: tuple[int, ...] = (seed,)

    def seed(self, name: str, counter: Any) -> tf.Tensor:
        return make_seed("/".join([*map(str, self.identity), name]), counter)
