"""Tells a policy that several agents share which of them it is acting for."""

from typing import Any

import keras
import tensorflow as tf
import tree

from hookrl import Extension, HookRLError, Policy, hookimpl


def agents_of(policy: Policy, extension: str) -> Any:
    if policy.agents is None:
        raise HookRLError(
            f"{extension} needs a PettingZoo environment, and a policy that is built with "
            "agents=hookrl.describe_agents(env)."
        )
    return policy.agents


class WithAgentColumns(keras.layers.Layer):
    """An encoder's features, the agent as a one-hot vector, and some more columns of vectors.

    `standardize` is for the column `global_state`, if that is one of them.
    """

    def __init__(
        self, encoder: Any, agents: int, sizes: dict[str, int], standardize: Any = None
    ) -> None:
        super().__init__(autocast=False)
        self.standardize = standardize
        self.encoder, self.agents, self.names = encoder, agents, tuple(sizes)
        own = {name: tf.TensorSpec([size]) for name, size in sizes.items()}
        own["agent_index"] = tf.TensorSpec([], tf.int32)
        self.column_specs = {**getattr(encoder, "column_specs", {}), **own}

    def build(self, *shapes: Any) -> None:
        """Nothing of its own: the encoder is built by its first call."""

    def call(self, columns: dict[str, Any], training: bool = False) -> Any:
        inputs = columns if hasattr(self.encoder, "column_specs") else columns["obs"]
        if self.standardize is not None:
            columns = {**columns, "global_state": self.standardize(columns["global_state"])}
        parts = [tf.one_hot(columns["agent_index"], self.agents)]
        parts += [tf.cast(columns[name], tf.float32) for name in self.names]
        # With model.points_at, the features of the elements come too.
        vector, *elements = tree.flatten(self.encoder(inputs, training=training))
        vector = tf.concat([tf.cast(vector, tf.float32), *parts], -1)
        return (vector, *elements) if elements else vector


class AgentId(Extension):
    """Adds the agent's index to what each model sees, so that shared weights can take on roles."""

    name = "agent_id"
    hook_api_version = 2

    @hookimpl
    def setup(self, policy: Policy) -> None:
        views = getattr(policy.model, "view_requirements", {}).values()
        inputs = [*getattr(policy.model, "column_specs", ()), *(view.data_col for view in views)]
        if "agent_index" not in inputs:
            policy.refuse(
                "agent_id has no effect on a model of your own. Write make_encoder in place of "
                "make_model, or give the model the attribute view_requirements = "
                '{"agent": hookrl.ViewRequirement("agent_index")}.'
            )

    @hookimpl(wrapper=True)
    def make_encoder(self, policy: Policy) -> Any:
        return WithAgentColumns((yield), len(agents_of(policy, self.name)), {})
