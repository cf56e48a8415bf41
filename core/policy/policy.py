"""`Policy`: an algorithm with its hooks, built for one pair of spaces."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.state import assign_values, read_values
from hookrl.core.base import keras_settings
from hookrl.core.base.errors import DataError, HookError, HookRLError
from hookrl.core.base.read_only import ReadOnlyCopy
from hookrl.core.base.run_layout import is_run
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.batch.schema import ViewRequirement
from hookrl.core.hooks.checks import read_specs
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.hooks.specs import EngineHooks
from hookrl.core.hooks.tenancy import Tenancy
from hookrl.core.policy import assembly, checkpoint, model_origins
from hookrl.core.policy.acting import Acting
from hookrl.core.policy.authoring import Authoring
from hookrl.core.policy.export import export
from hookrl.core.policy.learning import Learning


class Policy(Authoring):
    """An algorithm with its hooks, built for one pair of spaces. `get_policy` gives its class.

    Args:
        observation_space: the space of one observation.
        action_space: the space of one action.
        config: a dict of the keys that differ from the algorithm's defaults, or a config.
        hooks: objects, modules or names of installed extensions. The last one goes first.
        existing_model: another policy's `model`, to share instead of making one.

    Attributes:
        algorithm: the `Algorithm` class, to inherit from for a variant of it.
    """

    algorithm: ClassVar[type[Algorithm]]
    _origin: ClassVar[tuple[str, str]]
    _resolver: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        hooks = read_specs(EngineHooks)
        if getattr(cls, "algorithm", None) and cls.algorithm.hookspecs:
            hooks |= read_specs(cls.algorithm.hookspecs)
        for base in cls.__mro__:
            for name in set(vars(base)) & set(hooks) if base is not Policy else ():
                raise HookError(
                    f"{base.__name__}.{name} would never be called: a Policy is not customised by "
                    f"subclassing. Write a class with `@hookimpl def {name}(self, ...)`, and pass "
                    "an instance of it as hooks=[...]."
                )

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        config: Mapping[str, Any] | None = None,
        *,
        hooks: Sequence[Any] = (),
        existing_model: Any = None,
    ) -> None:
        if not hasattr(self, "algorithm"):
            raise HookRLError("Policy has no algorithm. Use hookrl.get_policy(name)(...).")
        algorithm, resolver = self.algorithm, self._resolver
        keras_settings.check_backend()
        assembly.check_algorithm(algorithm)
        assembly.check_spaces(algorithm, self._origin[0], observation_space, action_space, resolver)
        plugins, self._hook_records = assembly.resolve_hooks(hooks, resolver)
        tenancies = {id(plugin): Tenancy(plugin) for plugin in plugins}
        resolved = assembly.resolve_config(algorithm, config, plugins)
        self._hooks_to_send = assembly.pack_hooks(plugins, self._hook_records, resolved)
        self._in_fused_program = False
        self._training: Any = None
        self._checkpoint_id: str | None = None
        self._engine = Engine(
            self, algorithm(), plugins, tenancies, observation_space, action_space, resolved
        )
        with keras_settings.naming_precision():
            self._engine.build(existing_model)
        for tenancy in tenancies.values():
            tenancy.settle()
        self._shares_model = existing_model is not None
        model_origins.note_model(self)
        self._acting, self._learning = Acting(self._engine), Learning(self._engine)

    def _idle(self) -> Engine:
        """The engine, unless the caller is an environment inside this policy's own program."""
        if self._in_fused_program:
            raise HookRLError(
                "The policy was used while its fused training program was running, which would "
                'deadlock. Give the environment a policy of its own, or set execution="stepwise".'
            )
        return self._engine

    def _counter(self, variable: tf.Variable) -> Any:
        return variable.read_value() if self._idle().runtime.in_graph_call else int(variable)

    @property
    def global_timestep(self) -> Any:
        """Steps acted so far: an int, or in a traced hook a tensor.

        Evaluation doesn't count, nor do actions that an environment or hook asks for in `train`.
        """
        return self._counter(self._engine.timestep)

    @property
    def num_grad_updates(self) -> Any:
        """Minibatches learnt from so far: an int, or in a traced hook a tensor."""
        return self._counter(self._engine.num_grad_updates)

    @property
    def view_requirements(self) -> dict[str, ViewRequirement]:
        """The columns that are stored, and the views of them that hooks read."""
        advice = "Call policy.add_view in setup."
        return ReadOnlyCopy(self._engine.schema.requirements(), "policy.view_requirements", advice)

    def get_initial_state(self) -> list[Any]:
        """The `state` at an episode's start: the model's, then that of views and noise."""
        return [part.copy() for part in self._acting.initial_state]

    def compute_single_action(
        self,
        obs: Any,
        state: Sequence[Any] | None = None,
        *,
        explore: bool | None = None,
        prev_action: Any = None,
        prev_reward: float | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """`(action, state, extra)` for one observation, as the environment gives and takes them.

        Pass each `state` back at the next step, and `None` at an episode's start. It remembers the
        previous action; `prev_reward` and `info` are needed only if a hook or model reads them.
        `explore` is by default true.
        """
        self._idle()
        given = {"obs": obs, "state_in": state, "infos": info}
        given.update(prev_actions=prev_action, prev_rewards=prev_reward)
        columns = self._acting.columns(given, batched=False)
        explore = explore is None or bool(explore)
        action, state_out, extra = self._acting.act(columns, explore, batched=False)
        return self._engine.actions.value(action), state_out, extra

    def compute_actions(
        self,
        obs_batch: Any,
        state_batches: Sequence[Any] | None = None,
        *,
        explore: bool | None = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        info_batch: Any = None,
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """`compute_single_action` for a batch: a nest of arrays, or a list of observations."""
        given = {"obs": obs_batch, "state_in": state_batches, "infos": info_batch}
        given.update(prev_actions=prev_action_batch, prev_rewards=prev_reward_batch)
        return self.compute_actions_from_input_dict(given, explore=explore)

    def compute_actions_from_input_dict(
        self, input_dict: Mapping[str, Any], *, explore: bool | None = None
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """`compute_actions` for columns: `obs`, and any of `state_in`, views and `info` columns."""
        self._idle()
        columns = self._acting.columns(input_dict, batched=True)
        return self._acting.act(columns, explore is None or bool(explore))

    def compute_log_likelihoods(
        self,
        actions: Any,
        obs_batch: Any,
        state_batches: Sequence[Any] | None = None,
        *,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        info_batch: Any = None,
    ) -> Any:
        """Log-probabilities under the action distribution, before exploration.

        Actions are in the environment's units; a density is that of the policy's units.
        """
        self._idle()
        given = {"obs": obs_batch, "state_in": state_batches, "infos": info_batch}
        given.update(prev_actions=prev_action_batch, prev_rewards=prev_reward_batch)
        return self._acting.log_likelihoods(actions, self._acting.columns(given, batched=True))

    def postprocess_trajectory(self, batch: Mapping[str, Any]) -> SampleBatch:
        """One episode's batch, with its views and with what the hooks of that name add."""
        self._idle()
        return self._learning.postprocess(batch)

    def learn_on_batch(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Make one update, and return `learner_stats` and what `extra_learn_fetches_fn` adds.

        `actions` are in the environment's units; the column `policy_actions` from `extra`, if it
        is there, gives them as they were before clipping. Target networks are left alone.
        """
        self._idle()
        return self._learning.learn(batch)

    def compute_gradients(self, batch: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The clipped gradients, and what `learn_on_batch` would return.

        They are a list in the order of the objective's variables; with several objectives, a dict
        of lists by name, all at the current weights.
        """
        self._idle()
        return self._learning.gradients(batch)

    def apply_gradients(self, grads: Any) -> None:
        """Make one update with gradients like those that `compute_gradients` returns."""
        self._idle()
        self._learning.apply(grads)

    def load_batch_into_buffer(self, batch: Mapping[str, Any], buffer_index: int = 0) -> int:
        """Check a batch and put it on the devices once. Returns its rows, padding included."""
        return self._learning.load(batch, buffer_index)

    def get_num_samples_loaded_into_buffer(self, buffer_index: int = 0) -> int:
        """The rows of the loaded batch, padding included."""
        return self._learning.loaded(buffer_index)

    def learn_on_loaded_batch(
        self, offset: int = 0, buffer_index: int = 0, *, size: int | None = None
    ) -> dict[str, Any]:
        """`learn_on_batch` for `size` loaded rows, by default the config's batch size."""
        self._idle()
        return self._learning.learn_loaded(offset, size, buffer_index)

    def update_target(self, tau: float | None = None) -> None:
        """Move every target network towards its model, by default by the config's `tau`."""
        learner = self._idle().learner
        if not learner.targets:
            raise HookRLError(f"{self._origin[0]} has no target network.")
        learner.update_targets(self.config.replace({} if tau is None else {"tau": tau}).tau)

    def get_weights(self, *, flat: bool = False) -> Any:
        """Copies of the models, targets, tracked state and normalisers, as a dict by name.

        With `flat`, their floating-point values as one float64 vector.
        """
        values = read_values(self._idle().state.weights())
        if not flat:
            return values
        return np.concatenate(
            [x.ravel() for x in values.values() if x.dtype.kind == "f"], dtype=float
        )

    def set_weights(self, weights: Any) -> None:
        """Take what `get_weights` gave, as a dict or flat. On a mismatch, nothing changes."""
        variables = self._idle().state.weights()
        if not isinstance(weights, Mapping):
            variables = {n: v for n, v in variables.items() if tf.as_dtype(v.dtype).is_floating}
            ends = np.cumsum([int(np.prod(v.shape)) for v in variables.values()])
            if not isinstance(weights, np.ndarray) or weights.shape != (ends[-1],):
                raise DataError(f"Weights are a dict by name, or one array of {ends[-1]} numbers.")
            parts = zip(variables.items(), np.split(weights, ends[:-1]), strict=True)
            weights = {name: part.reshape(variable.shape) for (name, variable), part in parts}
        assign_values(variables, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `hookrl.load` opens, replacing an earlier save there atomically."""
        self._idle()
        if is_run(Path(path)):
            raise HookRLError(f"{path} is a run folder, which keeps its own checkpoints.")
        checkpoint.save(self, Path(path))

    def export(
        self, path: str | os.PathLike[str], format: str = "saved_model"
    ) -> dict[str, tf.TensorSpec]:
        """Write the greedy policy as `saved_model`, `onnx` or `litert`, to run without hookrl.

        It is run and compared with the policy first. Returns the specs of its inputs, by name.
        """
        return export(self._idle(), Path(path), format)


def check_policy(policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise HookRLError(
            f"The first argument must be a policy, and is {policy!r}. "
            "Make one with get_policy(name)(observation_space, action_space)."
        )
