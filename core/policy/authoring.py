"""The half of `Policy` that hooks use."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from gymnasium import spaces

from hookrl.core.agent.engine import Engine
from hookrl.core.base.errors import HookError
from hookrl.core.base.read_only import ReadOnlyCopy
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.batch.schema import InfoColumn, ViewRequirement
from hookrl.core.config import limits
from hookrl.core.config.coerce import whole_number
from hookrl.core.config.schedules import Schedule
from hookrl.core.hooks.manager import HookRelay
from hookrl.core.models.distributions import Distribution
from hookrl.core.ops.transforms import schedule_value
from hookrl.core.xla.variables import variables_of

_Thing = TypeVar("_Thing")
_plain_python = tf.autograph.experimental.do_not_convert


class Authoring:
    """What a hook can ask of its policy."""

    _engine: Engine
    _stop_requested = False

    @property
    def config(self) -> Any:
        """The complete, immutable config."""
        return self._engine.config

    @property
    def observation_space(self) -> spaces.Space[Any]:
        """The space of one observation."""
        return self._engine.observations.space

    @property
    def action_space(self) -> spaces.Space[Any]:
        """The space of one action."""
        return self._engine.actions.reader.space

    @property
    def model(self) -> Any:
        """The Keras model from observations to the action distribution's inputs."""
        return self._engine.model

    @property
    def target_model(self) -> Any:
        """The model's slow copy, or `None` if the algorithm has none."""
        return self._engine.target_model

    @property
    def num_outputs(self) -> int:
        """How many inputs the action space's distribution takes: the width of a model's output."""
        return self._engine.num_outputs

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the model's outputs, as `forward` gives them."""
        return self._engine.output_names

    @property
    def hook(self) -> Any:
        """Calls a hook by name, through every plugin: `policy.hook.td_target(train_batch=...)`."""
        return HookRelay(self._engine.hooks)

    @property
    def tracked(self) -> dict[str, Any]:
        """What was handed to `track`, by name."""
        advice = "To replace a part, change it in place, or override the hook that makes it."
        return ReadOnlyCopy(self._engine.state.tracked(), "policy.tracked", advice)

    def _in_setup(self, method: str) -> Engine:
        if not self._engine.in_setup:
            raise HookError(
                f"policy.{method} can be called only in the setup and make_model hooks."
            )
        return self._engine

    def build_model(
        self,
        heads: int | keras.Layer | Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        *,
        shared: bool = False,
        with_actions: bool = False,
        recurrent: bool = True,
    ) -> Any:
        """A new, built model from the catalog, for this policy's observations.

        Args:
            heads: an output width, a Keras layer, or a dict of those by output name. The default
                is `num_outputs`. The policy's own model needs the output `"action_dist_inputs"`.
            config: changes to the policy's `model` config.
            shared: whether the heads share one encoder, rather than each having its own.
            with_actions: whether the batch's `actions` are an input too, as for a critic.
            recurrent: false leaves out the LSTM, which only the policy's own model can have.
        """
        engine = self._in_setup("build_model")
        model = self.config.model.replace(config)
        limits.check_config({"model": model})
        if not recurrent:
            model = type(model)({key: value for key, value in model.items() if "lstm" not in key})
        return engine.build_model(heads, model, shared, with_actions)

    def track(self, name: str, thing: _Thing, *, target_of: Any = None) -> _Thing:
        """Save and restore a variable, a built model, or a list or dict of them; return it.

        A model with `target_of` becomes a target network of that model: it starts as its copy,
        and follows it by `tau` and `target_network_update_freq`.
        """
        engine = self._in_setup("track")
        if isinstance(thing, keras.Model) and hasattr(thing, "view_requirements"):
            engine.prepare_model(thing)
        if not variables_of(thing):
            raise HookError(
                f"policy.track({name!r}, ...) found no variables in {thing!r}. Pass a tf.Variable, "
                "or a Keras model that has been built."
            )
        engine.state.add(f"tracked/{name}", thing)
        if target_of is not None:
            engine.add_target(target_of, thing)
        return thing

    def add_objective(self, name: str, variables: Any, every: int = 1) -> None:
        """Add a loss with an optimizer of its own, which steps once in `every` updates.

        `variables` are tracked ones, or a model. The `loss` hook is asked with `objective=name`.
        """
        every = whole_number(every, "every", 1)
        self._in_setup("add_objective").add_objective(name, variables, every)

    def add_view(self, name: str, data_col: str, shift: int | str | Sequence[int]) -> None:
        """Add a column that shows `data_col` at other steps: see `ViewRequirement`."""
        self._in_setup("add_view").schema.add_view(name, ViewRequirement(data_col, shift))

    def add_info_column(
        self,
        key: str,
        shape: Sequence[int] = (),
        dtype: Any = "float32",
        *,
        default: Any = None,
        method: str | None = None,
    ) -> None:
        """Bring `info[key]` into batches: as `key` beside `obs`, and `new_<key>` beside `new_obs`.

        Where `info` lacks the key, the environment's `method` of that name is called if it has
        one; else the value is `default`, and without one that is an error.
        """
        kind = tf.as_dtype(dtype)
        kind = tf.float32 if kind.is_floating else tf.bool if kind.is_bool else tf.int32
        schema = self._in_setup("add_info_column").schema
        schema.add_info(key, tf.TensorSpec(shape, kind), InfoColumn(default, method))

    def offer_column(self, name: str) -> None:
        """Say that a hook sets this column only for others, so that nothing has to read it."""
        self._in_setup("offer_column").schema.offered.add(name)

    @_plain_python
    def forward(
        self, batch: SampleBatch, model: Any = None, *, training: bool | None = None
    ) -> dict[str, Any]:
        """A model's outputs on a batch, by name, with its views and recurrent state supplied.

        A plain output is named `"action_dist_inputs"`, and `"state_out"` is always there.
        `training` is by default true in a loss, but for target networks and `batch.next()`.
        Calls with the same inputs and weights share one pass, and so one dropout mask. With
        `training=True`, each call is a pass of its own.
        """
        return self._engine.forward(batch, self.model if model is None else model, training)

    @_plain_python
    def distribution(
        self, batch: SampleBatch, model: Any = None, next: bool = False
    ) -> Distribution:
        """The action distribution at each row, or at its next observation, as the hooks give it."""
        model = self.model if model is None else model
        return self._engine.distribution(batch.next() if next else batch, model, {})[0]

    @_plain_python
    def scheduled(self, schedule: Schedule) -> tf.Tensor:
        """The value that a `Schedule` of the config has now."""
        return schedule_value(schedule, self._engine.timestep)

    @_plain_python
    def check(self, condition: Any, message: str) -> None:
        """In a traced hook, stop with an error unless a tensor is true everywhere.

        Unlike `tf.debugging`, this works under XLA. No action is taken and no weight changes after
        a check has failed.
        """
        self._engine.runtime.faults.check(condition, message)

    def request_stop(self) -> None:
        """End the `train` call that is running, at this report."""
        self._stop_requested = True
