"""Dropout Q-functions (Hiraoka et al. 2022)."""

from typing import Any

import keras

from hookrl import Config, Extension, HookRLError, Policy, hookimpl, option
from hookrl.plugins.layers import SteadyDropout


class DroQConfig(Config):
    """The config of `droq`."""

    dropout: float = option(0.01, "The share of units that are dropped.", minimum=0, maximum=0.9)
    update_multiplier: int = option(20, "Multiplies updates_per_iteration.", minimum=1)


class DroQ(Extension):
    """Gives the critics dropout and layer normalisation, so that they stand many updates a step."""

    name = "droq"
    Config = DroQConfig

    def network(self, policy: Policy, outputs: int) -> Any:
        model, layers = policy.config.model, []
        for width in model.fcnet_hiddens:
            layers += [keras.layers.Dense(width), SteadyDropout(self.config.dropout)]
            layers += [
                keras.layers.LayerNormalization(epsilon=1e-5),
                keras.layers.Activation(model.fcnet_activation),
            ]
        return keras.Sequential([*layers, keras.layers.Dense(outputs)])

    @hookimpl(wrapper=True)
    def make_critic(self, policy: Policy) -> Any:
        """The algorithm's own critics tell how many there are to be, and how wide their outputs."""
        plain = yield
        if not all(
            isinstance(head, keras.layers.Dense) for head in getattr(plain, "heads", [None])
        ):
            raise HookRLError(
                "droq replaces plain dense critics, and these have layers of their own."
            )
        heads = {
            f"q{i + 1}": self.network(policy, head.units) for i, head in enumerate(plain.heads)
        }
        with_actions = "actions" in plain.view_requirements
        return policy.build_model(
            heads, {"fcnet_hiddens": []}, with_actions=with_actions, role="critic", values=heads
        )

    @hookimpl(wrapper=True)
    def make_source(self) -> Any:
        source = yield
        source.updates *= self.config.update_multiplier
        return source
