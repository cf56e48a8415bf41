"""TD-MPC2 (Hansen et al. 2024): a world model of latent states, and a planner that acts in it."""

import functools
import math
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError, Outputs, Policy, SampleBatch, Seed, hookimpl, hookspec, option
from hookrl.distributions import SquashedGaussian
from hookrl.ops import inverse_symlog
from hookrl.plugins.planning import Planner, PlannerConfig

SIMPLEX = 8  # A latent state is made of softmaxes of this size.
RARELY = 6.0  # Is taken off the logit of a termination, so that it starts out as rare.


class TDMPC2Config(PlannerConfig, hookrl.ReplayConfig, hookrl.TargetConfig):
    """The config of `tdmpc2`."""

    lr = 1e-3
    lr_decay = 0.3
    grad_clip = 20.0
    tau = 0.02
    target_network_update_freq = 0
    train_batch_size = 384
    num_steps_sampled_before_learning_starts = 200
    exploration_config = hookrl.ExplorationConfig(random_timesteps=500)
    model = hookrl.ModelConfig(fcnet_hiddens=(128,), fcnet_use_layernorm=True)
    replay_buffer_config = hookrl.ReplayConfig().replay_buffer_config.replace(capacity=None)
    latent_size: int = option(64, "Numbers in a latent state, in groups of 8.", minimum=SIMPLEX)
    hiddens: tuple[int, ...] = option((128, 128), "Widths of the model's MLPs.", minimum=1)
    num_bins: int = option(65, "Bins of a reward or a value.", minimum=3, maximum=10_000)
    rho: float = option(0.5, "The weight of each step, against the one before.", above=0, maximum=1)
    consistency_coeff: float = option(20.0, "The weight of the latent error.", minimum=0)
    value_coeff: float = option(0.1, "The weight of rewards and of values.", minimum=0)
    entropy_coeff: float = option(1e-4, "The weight of the prior's entropy.", minimum=0)

    def validate(self) -> None:
        super().validate()
        if self.latent_size % SIMPLEX:
            raise HookRLError(f"latent_size must be a multiple of {SIMPLEX}.")


class TDMPC2Hooks:
    """The hooks that `tdmpc2` adds."""

    @hookspec
    def critic_values(self, train_batch: SampleBatch, critic: Any) -> Any:
        """Return the `[rows, critics]` values of the batch's actions, at its encoded `obs`."""

    @hookspec
    def td_target(self, train_batch: SampleBatch) -> Any:
        """Return each row's target for the critics. Default: r + γ · min Q_target(s′, π(s′))."""


def mlp(config: TDMPC2Config, inputs: int, outputs: int, last: str = "zeros") -> Any:
    layers = [keras.Input([inputs])]
    for width in config.hiddens:
        norm = keras.layers.LayerNormalization(epsilon=1e-5)
        layers += [keras.layers.Dense(width), norm, keras.layers.Activation("swish")]
    return keras.Sequential([*layers, keras.layers.Dense(outputs, kernel_initializer=last)])


def simnorm(x: tf.Tensor) -> tf.Tensor:
    x = keras.ops.normalize(x - tf.reduce_mean(x, -1, keepdims=True)) * math.sqrt(x.shape[-1])
    return tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, SIMPLEX])), [-1, x.shape[-1]])


class Head(keras.layers.Layer):
    """The latent state, and from it the prior, whose loss does not reach the encoder."""

    def __init__(self, config: TDMPC2Config, outputs: int) -> None:
        super().__init__()
        self.latent = keras.layers.Dense(config.latent_size)
        self.prior = mlp(config, config.latent_size, outputs)

    def build(self, input_shape: Any) -> None:
        self.latent.build(input_shape)

    def call(self, features: tf.Tensor) -> dict[str, tf.Tensor]:
        z = simnorm(self.latent(features))
        return {"latent": z, "action_dist_inputs": self.prior(tf.stop_gradient(z))}


class TDMPC2(hookrl.Algorithm):
    """TD-MPC2: learns a world model of latent states, and plans each action in it."""

    Config = TDMPC2Config
    source = hookrl.Replay
    hookspecs = TDMPC2Hooks
    action_spaces = (spaces.Box,)
    continuous_distribution = SquashedGaussian
    search_space: ClassVar = {"lr": "log:2e-4..3e-3", "gamma": [0.95, 0.99], "horizon": [2, 3, 5]}

    @hookimpl
    def validate_spaces(self, action_space: Any, config: TDMPC2Config) -> None:
        if not (action_space.is_bounded() and config.normalize_actions):
            raise HookRLError("tdmpc2 plans within bounds, and needs those and normalize_actions.")

    @hookimpl
    def make_model(self, policy: Policy, config: TDMPC2Config) -> Any:
        return policy.build_model(Head(config, policy.num_outputs))

    @hookimpl
    def setup(self, policy: Policy) -> None:
        config, self.size = policy.config, policy.num_outputs // 2
        inputs, self.prior = config.latent_size + self.size, policy.model.heads[0].prior
        self.bins = inverse_symlog(np.linspace(-8, 8, config.num_bins, dtype=np.float32)).numpy()
        dynamics = mlp(config, inputs, config.latent_size, "glorot_uniform")
        self.dynamics = policy.track("dynamics", dynamics)
        self.outcome = policy.track("outcome", mlp(config, inputs, config.num_bins + 1))

        def critics() -> Any:
            given = keras.Input([inputs])
            return keras.Model(given, [mlp(config, inputs, config.num_bins)(given) for _ in "12"])

        self.critic = policy.track("critic", critics())
        policy.track("target_critic", critics(), target_of=self.critic)
        of_prior = set(map(id, self.prior.weights))
        encoder = [each for each in policy.model.weights if id(each) not in of_prior]
        policy.add_objective("world", [encoder, self.dynamics, self.outcome, self.critic])
        policy.add_objective("actor", self.prior)
        policy.use_subsequences(config.horizon)
        if config.iterations:
            self.planner = Planner(policy)

    def mean(self, logits: tf.Tensor) -> tf.Tensor:
        """In reward scales. Opposite bins cancel first, as the outer ones' rounding is large."""
        chances = tf.nn.softmax(logits)
        return tf.reduce_sum((chances - chances[:, ::-1]) * self.bins, -1) / 2

    def cross_entropy(self, logits: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """To the weights on two neighbouring bins whose mean is the target."""
        above = tf.clip_by_value((target[:, None] - self.bins[:-1]) / np.diff(self.bins), 0.0, 1.0)
        passed = tf.pad(above, [(0, 0), (1, 0)], constant_values=1.0)
        weights = passed - tf.pad(above, [(0, 0), (0, 1)])
        return -tf.reduce_sum(tf.stop_gradient(weights) * tf.nn.log_softmax(logits), -1)

    def joined(self, z: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.concat([z, tf.reshape(actions, [-1, self.size])], 1)

    def values(self, critic: Any, z: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.stack([self.mean(each) for each in critic(self.joined(z, actions))], 1)

    @hookimpl
    def critic_values(self, policy: Policy, train_batch: SampleBatch, critic: Any) -> tf.Tensor:
        z = policy.forward(train_batch)["latent"]
        unit = policy.reward_scale * policy.return_scale_of(critic) / policy.return_scale
        return self.values(critic, z, train_batch["actions"]) * unit

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch, seed: Seed) -> tf.Tensor:
        a_t = policy.distribution(train_batch, next=True).sample(seed)
        following, target = train_batch.next().replace(actions=a_t), policy.tracked["target_critic"]
        q_t = policy.hook.critic_values(train_batch=following, critic=target)
        return train_batch["rewards"] + train_batch["discounts"] * tf.reduce_min(q_t, 1)

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str, seed: Seed
    ) -> tf.Tensor | None:
        config = policy.config
        depth = tf.range(tf.shape(train_batch["weights"])[0]) % config.horizon
        weights = train_batch["weights"] * config.rho ** tf.cast(depth, tf.float32)
        if objective == "world":
            return train_batch.mean(weights * self.model_errors(policy, train_batch, outputs))
        if objective == "actor":
            z = tf.stop_gradient(outputs["latents"])
            actions, logp = SquashedGaussian(self.prior(z)).sample_with_logp(seed)
            q = tf.reduce_mean(self.values(self.critic, z, actions), 1) * policy.reward_scale
            outputs["entropy"] = -logp
            gain = q / policy.return_scale - config.entropy_coeff * self.size * logp
            return -train_batch.mean(weights * gain)
        return None

    def model_errors(self, policy: Policy, batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        """Of each row, whose latent state is rolled out from the first of its sub-sequence."""
        config, unit = policy.config, policy.reward_scale
        z = [policy.forward(batch)["latent"][:: config.horizon]]
        for step in range(config.horizon):
            taken = batch["actions"][step :: config.horizon]
            z.append(simnorm(self.dynamics(self.joined(z[-1], taken))))
        z_tm1, z_t = (tf.reshape(tf.stack(x, 1), [-1, config.latent_size]) for x in (z[:-1], z[1:]))
        encoded = tf.stop_gradient(policy.forward(batch.next())["latent"])
        target = tf.stop_gradient(policy.hook.td_target(train_batch=batch))
        given = self.joined(z_tm1, batch["actions"])
        outcome, logits = self.outcome(given), self.critic(given)
        ended = tf.cast(batch["terminateds"], tf.float32)
        q_tm1 = tf.stack([self.mean(each) for each in logits], 1) * unit
        outputs.update(
            latents=z_tm1,
            q_values=q_tm1,
            td_error=tf.reduce_mean(q_tm1, 1) - target,
            latent_loss=tf.reduce_mean(tf.square(z_t - encoded), 1),
            reward_loss=self.cross_entropy(outcome[:, 1:], batch["rewards"] / unit),
            value_loss=tf.add_n([self.cross_entropy(x, target / unit) for x in logits]) / 2,
            end_loss=tf.nn.sigmoid_cross_entropy_with_logits(ended, outcome[:, 0] - RARELY),
        )
        predictions = config.value_coeff * (outputs["reward_loss"] + outputs["value_loss"])
        return config.consistency_coeff * outputs["latent_loss"] + predictions + outputs["end_loss"]

    def returns(self, config: TDMPC2Config, z: tf.Tensor, plans: tf.Tensor) -> tf.Tensor:
        """What the model expects of each plan, and then of the prior."""
        z, total, discount = tf.repeat(z, config.num_samples, 0), 0.0, 1.0
        for actions in tf.unstack(plans):
            given = self.joined(z, actions)
            outcome = self.outcome(given)
            total += discount * self.mean(outcome[:, 1:])
            discount *= config.gamma * tf.sigmoid(RARELY - outcome[:, 0])
            z = simnorm(self.dynamics(given))
        last = SquashedGaussian(self.prior(z)).deterministic_sample()
        total += discount * tf.reduce_mean(self.values(self.critic, z, last), 1)
        return tf.reshape(total, [-1, config.num_samples])

    def prior_plans(self, z: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        z, plans = tf.repeat(z, noise.shape[1], 0), []
        for drawn in tf.unstack(noise):
            prior = SquashedGaussian(tf.reshape(self.prior(z), [-1, len(drawn), 2 * self.size]))
            plans.append(tf.tanh(prior.mean + tf.exp(prior.log_std) * drawn))
            z = simnorm(self.dynamics(self.joined(z, plans[-1])))
        return tf.stack(plans)

    @hookimpl
    def action_distribution_fn(
        self, policy: Policy, input_dict: SampleBatch, explore: bool, outputs: Outputs, seed: Seed
    ) -> Any:
        if "plan" not in input_dict:
            return None  # In learning, the distribution is the prior's.
        z = policy.forward(input_dict)["latent"]
        suggest = functools.partial(self.prior_plans, z)
        returns = functools.partial(self.returns, policy.config, z)
        seed_or_none = seed if explore else None
        return self.planner.distribution(suggest, returns, input_dict, outputs, seed_or_none)

    @hookimpl
    def stats_fn(self, train_batch: SampleBatch, outputs: Outputs) -> dict[str, Any]:
        names = ("latent_loss", "reward_loss", "value_loss", "end_loss", "entropy")
        stats = {name: outputs[name] for name in names if name in outputs}
        stats |= {"mean_q": outputs["q_values"]} if "q_values" in outputs else {}
        return {name: train_batch.mean(column) for name, column in stats.items()}
