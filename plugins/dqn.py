"""`simple_q` with each part of Rainbow (Hessel et al. 2018) as a switch."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from hookrl import HookRLError, ModelConfig, Policy, SampleBatch, hookimpl, option
from hookrl.ops import select, two_hot
from hookrl.plugins.q_heads import QHead
from hookrl.plugins.simple_q import SimpleQ, SimpleQConfig


class DQNConfig(SimpleQConfig):
    """The config of `dqn`. n-step returns and prioritised replay are keys of `Replay`."""

    gamma = 0.995
    n_step = 3
    dataset_n_step = 1
    train_batch_size = 128
    target_network_update_freq = 500
    model = ModelConfig(fcnet_hiddens=(128, 128), fcnet_use_layernorm=True)
    double_q: bool = option(True, "The online network picks the next action; the target values it.")
    dueling: bool = option(True, "Q is a state's value plus an action's centred advantage.")
    num_atoms: int = option(
        1, "Above 1, learn a distribution of returns (C51).", minimum=1, maximum=10_000
    )
    v_min: float = option(-10.0, "The lowest atom, in return scales.", needs="num_atoms")
    v_max: float = option(10.0, "The highest atom, in return scales.", needs="num_atoms")
    noisy: bool = option(False, "Learnt noise in the output layers, while exploring and learning.")
    sigma0: float = option(
        0.5, "With noisy: the scale that the noise starts at.", above=0, needs="noisy"
    )

    def validate(self) -> None:
        if self.v_min >= self.v_max:
            raise HookRLError(f"v_min ({self.v_min}) must be below v_max ({self.v_max}).")


def atoms(config: DQNConfig) -> list[float]:
    return list(np.linspace(config.v_min, config.v_max, config.num_atoms).tolist())


class DQN(SimpleQ):
    """DQN with double Q-learning, dueling, n-step, prioritised replay, C51 and noisy nets."""

    Config = DQNConfig
    presets = Path(__file__).parent / "presets" / "dqn.toml"

    @hookimpl
    def validate_spaces(self, action_space: Any, config: DQNConfig) -> None:
        if config.num_atoms > 1 and not isinstance(action_space, spaces.Discrete):
            raise HookRLError(
                "num_atoms needs Discrete actions, as the branches of others have no distribution "
                f"of returns each: {action_space}."
            )

    @hookimpl
    def make_model(self, policy: Policy, config: DQNConfig) -> Any:
        sigma0 = config.sigma0 if config.noisy else None
        # A pointer values each element alone, and sees the whole state as it does.
        actions = 1 if config.model.points_at else policy.num_outputs
        head = QHead(actions, atoms(config), config.dueling and not config.model.points_at, sigma0)
        return policy.build_model(head, values=["action_dist_inputs"])

    @hookimpl(specname="setup")
    def add_target_noise(self, policy: Policy) -> None:
        # Any noise has the state of its generator among these.
        if policy.config.noisy and not policy.model.non_trainable_variables:
            policy.refuse(
                "noisy has no effect, as this model has no noise. Leave the key out, or give the "
                "model layers that draw noise when they are called with training=True."
            )
        for layer in getattr(policy.target_model, "layers", ()):
            if isinstance(layer, QHead):
                layer.is_target = True

    @hookimpl
    def action_distribution_fn(
        self, policy: Policy, model: Any, input_dict: SampleBatch, explore: bool
    ) -> Any:
        if not (explore and policy.config.noisy):
            return None
        noisy = policy.forward(input_dict, model, training=True)
        return noisy["action_dist_inputs"], policy.dist_class, noisy["state_out"]

    def next_action(self, policy: Policy, batch: SampleBatch) -> tf.Tensor:
        chooser = policy.model if policy.config.double_q else policy.target_model
        return policy.distribution(batch, chooser, next=True).deterministic_sample()

    def cost(self, policy: Policy, batch: SampleBatch, q_tm1: Any, target: Any) -> tf.Tensor:
        """With atoms, the cross-entropy to the projected target (Bellemare et al. 2017)."""
        config = policy.config
        if config.num_atoms == 1:
            return super().cost(policy, batch, q_tm1, target)

        def logits(rows: SampleBatch, model: Any, actions: tf.Tensor) -> tf.Tensor:
            by_atom = tf.transpose(policy.forward(rows, model)["atom_logits"], [0, 2, 1])
            return select(by_atom, actions[:, None])

        z = tf.constant(atoms(config))
        p_t = tf.nn.softmax(
            logits(batch.next(), policy.target_model, self.next_action(policy, batch))
        )
        # r + γz, written as a spread around td_target, so that a hook which moves one moves both.
        spread = z - tf.reduce_sum(p_t * z, -1, keepdims=True)
        unit = policy.return_scale if getattr(policy.model, "return_scale", None) else 1.0
        z_t = target[:, None] / unit + batch["discounts"][:, None] * spread
        shares = two_hot(z_t, config.num_atoms, config.v_min, config.v_max)
        projected = tf.stop_gradient(tf.reduce_sum(p_t[..., None] * shares, 1))
        log_p_tm1 = tf.nn.log_softmax(logits(batch, policy.model, batch["actions"]))
        # In the units of a squared error, as `loss_powers` has it.
        return -tf.reduce_sum(projected * log_p_tm1, -1) * tf.square(policy.return_scale)
