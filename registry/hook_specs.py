"""Every hook that the engine calls. These signatures and docstrings are the reference."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from hookrl.core.hooks.plugins import spec_with

if TYPE_CHECKING:  # Listing plugins must not import TensorFlow.
    from collections.abc import Mapping

    import keras
    import tensorflow as tf
    from gymnasium.spaces import Space

    from hookrl.core.batch.sample_batch import SampleBatch
    from hookrl.core.config.engine_keys import AlgorithmConfig
    from hookrl.core.envs.wrappers import TrainingEnvs
    from hookrl.core.loop.group import Episode
    from hookrl.core.models.catalog import Role
    from hookrl.core.models.distributions import DistributionClass
    from hookrl.core.ops.nests import Outputs, Seed, Tensor
    from hookrl.core.parts.objectives import Gradients
    from hookrl.core.policy.policy import Policy
    from hookrl.core.replay.sources import Source
    from hookrl.core.replay.timeline import Timeline
    from hookrl.core.runs.evaluate import EvalResult


class EngineHooks:
    """An implementation names only the arguments that it wants. Each call has its own `seed`."""

    @spec_with("all", traced=False)
    def validate_spaces(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: AlgorithmConfig,
        policy: Policy,
    ) -> None:
        """Raise `hookrl.HookRLError` if the spaces or the config don't suit this plugin."""

    @spec_with("first", traced=False)
    def make_model(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: AlgorithmConfig,
        policy: Policy,
    ) -> keras.Model | None:
        """Return a new Keras 3 model from observations to the action distribution's inputs.

        It is called a second time for a target network. Default: the built-in model.
        """

    @spec_with("first", traced=False)
    def make_encoder(
        self, role: Role, observation_space: Space[Any], config: AlgorithmConfig, policy: Policy
    ) -> keras.Layer | None:
        """Return a new Keras layer from observations to one vector of features for each row.

        It is asked once for each network of a built-in model. `role` is `"policy"`, `"value"` or
        `"critic"`. The layer gets observations in their space's structure, with an axis of frames
        after the rows if `model.framestack` is above 1. A critic's actions join its vector, and the
        `fcnet_hiddens` layers follow. Default: standardised inputs, convolutions for images, and
        one-hots for indices.

        A layer with `column_specs`, a dict of `tf.TensorSpec`s by column name, gets a dict of those
        columns and `"obs"`. With `model.points_at` it gives a pair: the vector, and the `[rows,
        elements, features]` of the part that is pointed at.
        """

    @spec_with("first", traced=False)
    def make_memory(
        self, role: Role, config: AlgorithmConfig, policy: Policy
    ) -> keras.Layer | None:
        """Return a new recurrent cell, to follow the `fcnet_hiddens` layers of one network.

        Like Keras's cells, it has a `state_size`, and `call(inputs, states)` gives `(outputs,
        states)` for one step. An episode starts from zeros. It may also have a method
        `unroll(inputs, states, starts)`, which gives the same for each `[time, sequence]` step at
        once. Each of the two gets a `seed` if it has that argument. With `keeps_windows = True`,
        each state holds the latest steps along its first axis, and only its last entry is stored.
        Default: an LSTM with `model.use_lstm`, and else no memory.
        """

    @spec_with("first", traced=False)
    def make_source(
        self, config: AlgorithmConfig, num_envs: int, sequence_length: int, policy: Policy
    ) -> Source | None:
        """Return a new `Source`, when training first needs one. Default: the algorithm's."""

    @spec_with("all", traced=False)
    def setup(self, policy: Policy) -> None:
        """Make variables and models and `policy.track` them; add objectives, views and columns.

        The algorithm's runs first, then the others in the order in which they were given.
        """

    @spec_with("first", traced=False)
    def optimizer(
        self, objective: str, config: AlgorithmConfig, policy: Policy
    ) -> keras.Optimizer | None:
        """Return a new Keras optimizer for the objective of that name. Default: Adam."""

    @spec_with("lcm", traced=False)
    def get_batch_divisibility_req(self, policy: Policy) -> int | None:
        """Return a number that must divide the size of every train batch."""

    @spec_with("first")
    def action_distribution_fn(
        self,
        model: keras.Model,
        obs_batch: Any,
        state_batches: list[Tensor],
        input_dict: SampleBatch,
        explore: bool,
        timestep: Tensor,
        is_training: bool,
        outputs: Outputs,
        policy: Policy,
        seed: Seed,
    ) -> tuple[Tensor, DistributionClass, list[Tensor]] | None:
        """Return `(dist_inputs, dist_class, state_out)`, for acting and `policy.distribution`.

        Run `model`, which may be the target network, with `policy.forward(input_dict, model)`,
        whose result also has the `"state_out"`. `dist_class(dist_inputs)` must give a
        `Distribution`. `explore` and `is_training` are Python bools. Default: the model's output,
        with the action space's distribution.
        """

    @spec_with("first")
    def action_sampler_fn(
        self,
        model: keras.Model,
        obs_batch: Any,
        state_batches: list[Tensor],
        input_dict: SampleBatch,
        explore: bool,
        timestep: Tensor,
        is_training: bool,
        outputs: Outputs,
        policy: Policy,
        seed: Seed,
    ) -> tuple[Any, Tensor | None, Tensor | None, list[Tensor] | None] | None:
        """Return `(actions, logp, dist_inputs, state_out)`; all but `actions` may be `None`.

        Actions are in the policy's units: indices from 0, and ±1 for a bounded `Box`. Setting
        `outputs["env_actions"]`, in the environment's units, changes what the environment gets
        but not what is learnt from. Default: the distribution, then exploration.
        """

    @spec_with("merged")
    def extra_action_out_fn(
        self,
        model: keras.Model,
        input_dict: SampleBatch,
        outputs: Outputs,
        policy: Policy,
        seed: Seed,
    ) -> Mapping[str, Any] | None:
        """Return a dict of tensors, one row per action. They join `extra` and become columns."""

    @spec_with("chained")
    def postprocess_trajectory(
        self,
        sample_batch: SampleBatch,
        policy: Policy,
        seed: Seed,
        other_agent_batches: Mapping[Any, SampleBatch] = MappingProxyType({}),
    ) -> Mapping[str, Any] | None:
        """Add or change columns of a `[time, env]` fragment, once, before it is learnt from.

        `terminateds` and `truncateds` mark episode ends. Extensions run before the algorithm.
        `other_agent_batches` has each other agent's fragment of the same steps, in which `valid`
        is false where it didn't act.
        """

    @spec_with("chained")
    def relabel(
        self, train_batch: SampleBatch, timeline: Timeline, policy: Policy, seed: Seed
    ) -> Mapping[str, Any] | None:
        """Change sampled steps while they are raw: before n-step returns and clipping.

        It is called for each of the `n_step` steps of a return, with the same `seed`. A step that
        it marks as terminated ends the return. `learn_on_batch` has no timeline, and skips it.
        """

    @spec_with("chained")
    def prepare_batch(
        self, train_batch: SampleBatch, policy: Policy, seed: Seed
    ) -> Mapping[str, Any] | None:
        """Change each sampled minibatch. With rollouts, the advantages are already computed.

        `discounts` follow a change to `terminateds`, and stacked frames one to `obs` or `new_obs`.
        """

    @spec_with("chained", passes_value=True)
    def transform_observation(self, obs: Any, policy: Policy, seed: Seed) -> Any:
        """Return a batch of observations as the losses are to see them, in the same shapes.

        It runs after `prepare_batch`, and never in acting. The frames of a stack come one by one
        with the same `seed`, and `new_obs` has another seed than `obs`.
        """

    @spec_with("first")
    def loss(
        self,
        model: keras.Model,
        dist_class: DistributionClass,
        train_batch: SampleBatch,
        outputs: Outputs,
        objective: str,
        policy: Policy,
        seed: Seed,
    ) -> Tensor | None:
        """Return the scalar loss of an objective, or `None` to leave it to the next plugin.

        One that doesn't ask for `objective` serves the primary objective only. `outputs` is a dict
        that lives for one update: put there what other hooks may want. `dist_class(inputs)` gives
        the distribution at the batch's `obs`, with their mask; `policy.distribution` is simpler.
        """

    @spec_with("summed")
    def extra_loss(
        self,
        model: keras.Model,
        dist_class: DistributionClass,
        train_batch: SampleBatch,
        outputs: Outputs,
        objective: str,
        policy: Policy,
        seed: Seed,
    ) -> Tensor | None:
        """Return a scalar to add to the loss. It runs after `loss`.

        One that doesn't ask for `objective` serves the primary objective, unless its term reaches
        only other objectives' variables: then it serves those objectives.
        """

    @spec_with("first")
    def compute_gradients_fn(
        self,
        tape: tf.GradientTape,
        optimizer: keras.Optimizer,
        loss: Tensor,
        variables: list[keras.Variable],
        objective: str,
        policy: Policy,
        seed: Seed,
    ) -> list[tuple[Tensor | None, keras.Variable]] | None:
        """Return `[(gradient, variable), ...]`, which the engine then clips.

        A gradient may be `None`. `loss` has been divided as the algorithm's `loss_powers` say.
        Default: those of the tape, which is persistent.
        """

    @spec_with("first", none_answers=True)
    def apply_gradients_fn(
        self,
        optimizer: keras.Optimizer,
        grads: list[tuple[Tensor, keras.Variable]],
        objective: str,
        policy: Policy,
        seed: Seed,
    ) -> None:
        """Apply `grads`, a list of `(clipped gradient, variable)`. Default: the optimizer does."""

    @spec_with("merged")
    def stats_fn(
        self, train_batch: SampleBatch, outputs: Outputs, policy: Policy, seed: Seed
    ) -> Mapping[str, Tensor] | None:
        """Return a dict of scalars, which join `learner_stats` and the run's metrics."""

    @spec_with("merged")
    def grad_stats_fn(
        self,
        train_batch: SampleBatch,
        outputs: Outputs,
        grads: Gradients | dict[str, Gradients],
        policy: Policy,
        seed: Seed,
    ) -> Mapping[str, Tensor] | None:
        """Like `stats_fn`, with the clipped `grads` as `compute_gradients` would return them."""

    @spec_with("merged")
    def extra_learn_fetches_fn(
        self, train_batch: SampleBatch, outputs: Outputs, policy: Policy, seed: Seed
    ) -> Mapping[str, Any] | None:
        """Return a dict of tensors for `learn_on_batch` to return beside `learner_stats`."""

    @spec_with("all")
    def after_update(self, outputs: Outputs, policy: Policy, seed: Seed) -> None:
        """Change tracked state after each update; `policy.num_grad_updates` already counts it."""

    @spec_with("all", traced=False, is_callback=True)
    def on_train_start(self, envs: TrainingEnvs | None, policy: Policy) -> None:
        """Called when `train` begins.

        `envs` has the training copies of the environment, with `num_envs`, `call`, `get_attr` and
        `set_attr` as a gymnasium `VectorEnv` has. It is `None` on a dataset or a `TensorEnv`.
        """

    @spec_with("all", traced=False, is_callback=True)
    def on_episode_end(self, episode: Episode, envs: TrainingEnvs | None, policy: Policy) -> None:
        """Called at each report with each `Episode` that ended since the last one."""

    @spec_with("all", traced=False, is_callback=True)
    def on_evaluation(self, result: EvalResult, envs: TrainingEnvs | None, policy: Policy) -> None:
        """Called with the `EvalResult` of each evaluation in `train`, before `on_train_result`."""

    @spec_with("all", traced=False, extends_result=True, is_callback=True)
    def on_train_result(
        self, result: dict[str, Any], envs: TrainingEnvs | None, policy: Policy
    ) -> Mapping[str, float] | None:
        """Called at each report with its dict of metrics. `policy.request_stop()` ends training.

        Numbers that it adds to `result`, or returns in a dict, are logged with the rest.
        """

    @spec_with("all", traced=False, is_callback=True)
    def on_train_end(
        self, result: dict[str, Any], envs: TrainingEnvs | None, policy: Policy
    ) -> None:
        """Called with the last report's metrics when `train` ends without an error."""
