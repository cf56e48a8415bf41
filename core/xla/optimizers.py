"""The default optimizer, and the names of any Keras optimizer's variables."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from hookrl.core.xla.variables import role_of


class Adam(keras.optimizers.Adam):
    """Keras's Adam with one op for each variable, which traces faster and runs in place."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if variable.dtype != tf.float32 or not isinstance(gradient, tf.Tensor):
            super().update_step(gradient, variable, learning_rate)
            return
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, tf.float32),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


def name_slots(optimizer: Any, trained: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's variables in its order, under names such as `momentum/model/0/kernel`.

    `trained` has its weights in the order that it was built with, under the names to use for them.
    Keras ties a slot to its weight only by its name: the weight's path, and then its own role.
    """
    owners = collections.defaultdict(list)
    for name, weight in trained.items():
        path = weight.path if isinstance(weight, keras.Variable) else weight.name.replace(":", "_")
        owners[path.replace("/", "_") + "_"].append(name)
    named: dict[str, Any] = {}
    for variable in optimizer.variables:
        prefixes = [prefix for prefix in owners if variable.name.startswith(prefix)]
        candidates = [role_of(variable)]
        if prefixes:
            prefix = max(prefixes, key=len)
            candidates = [f"{variable.name.removeprefix(prefix)}/{x}" for x in owners[prefix]]
        # Weights may share a path, and an optimizer that wraps another has two `iteration`s.
        numbered = (f"{candidates[0]}/{number}" for number in itertools.count(2))
        name = next(x for x in itertools.chain(candidates, numbered) if x not in named)
        named[name] = variable
    return named
