"""`Policy`: an algorithm with its hooks, built for one pair of spaces."""

import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from hookrl.core.base import startup
from hookrl.core.base.errors import DataError, HookError, HookRLError, ReadOnlyCopy
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.batch.schema import InfoColumn, ViewRequirement
from hookrl.core.config.options import Option
from hookrl.core.config.values import Schedule, coerce, whole_number
from hookrl.core.hooks.checks import specs_for
from hookrl.core.hooks.manager import HookRelay, Tenancy
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.models.catalog import Role
from hookrl.core.models.distributions import Distribution
from hookrl.core.ops.devices import placed_on
from hookrl.core.ops.nests import Seed
from hookrl.core.ops.transforms import schedule_value
from hookrl.core.ops.variables import assign_values, read_values
from hookrl.core.parts.audit.dummy_pass import refuse_kept_tensors
from hookrl.core.parts.build import add_target, build, set_up
from hookrl.core.parts.objectives import Objective
from hookrl.core.parts.parts import Parts, Provenance
from hookrl.core.policy import assembly
from hookrl.core.policy.acting import NumpyActor
from hookrl.core.policy.added_datasets import AddedDataset
from hookrl.core.policy.assembly import device_for
from hookrl.core.policy.export import export
from hookrl.core.policy.learning import NumpyLearner
from hookrl.core.policy.saving import note_model, save_checkpoint
from hookrl.core.policy.warm_start import warm_start
from hookrl.core.spaces.agents import Agents
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.storage.run_layout import refuse_run
from hookrl.core.xla.variables import layers_of, variables_of

_Thing = TypeVar("_Thing")
_plain_python = tf.autograph.experimental.do_not_convert


class Policy:
    """An algorithm with its hooks, built for one pair of spaces. `get_policy` gives its class.

    Args:
        observation_space: the space of one observation.
        action_space: the space of one action.
        config: a dict of the keys that differ from the algorithm's defaults, or a config.
        hooks: objects, modules or names of installed extensions. The last one goes first.
        existing_model: another policy's `model`, to share instead of making one.
        agents: what `describe_agents` says of a PettingZoo environment. Hooks that look at other
            agents or at the state need it, and a policy that learns on its own does not.

    Attributes:
        algorithm: the `Algorithm` class, to inherit from for a variant of it.
        agents: the argument of that name.
    """

    algorithm: ClassVar[type[Algorithm]]
    agents: Agents | None = None
    _origin: ClassVar[tuple[str, str]]
    _resolver: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "_resolver"):
            return  # It has no algorithm yet. A subclass that has one checks this class too.
        hooks = specs_for(cls._resolver.engine_hooks, cls.algorithm)
        for base in cls.__mro__:
            if base is Policy:
                continue
            for name in vars(base).keys() & hooks.keys():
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
        agents: Agents | None = None,
    ) -> None:
        if not hasattr(self, "algorithm"):
            raise HookRLError("Policy has no algorithm. Use hookrl.get_policy(name)(...).")
        algorithm, resolver = self.algorithm, self._resolver
        startup.check_backend()
        assembly.check_algorithm(algorithm)
        assembly.check_spaces(algorithm, self._origin[0], observation_space, action_space, resolver)
        if agents is not None:
            assembly.check_agents(agents, observation_space, action_space)
            self.agents = agents
        plugins, records = assembly.resolve_hooks(hooks, resolver)
        tenancies = {id(plugin): Tenancy(plugin) for plugin in plugins}
        resolved = assembly.resolve_config(
            algorithm, config, plugins, (observation_space, action_space)
        )
        to_send = assembly.pack_hooks(plugins, records, resolved)
        provenance = Provenance(*self._origin, records, to_send, existing_model is not None)
        codecs = Codecs.of(observation_space, action_space, resolved)
        given = algorithm(), plugins, codecs, resolved, provenance, resolver, tenancies
        with placed_on(device_for(resolved, codecs.observations.specs, existing_model)):
            self._parts = build(*given, weakref.ref(self), agents)
            with startup.naming_precision():
                set_up(self._parts, existing_model)
            refuse_kept_tensors([self])
            for tenancy in tenancies.values():
                tenancy.settle()
            note_model(self._parts)
            self._acting, self._learning = NumpyActor(self._parts), NumpyLearner(self._parts)

    def _counter(self, variable: tf.Variable) -> Any:
        parts = self._parts if self._parts.activity.live_thread else self._parts.idle()
        return variable.read_value() if parts.scopes.is_active else int(variable)

    # What hooks use.

    @property
    def config(self) -> Any:
        """The complete, immutable config."""
        return self._parts.config

    @property
    def observation_space(self) -> spaces.Space[Any]:
        """The space of one observation."""
        return self._parts.codecs.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        """The space of one action."""
        return self._parts.codecs.action_space

    @property
    def model(self) -> Any:
        """The Keras model from observations to the action distribution's inputs."""
        return self._parts.networks.model

    @property
    def target_model(self) -> Any:
        """The model's slow copy, or `None` if the algorithm has none."""
        return self._parts.networks.target_model

    @property
    def num_outputs(self) -> int:
        """How many inputs the action space's distribution takes: the width of a model's output."""
        return self._parts.networks.num_outputs

    @property
    def dist_class(self) -> Any:
        """Makes the action space's own distribution of `num_outputs` inputs, and of any `mask=`."""
        return self._parts.networks.dist_class

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the model's outputs, as `forward` gives them."""
        return self._parts.networks.output_names

    @property
    def hook(self) -> Any:
        """Calls a hook by name, through every plugin: `policy.hook.td_target(train_batch=...)`."""
        return HookRelay(self._parts.hooks)

    @property
    def tracked(self) -> dict[str, Any]:
        """What was handed to `track`, by name."""
        advice = "To replace a part, change it in place, or override the hook that makes it."
        return ReadOnlyCopy(self._parts.state.tracked(), "policy.tracked", advice)

    def _in_setup(self, method: str) -> Parts:
        if not self._parts.state.in_setup:
            raise HookError(
                f"policy.{method} can be called only in the setup and make_model hooks."
            )
        return self._parts

    def build_model(
        self,
        heads: int | keras.Layer | Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        *,
        shared: bool = False,
        with_actions: bool = False,
        recurrent: bool = True,
        role: Role | None = None,
        values: Collection[str] | None = None,
    ) -> Any:
        """A new model for this policy's observations, built as the `model` keys say.

        Args:
            heads: an output width, a Keras layer, or a dict of those by output name. The default
                is `num_outputs`. The policy's own model needs the output `"action_dist_inputs"`,
                unless you write `action_distribution_fn`. The result's `heads` are in this order.
            config: changes to the policy's `model` config.
            shared: whether the heads share the encoder and the hidden layers, or each has its own.
            with_actions: whether the batch's `actions` are an input too, as for a critic.
            recurrent: false leaves out the memory, which only `model` and critics can have.
            role: what `make_encoder` is told. By default it is `"value"` for a head `"values"`,
                `"critic"` with actions, and else `"policy"`. A model that is given `"critic"` can
                have a memory of its own, which starts each sequence from its initial state.
            values: the outputs that are values, which it multiplies by `return_scale`. By default
                those are the heads that are given as a width and are named `"values"`, or give a
                Q-value for each action in a `"critic"` or in the model of a Q-learner.
        """
        networks = self._in_setup("build_model").networks
        own = networks.model_config(self.config, config, recurrent)
        role = coerce(role, Role | None, "role")
        recurrent = recurrent and (config or {}).get("use_lstm", True)
        return networks.from_catalog(heads, own, shared, with_actions, role, values, recurrent)

    def standardizer(self, column: str = "obs") -> keras.Layer:
        """A layer without weights, which standardises a column as the built-in encoder would.

        It takes `obs`, whose indices it leaves alone, or a view or an `info` column of floats. The
        statistics are the policy's. With `observation_filter="NoFilter"` it changes nothing.
        """
        return self._in_setup("standardizer").networks.standardizer(column)

    def track(
        self,
        name: str,
        thing: _Thing,
        *,
        target_of: Any = None,
        tau: float | None = None,
        every: int | None = None,
        optional: bool = False,
    ) -> _Thing:
        """Save and restore a variable, a built model, or a list or dict of them; return it.

        A model with `target_of` becomes a target network of that model: it starts as its copy,
        and follows it by `tau` and `target_network_update_freq`. With a `tau` of its own it
        is a moving average instead, which moves by that share after every update of any algorithm.
        With `every`, it is copied once in that many updates, or then moves by its `tau`.

        A target may follow another target. It then gets the weights that the other had before
        they both moved, so a chain of them keeps the latest few versions of a model.

        What is `optional` keeps its first value where a checkpoint lacks it, so a new version of a
        plugin can track more than the version that wrote the checkpoint.
        """
        parts = self._in_setup("track")
        if isinstance(thing, keras.Model) and hasattr(thing, "view_requirements"):
            parts.networks.prepare(thing)
        else:
            parts.networks.unprepared.update(layers_of(thing))
        if not variables_of(thing):
            raise HookError(
                f"policy.track({name!r}, ...) found no variables in {thing!r}. Pass a tf.Variable, "
                "or a Keras model that has been built."
            )
        parts.state.add(f"tracked/{name}", thing)
        if getattr(parts.caller.running_plugin, "sends_data", False):
            numbered = {str(place): each for place, each in enumerate(variables_of(thing))}
            parts.state.add_others(f"trackers/{name}", numbered)
        if optional:
            parts.state.optional.add(f"tracked/{name}")
        if tau is not None or every is not None:
            if target_of is None:
                given = "a tau" if every is None else "every"
                raise HookError(f"policy.track({name!r}, ...) has {given}, and so needs target_of.")
            tau = _positive(1.0 if tau is None else tau, "tau", maximum=1)
        if target_of is not None:
            add_target(
                parts,
                target_of,
                thing,
                tau,
                whole_number(1 if every is None else every, "every", 1),
            )
        return thing

    def add_objective(
        self,
        name: str,
        variables: Any,
        every: int = 1,
        *,
        lr: Any = None,
        grad_clip: float | None = None,
        source: Callable[[Any, int, int], Any] | None = None,
    ) -> None:
        """Add a loss with an optimizer of its own. The `loss` hook is asked with `objective=name`.

        Args:
            name: its name, which also begins the names of its stats.
            variables: tracked variables, or a model.
            every: it steps once in this many updates.
            lr: its own learning rate or `Schedule`, in place of the config's.
            grad_clip: its own limit of the gradients, in place of the config's.
            source: gives it minibatches of its own, which `prepare_batch` doesn't see. It is a
                `Source` class, or another function of `(config, num_envs, sequence_length)`.
        """
        parts = self._in_setup("add_objective")
        if not (source is None or callable(source)):
            raise HookError(f"source must be a Source class or a function, not {source!r}.")
        objective = Objective(
            name,
            parts.networks.trainable_part(variables),
            whole_number(every, "every", 1),
            is_algorithms=parts.caller.running_plugin is parts.algorithm,
            lr=coerce(lr, Schedule | None, "lr"),
            grad_clip=None if grad_clip is None else _positive(grad_clip, "grad_clip"),
            make_source=source,
        )
        if not objective.is_algorithms:
            parts.learner.objectives.ensure_primary(self.model)
        parts.learner.objectives.add(objective)

    def extend_objective(self, name: str, variables: Any) -> None:
        """Let an objective that exists train these tracked variables, or this model, too."""
        parts = self._in_setup("extend_objective")
        parts.learner.objectives.ensure_primary(self.model)
        parts.learner.objectives.extend(name, variables_of(variables))

    def add_view(self, name: str, data_col: str, shift: int | str | Sequence[int]) -> None:
        """Add a column that shows `data_col` at other steps: see `ViewRequirement`."""
        self._in_setup("add_view").schema.add_view(name, ViewRequirement(data_col, shift))

    def use_subsequences(self, length: int) -> None:
        """Learn from stretches of `length` steps of an episode, end to end, as a world model does.

        Unlike the sequences of a memory, they stop at the episode's end, after which `valid` is
        false. The rows pass through all data hooks, and `relabel` treats a stretch as it does an
        n-step return. Batch sizes still count steps.
        """
        schema = self._in_setup("use_subsequences").schema
        schema.subsequence_length = whole_number(length, "length", 1)

    def add_state(self, name: str, initial: Any) -> None:
        """Add a value that the acting hooks carry from step to step of an episode, such as a plan.

        They read it as `input_dict[name]`, with a row for each action, and set that of the next
        step as `outputs[name]`. It is part of a policy's `state`, and is not stored for learning.
        """
        self._in_setup("add_state").schema.add_state(name, tf.convert_to_tensor(initial))

    def add_dataset(self, data: Any) -> AddedDataset:
        """Logged steps for hooks to `sample`: any dataset that `train` takes, or a function for it.

        It is read when learning first needs it, and needs only the columns that those hooks read.
        No checkpoint has it, so a policy loads and acts without it.
        """
        return AddedDataset(self._in_setup("add_dataset"), data)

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
        if not kind.is_bool:
            kind = tf.float32 if kind.is_floating else tf.int32
        schema = self._in_setup("add_info_column").schema
        schema.add_info(key, tf.TensorSpec(shape, kind), InfoColumn(default, method))

    def offer_column(self, name: str) -> None:
        """Say that a hook sets this column only for others, so that nothing has to read it."""
        self._in_setup("offer_column").schema.offered.add(name)

    def refuse(self, message: str) -> None:
        """Keep the policy from being built, from any hook that runs while it is.

        Unlike an exception, this lets a checkpoint of such a policy open, with a warning.
        """
        if not self._parts.findings.is_open:
            raise HookError(message)
        self._parts.findings.note(message)

    @_plain_python
    def forward(
        self,
        batch: SampleBatch | Sequence[SampleBatch],
        model: Any = None,
        *,
        training: bool | None = None,
    ) -> dict[str, Any]:
        """A model's outputs on a batch, by name, with its views and recurrent state supplied.

        A plain output is named `"action_dist_inputs"`, and `"state_out"` is always there.
        `training` is by default true in a loss, but for target networks and `batch.next()`.
        Calls with the same inputs and weights share one pass, and so one dropout mask. With
        `training=True`, each call is a pass of its own. So is a call with a list of batches, whose
        rows pass together, as batch normalisation may need.
        """
        networks, model = self._parts.networks, self.model if model is None else model
        if isinstance(batch, list | tuple):
            return networks.forward_together(batch, model, training)
        return networks.forward(cast(SampleBatch, batch), model, training)

    @_plain_python
    def distribution(
        self, batch: SampleBatch, model: Any = None, next: bool = False
    ) -> Distribution:
        """The action distribution at each row, or at its next observation, as the hooks give it."""
        model = self.model if model is None else model
        return self._parts.networks.distribution(batch.next() if next else batch, model, {})[0]

    @_plain_python
    def features(self, batch: SampleBatch, model: Any = None) -> tf.Tensor:
        """The vector that a model's encoder gives for each row, with its stacked frames supplied.

        The encoder is the layer from `make_encoder`, which comes before `fcnet_hiddens` and any
        LSTM. A model of your own needs a method `encode(inputs, training)`.
        """
        return self._parts.networks.features(batch, self.model if model is None else model)

    @_plain_python
    def call_python(
        self, function: Callable[..., Any], arguments: Sequence[Any], result_specs: Any
    ) -> Any:
        """In a traced hook, `function(*arguments)` on NumPy arrays, in every execution mode.

        `arguments` are tensors or nests of them. `result_specs` is a `tf.TensorSpec` or a nest of
        them, in which `None` as the first size stands for the rows of the first argument. The
        result has no gradient. The function must not use the policy, and is not called while the
        policy is built.
        """
        return self._parts.python_calls(function, arguments, result_specs)

    @_plain_python
    def teammate(self, agent: Any) -> "Policy":
        """The policy that acts for an agent, which may be this one.

        In a learning hook, its `distribution` and `forward` take that agent's rows from
        `train_batch.other_agents`. Only this policy's own weights are trained through them.
        """
        return self._parts.teammates.policy_of(agent)

    @_plain_python
    def map_teammates(
        self, function: Callable[..., Any], batch: SampleBatch, seed: Seed
    ) -> dict[Any, Any]:
        """By agent, the tensors of `function(teammate, rows, seed)` for all `batch.other_agents`.

        Opponents count as teammates, and each gets a seed of its own. Unlike a loop in Python, this
        compiles about as fast for a hundred agents that share a policy as for three.
        """
        return self._parts.teammates.map(function, batch, seed)

    @_plain_python
    def to_policy_units(self, env_actions: Any) -> Any:
        """Clip a batch of the environment's actions to its space, and convert their units."""
        return self._parts.codecs.actions.to_policy(env_actions)

    @_plain_python
    def scheduled(self, schedule: Schedule) -> tf.Tensor:
        """The value that a `Schedule` of the config has now."""
        return schedule_value(schedule, self._parts.counters.timestep)

    @_plain_python
    def check(self, condition: Any, message: str) -> None:
        """In a traced hook, stop with an error unless a tensor is true everywhere.

        Unlike `tf.debugging`, this works under XLA. No action is taken and no weight changes after
        a check has failed.
        """
        self._parts.faults.check(condition, message)

    def request_stop(self) -> None:
        """End the `train` call that is running, at this report."""
        self._parts.activity.stop_requested = True

    @property
    def global_timestep(self) -> Any:
        """Steps acted so far: an int, or in a traced hook a tensor.

        Evaluation doesn't count, nor do actions that an environment or hook asks for in `train`.
        """
        return self._counter(self._parts.counters.timestep)

    @property
    def num_grad_updates(self) -> Any:
        """Minibatches learnt from so far: an int, or in a traced hook a tensor."""
        return self._counter(self._parts.counters.num_grad_updates)

    @property
    def return_scale(self) -> tf.Tensor:
        """About the standard deviation of the returns, or 1 without `normalize_rewards`.

        A value head multiplies by it, and an error of values over it has no unit.
        """
        return self._parts.idle().networks.units.return_scale()

    def return_scale_of(self, model: Any) -> tf.Tensor:
        """`return_scale`, or for a target network the older one that its weights were fitted to."""
        return self._parts.idle().networks.units.return_scale(model)

    @property
    def reward_scale(self) -> tf.Tensor:
        """About the size of one step's reward, or 1 without `normalize_rewards`.

        It is `return_scale` over a quarter of the steps that a return lasts, or at most over 25.
        Multiply a bonus or a temperature by it.
        """
        return self._parts.idle().networks.units.reward_scale()

    @property
    def view_requirements(self) -> dict[str, ViewRequirement]:
        """The columns that are stored, and the views of them that hooks read."""
        advice = "Call policy.add_view in setup."
        return ReadOnlyCopy(self._parts.schema.requirements(), "policy.view_requirements", advice)

    # Acting.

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
        given = {"obs": obs, "state_in": state, "infos": info}
        given.update(prev_actions=prev_action, prev_rewards=prev_reward)
        columns = self._acting.read(given, batched=False)
        explore = explore is None or bool(explore)
        action, state_out, extra = self._acting.act(columns, explore, batched=False)
        return self._parts.codecs.actions.value(action), state_out, extra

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
        columns = self._acting.read(input_dict, batched=True)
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
        given = {"obs": obs_batch, "state_in": state_batches, "infos": info_batch}
        given.update(prev_actions=prev_action_batch, prev_rewards=prev_reward_batch)
        return self._acting.log_likelihoods(actions, self._acting.read(given, batched=True))

    # Learning.

    def postprocess_trajectory(
        self,
        batch: Mapping[str, Any],
        other_agent_batches: Mapping[Any, Any] | None = None,
        episode: Any = None,
    ) -> SampleBatch:
        """One episode's batch, with its views and with what the hooks of that name add.

        `other_agent_batches` has each other agent's batch from the same first step on, alone or as
        the last item of a tuple, as in RLlib. `episode` is there for RLlib's callers: no hook can
        ask for it.
        """
        return self._learning.postprocess(batch, other_agent_batches or {})

    def learn_on_batch(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Make one update, and return `learner_stats` and what `extra_learn_fetches_fn` adds.

        `actions` are in the environment's units; the column `policy_actions` from `extra`, if it
        is there, gives them as they were before clipping. Target networks are left alone.
        """
        return self._learning.learn(batch)

    def compute_gradients(self, batch: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The clipped gradients, and what `learn_on_batch` would return.

        They are a list in the order of the objective's variables; with several objectives, a dict
        of lists by name, all at the current weights.
        """
        return self._learning.gradients(batch)

    def apply_gradients(self, grads: Any) -> None:
        """Make one update with gradients like those that `compute_gradients` returns."""
        self._learning.apply(grads)

    def load_batch_into_buffer(self, batch: Mapping[str, Any], buffer_index: int = 0) -> int:
        """Check a batch and put it on the device once. Returns its rows, padding included."""
        return self._learning.load(batch, buffer_index)

    def get_num_samples_loaded_into_buffer(self, buffer_index: int = 0) -> int:
        """The rows of the loaded batch, padding included."""
        return self._learning.loaded(buffer_index)

    def learn_on_loaded_batch(
        self, offset: int = 0, buffer_index: int = 0, *, size: int | None = None
    ) -> dict[str, Any]:
        """`learn_on_batch` for `size` loaded rows, by default the config's batch size."""
        return self._learning.learn_loaded(offset, size, buffer_index)

    def update_target(self, tau: float | None = None) -> None:
        """Move every target network towards its model, by default by the config's `tau`."""
        targets = self._parts.idle().networks.targets
        if not targets.pairs:
            raise HookRLError(f"{self._origin[0]} has no target network.")
        targets.update(self.config.replace({} if tau is None else {"tau": tau}).tau)

    # Weights and files.

    def get_weights(self, *, flat: bool = False) -> Any:
        """Copies of the models, targets, tracked state and statistics, as a dict by name.

        With `flat`, their floating-point values as one float64 vector.
        """
        values = read_values(self._parts.idle().state.weights())
        if not flat:
            return values
        return np.concatenate(
            [x.ravel() for x in values.values() if x.dtype.kind == "f"], dtype=float
        )

    def set_weights(self, weights: Any) -> None:
        """Take what `get_weights` gave, as a dict or flat. On a mismatch, nothing changes."""
        variables = self._parts.idle().state.weights()
        if not isinstance(weights, Mapping):
            variables = {n: v for n, v in variables.items() if tf.as_dtype(v.dtype).is_floating}
            ends = np.cumsum([int(np.prod(v.shape)) for v in variables.values()])
            if not isinstance(weights, np.ndarray) or weights.shape != (ends[-1],):
                raise DataError(f"Weights are a dict by name, or one array of {ends[-1]} numbers.")
            parts = zip(variables.items(), np.split(weights, ends[:-1]), strict=True)
            weights = {name: part.reshape(variable.shape) for (name, variable), part in parts}
        assign_values(variables, self._parts.state.completed(weights, variables))

    def warm_start(self, other: "Policy") -> tuple[list[str], list[str]]:
        """Copy the weights that fit from another policy, which may be of another algorithm.

        That is the encoder, the actor, any critics of the same name, and the statistics. Each
        network is copied from its inputs on, as far as the layers are alike. Targets and other
        tracked copies of it follow, and optimizers and counters stay as they are. Returns the
        names, as in `get_weights`, of the weights that were copied and of those that were left.
        """
        if not isinstance(other, Policy):
            raise HookRLError(f"warm_start takes a policy, as hookrl.load gives, not {other!r}.")
        return warm_start(self._parts.idle(), parts_of(other).idle())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `hookrl.load` opens, replacing an earlier save there atomically."""
        refuse_run(Path(path))
        save_checkpoint(self._parts.idle(), Path(path))

    def export(
        self, path: str | os.PathLike[str], format: str | None = None
    ) -> dict[str, tf.TensorSpec]:
        """Write the greedy policy as `saved_model`, `onnx` or `litert`, to run without hookrl.

        The default format is the one that the path's ending names, or else `saved_model`. The
        export is run and compared with the policy first. Returns the specs of its inputs, by name.
        """
        return export(self._parts.idle(), Path(path), format)


def _positive(value: Any, name: str, maximum: float | None = None) -> float:
    return float(Option(None, above=0, maximum=maximum, annotation=float).parse(value, name))


def parts_of(policy: Policy) -> Parts:
    """The way into a policy, for the packages that train it."""
    return policy._parts  # noqa: SLF001


def check_policy(policy: Any) -> None:
    if not isinstance(policy, Policy):
        advice = "Make one with get_policy(name)(observation_space, action_space)."
        if isinstance(policy, Mapping):
            advice = "For several policies, pass hookrl.Team(policies)."
        raise HookRLError(f"The first argument must be a policy, and is {policy!r}. {advice}")
