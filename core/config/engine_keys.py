"""The config keys that the engine itself reads."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

from hookrl.core.base.errors import ConfigError
from hookrl.core.config.options import Config, option, updated
from hookrl.core.config.values import Schedule

Activation = Literal["relu", "tanh", "elu", "gelu", "silu", "swish", "leaky_relu", "linear"]
ExplorationType = Literal[
    "EpsilonGreedy",
    "SoftQ",
    "StochasticSampling",
    "GaussianNoise",
    "OrnsteinUhlenbeckNoise",
    "Random",
]


class ModelConfig(Config):
    """The `model` keys, from which hookrl builds its models."""

    fcnet_hiddens: tuple[int, ...] = option((64, 64), "Widths of the dense layers.", minimum=1)
    fcnet_activation: Activation = option("relu", "Activation of the dense layers.")
    fcnet_kernel_initializer: Literal["fan_in_uniform", "orthogonal", "glorot_uniform"] = option(
        "fan_in_uniform", "How hidden and convolutional layers start."
    )
    fcnet_use_layernorm: bool = option(False, "Layer normalisation before each activation.")
    conv_filters: tuple[tuple[int, int, int], ...] | None = option(
        None, "[filters, kernel, stride] of each convolution. None: by image size.", minimum=1
    )
    conv_padding: Literal["valid", "same", "same_but_last"] = option(
        "valid", "same pads each convolution's input with zeros.", needs="conv_filters"
    )
    share_encoder: bool = option(
        False, "One encoder for the actor and the critics, which train it."
    )
    framestack: int = option(1, "Observations that the model sees at once.", minimum=1)
    max_items: int | None = option(
        None,
        "The most elements of a Sequence, or nodes of a Graph. None: 32, or with points_at the "
        "number of actions.",
        minimum=1,
    )
    max_edges: int | None = option(
        None, "The most edges of a Graph. None: four times max_items.", minimum=1
    )
    element_size: int = option(32, "Features of each element, node or character.", minimum=1)
    element_layers: int | None = option(
        None, "Layers of attention, or hops in a Graph. None: 1 layer, or 4 hops.", minimum=0
    )
    points_at: str | None = option(
        None, "The key of the Sequence or Graph among whose elements the action chooses."
    )
    use_lstm: bool = option(False, "Put a memory after the dense layers, by default an LSTM.")
    lstm_cell_size: int = option(64, "Width of the memory.", minimum=1, needs="use_lstm")
    lstm_use_prev_action: bool = option(False, "Feed the previous action to the model.")
    lstm_use_prev_reward: bool = option(False, "Feed the previous reward to the model.")
    bypass_memory: tuple[str, ...] = option(
        (), "The keys of a Dict observation that skip any memory, and join its output."
    )
    max_seq_len: int = option(16, "Steps in a recurrent model's training sequence.", minimum=1)


class ExplorationConfig(Config):
    """The `exploration_config` keys. Each but the first two belongs to one or two types."""

    type: ExplorationType = option("StochasticSampling", "How actions are chosen in training.")
    random_timesteps: int = option(0, "Act uniformly at random for this many steps.", minimum=0)
    initial_epsilon: float = option(1.0, "EpsilonGreedy: ε at first.", minimum=0, maximum=1)
    final_epsilon: float = option(0.02, "EpsilonGreedy: ε at last.", minimum=0, maximum=1)
    epsilon_timesteps: int | None = option(
        10_000,
        "EpsilonGreedy: steps over which ε falls. None: a quarter of the run, or 10,000 if more.",
        minimum=1,
    )
    epsilon_schedule: Schedule | None = option(None, "EpsilonGreedy: replaces the three above.")
    temperature: Schedule = option(1.0, "SoftQ: divides the Q-values, in reward scales.")
    stddev: Schedule = option(0.1, "Both noises: their scale, where the action range is ±1.")
    ou_theta: float = option(
        0.15, "OrnsteinUhlenbeckNoise: the pull back to zero.", minimum=0, maximum=1
    )

    _KEYS_BY_TYPE: ClassVar[dict[str, tuple[str, ...]]] = {
        "EpsilonGreedy": (
            "initial_epsilon",
            "final_epsilon",
            "epsilon_timesteps",
            "epsilon_schedule",
        ),
        "SoftQ": ("temperature",),
        "GaussianNoise": ("stddev",),
        "OrnsteinUhlenbeckNoise": ("stddev", "ou_theta"),
    }

    def _keys_in_use(self) -> tuple[str, ...]:
        return ("type", "random_timesteps", *self._KEYS_BY_TYPE.get(self.type, ()))

    def _check_changes(self, earlier: Self, path: str) -> None:
        in_use = self._keys_in_use()
        for key in self:
            if key not in in_use and self[key] not in (earlier[key], self._options[key].default):
                raise ConfigError(
                    f"{path}.{key} has no effect with the type {self.type}, which reads "
                    f"{', '.join(in_use[1:])}.",
                    f"{path}.{key}",
                )

    def to_dict(self) -> dict[str, Any]:
        in_use = self._keys_in_use()
        return {key: value for key, value in super().to_dict().items() if key in in_use}


class ReplayBufferConfig(Config):
    """The `replay_buffer_config` keys."""

    capacity: int | None = option(
        100_000, "Steps that replay keeps. None: the run's, from 100,000 up to 2 GB.", minimum=1
    )
    prioritized_replay: bool = option(False, "Sample by the size of the last TD error.")
    prioritized_replay_alpha: float = option(
        0.6, "Exponent of the priorities.", minimum=0, needs="prioritized_replay"
    )
    prioritized_replay_beta: Schedule = option(
        0.4, "Exponent of the importance weights.", needs="prioritized_replay"
    )
    prioritized_replay_eps: float = option(
        1e-6, "Added to each |TD error|.", above=0, needs="prioritized_replay"
    )
    replay_burn_in: int = option(
        0, "Steps that refresh a recurrent model's stored state before a sequence.", minimum=0
    )


class AlgorithmConfig(Config):
    """The keys that every algorithm has."""

    seed: int | None = option(None, "Seeds everything in a run. None: drawn anew.", minimum=0)
    gamma: float = option(0.99, "Discount factor.", minimum=0, maximum=1)
    lr: float = option(3e-4, "Learning rate of every objective.", minimum=0)
    lr_schedule: Schedule | None = option(None, "The learning rate by timestep; replaces lr.")
    lr_decay: float = option(
        0.0,
        "The last share of a long call of train, over which a constant rate falls to 0.",
        minimum=0,
        maximum=1,
        formerly=0.0,
    )
    adam_epsilon: float = option(1e-8, "The ε of the default optimizer.", above=0)
    grad_clip: float | None = option(None, "Limit of the gradients. None: no clipping.", above=0)
    grad_clip_by: Literal["value", "norm", "global_norm"] = option(
        "global_norm", "What grad_clip limits."
    )
    model: ModelConfig = option(ModelConfig(), "The built-in model.")
    exploration_config: ExplorationConfig = option(ExplorationConfig(), "Exploration.")
    observation_filter: Literal["auto", "MeanStdFilter", "NoFilter"] = option(
        "auto", "auto: the built-in model standardises its inputs. MeanStdFilter: so does your own."
    )
    normalize_rewards: bool = option(True, "Scale values and losses by the spread of the return.")
    clip_rewards: bool | float = option(
        False, "true: learn from the sign of each reward. A number: clip to ± that.", minimum=0
    )
    normalize_actions: bool = option(True, "Hooks see a bounded Box action as ranging over ±1.")
    num_envs: int = option(1, "Copies of the environment (in each runner).", minimum=1)
    rollout_fragment_length: int = option(1, "Steps of each copy in an iteration.", minimum=1)
    gym_env_vectorize_mode: Literal["sync", "async"] = option(
        "sync", "async steps the copies in other processes."
    )
    num_env_processes: int | None = option(
        None,
        "Processes for async copies. None: one a core if copies can share, else one a copy.",
        minimum=1,
    )
    max_env_restarts: int = option(
        0,
        "How often each copy is replaced if it raises or dies. Its episode is truncated.",
        minimum=0,
    )
    num_env_runners: int = option(0, "Ray actors that collect steps. 0: this process.", minimum=0)
    async_env_runners: bool = option(
        False, "Runners act on while the learner learns.", needs="num_env_runners"
    )
    device: Literal["auto", "cpu", "gpu"] = option(
        "auto", "Where the policy runs. auto: on a GPU if there is one and the model is large."
    )
    num_devices: int = option(1, "GPUs, or else logical CPUs, that share each update.", minimum=1)
    execution: Literal["auto", "fused", "stepwise", "eager"] = option(
        "auto", "What drives training. auto: the fastest that works."
    )
    extensions: Mapping[str, Mapping[str, object]] = option({}, "Each extension's config, by name.")

    def _overridden_keys(self) -> Iterator[str]:
        if self.lr_schedule is not None and self.lr != self._options["lr"].default:
            yield "lr has no effect beside lr_schedule."
        if self.lr_schedule is not None and self.lr_decay not in (0, type(self)().lr_decay):
            yield "lr_decay has no effect beside lr_schedule."
        if self.grad_clip is None and self.grad_clip_by != self._options["grad_clip_by"].default:
            yield "grad_clip_by has no effect without grad_clip."
        if self.num_env_processes and not steps_in_processes(self):
            yield "num_env_processes has no effect without gym_env_vectorize_mode async."


def steps_in_processes(config: AlgorithmConfig) -> bool:
    return config.gym_env_vectorize_mode == "async" or bool(config.get("overlap_updates"))


class ReplayConfig(AlgorithmConfig):
    """The keys of an algorithm whose source is `Replay`."""

    train_batch_size: int = option(32, "Steps in each sampled minibatch.", minimum=1)
    updates_per_iteration: int = option(1, "Updates after each fragment.", minimum=1)
    num_steps_sampled_before_learning_starts: int = option(
        1000, "Steps before the first update.", minimum=0
    )
    overlap_updates: bool = option(
        False, "Step the copies in other processes while it updates. Actions lag by those updates."
    )
    n_step: int = option(1, "Rewards summed before bootstrapping.", minimum=1)
    dataset_n_step: int | None = option(
        None,
        "n_step on a dataset, whose later actions are another policy's. It follows n_step if it "
        "is None, or if you set only n_step.",
        minimum=1,
        formerly=None,
    )
    demonstration_fraction: float = option(
        0.5, "The share of each batch that is from demonstrations or logs.", minimum=0, maximum=1
    )
    replay_buffer_config: ReplayBufferConfig = option(ReplayBufferConfig(), "Replay.")


class RolloutConfig(AlgorithmConfig):
    """The keys of an algorithm whose source is `Rollouts`."""

    num_envs = 8
    rollout_fragment_length = 128
    num_epochs: int = option(1, "Passes over each rollout.", minimum=1)
    minibatch_size: int | None = option(None, "Steps in each update. None: all.", minimum=1)


class TargetConfig(AlgorithmConfig):
    """The keys of an algorithm that has target networks."""

    tau: float = option(1.0, "Share of the online weights in a target update.", above=0, maximum=1)
    target_network_update_freq: int = option(
        500, "Environment steps between target updates. 0: after every update.", minimum=0
    )


class Edition(NamedTuple):
    """A stored policy keeps the networks that it was made with, however often it is saved again.

    Attributes:
        number: the format of that time.
        filtered: how many leaves of its observation it standardised, if that is known.
    """

    number: int = 3
    filtered: int | None = None

    @property
    def is_old(self) -> bool:
        """Whether it standardised fewer inputs, and scaled the rewards in place of the values."""
        return self.number < 3

    def filters_integers(self, floats: int) -> bool:
        """Given how many of its standardised leaves are floats."""
        return self.number > 1 if self.filtered is None else self.filtered > floats


def with_model(config: AlgorithmConfig, model: ModelConfig) -> AlgorithmConfig:
    """A config with other `model` keys, which the algorithm need not have accepted as its own."""
    return updated(config, {"model": model}, "", validate=False)
