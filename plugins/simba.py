"""SimbaV2 (Lee et al. 2025): `sac` whose features and weights stay on the unit sphere."""

import math
from typing import Any

import keras
import tensorflow as tf

from hookrl import HookRLError, Outputs, Policy, SampleBatch, hookimpl, option
from hookrl.plugins.sac import SAC, SACConfig

SHIFT = 3.0  # The extra coordinate, from which the input's length can be told on the sphere.
EXPANSION = 4
SPREAD = 0.75  # Of the bell curve that stands for a target, in distances between two atoms.


class SimbaConfig(SACConfig):
    """The config of `simba`."""

    lr = 1.5e-3
    lr_decay = 1.0
    target_entropy_per_dim = 0.0
    tau = 0.02
    n_step = 1
    policy_delay = 2
    updates_per_iteration = 4
    train_batch_size = 64
    model = SACConfig().model.replace(fcnet_hiddens=(), fcnet_use_layernorm=False)
    twin_q: bool = option(True, "Learn two critics.")
    actor_width: int = option(64, "Features of the actor.", minimum=1, maximum=2**14)
    actor_blocks: int = option(1, "Residual blocks of the actor.", minimum=0, maximum=100)
    critic_width: int = option(128, "Features of each critic.", minimum=1, maximum=2**14)
    critic_blocks: int = option(1, "Residual blocks of each critic.", minimum=0, maximum=100)
    num_atoms: int = option(101, "Atoms of a critic's distribution.", minimum=2, maximum=10_000)
    v_max: float | None = option(None, "The largest atom, in return scales. None: 8.", above=0)


def on_sphere(x: Any, axis: int = -1) -> tf.Tensor:
    return x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), axis, keepdims=True) + 1e-12)


def linear(units: int) -> Any:
    """Each unit's weights have the length 1, and get it back after every update."""
    return keras.layers.Dense(
        units,
        use_bias=False,
        kernel_initializer=lambda shape, dtype: on_sphere(
            keras.initializers.Orthogonal()(shape, dtype), 0
        ),
        kernel_constraint=lambda kernel: on_sphere(kernel, 0),
    )


class Scaler(keras.layers.Layer):
    """A gain for each feature. It starts at `first`, and learns as a weight of `size` would."""

    def __init__(self, width: int, first: float, size: float) -> None:
        super().__init__()
        self.ratio = first / size
        self.gain = self.add_weight((width,), keras.initializers.Constant(size))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * (self.ratio * self.gain)


class Block(keras.layers.Layer):
    """Moves the features a learnt part of the way towards what a wide MLP makes of them."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        hidden = EXPANSION * width
        self.up, self.down = linear(hidden), linear(width)
        self.scaler = Scaler(hidden, math.sqrt(2 / hidden), math.sqrt(2 / hidden))
        self.share = Scaler(width, 1 / (blocks + 1), 1 / math.sqrt(width))

    def call(self, h: tf.Tensor) -> tf.Tensor:
        proposed = on_sphere(self.down(tf.nn.relu(self.scaler(self.up(h)))))
        return on_sphere(h + self.share(proposed - h))


class Network(keras.layers.Layer):
    def __init__(self, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.embedding = linear(width)
        self.scaler = Scaler(width, math.sqrt(2 / width), math.sqrt(2 / width))
        self.blocks = [Block(width, blocks) for _ in range(blocks)]
        self.head = [linear(width), Scaler(width, 1.0, 1.0), linear(outputs)]
        self.bias = self.add_weight((outputs,), "zeros")

    def build(self, *shapes: Any) -> None:
        """Nothing more of its own: its layers are built by its first call."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = on_sphere(tf.pad(x, [(0, 0), (0, 1)], constant_values=SHIFT))
        h = on_sphere(self.scaler(self.embedding(x)))
        for layer in (*self.blocks, *self.head):
            h = layer(h)
        return h + self.bias


def atoms_of(policy: Policy) -> tf.Tensor:
    most = policy.config.v_max or 8.0
    return tf.linspace(-most, most, policy.config.num_atoms) * policy.return_scale


def logits_of(policy: Policy, batch: SampleBatch, critic: Any) -> tf.Tensor:
    """`[rows, critics, atoms]`."""
    outputs = policy.forward(batch, critic)
    return tf.stack([outputs[name] for name in outputs if name != "state_out"], 1)


def mean_of(policy: Policy, logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.nn.softmax(logits) * atoms_of(policy), -1)


class Simba(SAC):
    """SimbaV2: `sac` with residual networks on the unit sphere, and distributions as values."""

    Config = SimbaConfig

    @hookimpl(specname="validate_spaces")
    def need_a_scale(self, config: SimbaConfig) -> None:
        if not config.normalize_rewards and config.v_max is None:
            raise HookRLError("Without normalize_rewards, set v_max above the size of any return.")

    @hookimpl(specname="setup")
    def track_ends(self, policy: Policy) -> None:
        policy.track("has_terminated", tf.Variable(0.0, trainable=False))

    @hookimpl(specname="extra_learn_fetches_fn")
    def notice_ends(self, policy: Policy, train_batch: SampleBatch) -> None:
        seen = policy.tracked["has_terminated"]
        ends = train_batch.mean(tf.cast(train_batch["terminateds"], tf.float32))
        seen.assign(tf.maximum(seen, tf.sign(ends)))

    def trusted(self, policy: Policy, values: tf.Tensor) -> tf.Tensor:
        """Caution pays where a mistake can end the episode. Elsewhere it only slows learning."""
        is_cautious = policy.tracked["has_terminated"] > 0
        return tf.where(is_cautious, tf.reduce_min(values, 1), tf.reduce_mean(values, 1))

    def values_all_actions(self, policy: Policy) -> bool:
        return False

    @hookimpl
    def make_model(self, policy: Policy, config: SimbaConfig) -> Any:
        outputs = 1 if config.model.points_at else policy.num_outputs
        return policy.build_model(Network(config.actor_width, config.actor_blocks, outputs))

    @hookimpl
    def make_critic(self, policy: Policy) -> Any:
        config = policy.config
        sizes = config.critic_width, config.critic_blocks, config.num_atoms
        heads = {name: Network(*sizes) for name in ["q1", "q2"][: 1 + config.twin_q]}
        return policy.build_model(heads, with_actions=True, role="critic")

    @hookimpl
    def critic_values(self, policy: Policy, train_batch: SampleBatch, critic: Any) -> tf.Tensor:
        values = mean_of(policy, logits_of(policy, train_batch, critic))
        return values * policy.return_scale_of(critic) / policy.return_scale

    @hookimpl
    def critic_loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        """The cross-entropy to a bell curve around the target (Farebrother et al. 2024)."""
        z = atoms_of(policy)
        target = tf.stop_gradient(policy.hook.td_target(train_batch=train_batch))
        wanted = tf.nn.softmax(-0.5 * tf.square((z - target[:, None]) / (SPREAD * (z[1] - z[0]))))
        logits = logits_of(policy, train_batch, policy.tracked["critic"])
        costs = -tf.reduce_sum(wanted[:, None] * tf.nn.log_softmax(logits), [1, 2])
        q_tm1 = mean_of(policy, logits)
        outputs.update(q_values=q_tm1, td_error=tf.reduce_mean(q_tm1, 1) - target)
        # In the units of a squared error, as `loss_powers` has it.
        return train_batch.mean(train_batch["weights"] * costs) * tf.square(policy.return_scale)
