"""Q(λ) on parallel environments, without replay or a target network (Gallici et al. 2024)."""

from typing import Any, ClassVar

import tensorflow as tf

from hookrl import (
    ExplorationConfig,
    ModelConfig,
    Policy,
    RolloutConfig,
    Rollouts,
    SampleBatch,
    hookimpl,
    option,
)
from hookrl.ops import gae
from hookrl.plugins.simple_q import SimpleQ


class PQNConfig(RolloutConfig):
    """The config of `pqn`."""

    gamma = 0.995
    lr = 1e-3
    lr_decay = 1.0
    grad_clip = 10.0
    num_envs = 16
    rollout_fragment_length = 32
    num_epochs = 4
    minibatch_size = 128
    model = ModelConfig(fcnet_use_layernorm=True)
    exploration_config = ExplorationConfig(
        type="EpsilonGreedy", final_epsilon=0.05, epsilon_timesteps=None
    )
    lambda_: float = option(0.65, "The weight of longer returns.", minimum=0, maximum=1)


class PQN(SimpleQ):
    """Parallelised Q-learning: λ-returns and layer normalisation in place of replay and targets."""

    Config = PQNConfig  # type: ignore[assignment]
    source = Rollouts  # type: ignore[assignment]
    target_network = False
    presets = None  # type: ignore[assignment]
    search_space: ClassVar = {
        "lr": "log:5e-5..5e-3",
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
        "lambda_": "0.3..0.95",
        "num_epochs": [1, 2, 4],
    }

    @hookimpl
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> SampleBatch:
        def best_value(rows: SampleBatch) -> tf.Tensor:
            dist = policy.distribution(rows)
            return dist.score(dist.deterministic_sample())

        v_t = sample_batch.map_rows(lambda rows: best_value(rows.next()))
        # No return depends on the value of a fragment's or an episode's first observation.
        v_tm1 = tf.concat([v_t[:1], v_t[:-1]], 0)
        ends = sample_batch["terminateds"] | sample_batch["truncateds"]
        r_t, discounts = sample_batch["rewards"], sample_batch["discounts"]
        # Peng's Q(λ) return is the λ-return of the greedy value.
        _, returns = gae(r_t, discounts, v_tm1, v_t, policy.config.lambda_, ends)
        return sample_batch.replace(value_targets=returns)

    @hookimpl
    def td_target(self, train_batch: SampleBatch) -> tf.Tensor:
        return train_batch["value_targets"]

    def cost(self, policy: Policy, batch: SampleBatch, q_tm1: Any, target: Any) -> tf.Tensor:
        return 0.5 * tf.square(q_tm1 - target)
