"""Builds one policy's models, hooks, actor and learner."""

import contextlib
import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.defaults import Defaults
from hookrl.core.agent.dummy_pass import run_dummy_pass
from hookrl.core.agent.learner import Learner, Objective
from hookrl.core.agent.observer import Observer
from hookrl.core.agent.runtime import Runtime
from hookrl.core.agent.shards import Shards
from hookrl.core.agent.state import State
from hookrl.core.base.errors import DataError, HookError, WarnOnce, warn
from hookrl.core.batch.sample_batch import INSIDE, SampleBatch
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import AlgorithmConfig, TargetConfig
from hookrl.core.hooks.manager import HookManager
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.hooks.tenancy import Tenancy
from hookrl.core.models.catalog import DIST_INPUTS, CatalogModel, Recipe
from hookrl.core.models.distributions import DiagGaussian, Distribution
from hookrl.core.models.exploration import Exploration
from hookrl.core.models.forward import initial_state, model_inputs, run_model
from hookrl.core.models.normalizers import ObservationNormalizer, RewardNormalizer
from hookrl.core.models.space_distributions import distribution_for
from hookrl.core.ops.nests import row_specs, where_rows, zeros
from hookrl.core.ops.weights import update_target_network
from hookrl.core.spaces.action_codec import ActionCodec
from hookrl.core.spaces.reader import SpaceReader, leaf_spaces, observation_spec
from hookrl.core.xla.variables import variables_of


class Engine:
    """The parts of one policy. `policy` is only handed on to the hooks that ask for it."""

    def __init__(
        self,
        policy: Any,
        algorithm: Algorithm,
        extensions: Sequence[object],
        tenancies: Mapping[int, Tenancy],
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        config: AlgorithmConfig,
    ) -> None:
        self.policy, self.algorithm, self.config = policy, algorithm, config
        self.extensions, self.warn_once = extensions, WarnOnce()
        self.shards = Shards(config.num_devices)
        self.observations = SpaceReader(
            observation_space, "obs", observation_spec, checks_encoding=True
        )
        self.actions = ActionCodec(action_space, config.normalize_actions)
        self.schema = Schema(self.observations.specs, self.actions.specs)
        self.runtime = Runtime(config.seed or 0)
        self.state = State()
        self.observer = Observer(self.schema, self.state, self.runtime, config.gamma)
        self.hooks = HookManager(
            Defaults(), algorithm, extensions, tenancies, policy, self.runtime, self.observer
        )
        self.dist_class, self.num_outputs = distribution_for(
            self.actions.policy_space, algorithm.continuous_distribution or DiagGaussian
        )
        self.observation_filter = ObservationNormalizer(
            observation_space,
            enabled=config.observation_filter == "MeanStdFilter",
            integers=config.defaults_version > 1,
        )
        self.reward_filter = RewardNormalizer(config.normalize_rewards, config.clip_rewards)
        self.timestep, self.num_grad_updates = (
            tf.Variable(0, trainable=False, dtype=tf.int64, name=name)
            for name in ("global_timestep", "num_grad_updates")
        )
        self.actor, self.learner = Actor(self), Learner(self)
        self.model: Any = None
        self.target_model: Any = None
        self.in_setup = False

    def build(self, existing_model: Any) -> None:
        """Call the plain hooks in order, then the dummy pass."""
        given = {
            "observation_space": self.observations.space,
            "action_space": self.actions.reader.space,
            "config": self.config,
        }
        self.hooks.call("validate_spaces", **given)
        self.exploration = Exploration(self.config.exploration_config, self.actions.policy_space)
        self.in_setup = True
        with _seeded_initializers(self.config.seed):
            self._make_models(existing_model, given)
            self.hooks.call("setup")
            self.ensure_primary_objective()
            self.learner.make_optimizers()
        self.in_setup = False
        self.state.add("observation_filter", self.observation_filter.variables)
        self.state.add("reward_filter", self.reward_filter.variables)
        self.state.add("counters", [self.timestep, self.num_grad_updates], is_weights=False)
        self.runtime.primary_objective = self.learner.objectives[0].name
        self.divisibility: int = self.hooks.call("get_batch_divisibility_req")
        self.sequence_length = self.config.model.max_seq_len if initial_state(self.model) else 1
        self.findings = run_dummy_pass(self)
        self.findings.problems += self._idle_keys()
        for problem in self.findings.problems:
            warn(problem)

    def _idle_keys(self) -> Iterator[str]:
        config = self.config
        defaults = type(config)()
        if not initial_state(self.model) and config.model.max_seq_len != defaults.model.max_seq_len:
            yield "model.max_seq_len has no effect without a recurrent model."
        is_asked = config.observation_filter not in ("NoFilter", defaults.observation_filter)
        if is_asked and not (self.observation_filter.variables or self.findings.problems):
            yield (
                f"observation_filter has no effect on {self.observations.space}: it standardises "
                "a Box that is not uint8, and reaches beyond [0, 1]."
            )

    def _make_models(self, existing: Any, given: dict[str, Any]) -> None:
        self.model = self.hooks.call("make_model", **given) if existing is None else existing
        if not isinstance(self.model, keras.Model):
            who = self.answering("make_model") if existing is None else "existing_model"
            raise HookError(f"{who} must give a Keras 3 model, not {self.model!r}.")
        self.state.add("model", self.model)
        self.output_names = self.prepare_model(self.model)
        if self.algorithm.target_network:
            target = self.hooks.call("make_model", **given) if existing is None else self.model
            self.target_model = _clone(self.model) if target is self.model else target
            self.prepare_model(self.target_model)
            self.state.add("target_model", self.target_model)
            self.add_target(self.model, self.target_model)

    def prepare_model(self, model: Any) -> tuple[str, ...]:
        """Take on a model's views, and call it so that it is built. Returns its outputs' names."""
        for name, view in getattr(model, "view_requirements", {}).items():
            self.schema.add_view(name, view)
        outputs = run_model(model, self.zero_batch(model, rows=1), False)
        return tuple(name for name in outputs if name != "state_out")

    def zero_batch(self, model: Any, rows: int) -> SampleBatch:
        """Zeros for all that a model may read."""
        specs = {**self.schema.acting_specs(), "actions": self.actions.specs}
        state = zeros(row_specs(initial_state(model), 0), rows)
        return SampleBatch(zeros(specs, rows), state_in=state)

    def build_model(self, heads: Any, config: Any, shared: bool, with_actions: bool) -> Any:
        if not isinstance(heads, Mapping):
            heads = {DIST_INPUTS: self.num_outputs if heads is None else heads}
        observations = leaf_spaces(self.observations.space)
        actions = tree.flatten(self.actions.policy_space)
        version = self.config.defaults_version
        recipe = Recipe(observations, actions, config, shared, with_actions, version)
        model = CatalogModel(recipe, heads)
        model.check_size(self.num_outputs)
        self.prepare_model(model)
        return model

    def add_target(self, online: Any, target: Any) -> None:
        if not isinstance(self.config, TargetConfig):
            raise HookError(
                f"{type(self.algorithm).__name__} has a target network, so its Config must "
                "inherit from hookrl.TargetConfig."
            )
        update_target_network(online, target)
        self.learner.targets.append((online, target))

    def add_objective(self, name: str, variables: Any, every: int) -> None:
        owner = self.runtime.running_plugin
        if owner is not self.algorithm:
            self.ensure_primary_objective()
        if any(name == other.name for other in self.learner.objectives):
            raise HookError(f"There is already an objective {name!r}. Choose another name.")
        trainable = [variable for variable in variables_of(variables) if variable.trainable]
        if not trainable:
            raise HookError(f"The objective {name!r} has no trainable variables.")
        known = {id(variable) for variable in self.state.variables().values()}
        if any(id(variable) not in known for variable in trainable):
            raise HookError(
                f"The objective {name!r} has variables that would not be saved. "
                "Hand them to policy.track(name, thing) first."
            )
        self.learner.objectives.append(Objective(name, trainable, every, owner))

    def ensure_primary_objective(self) -> None:
        if not self.learner.objectives:
            variables = list(self.model.trainable_variables)
            self.learner.objectives.append(Objective("main", variables, 1, self.algorithm))

    def check_divides(self, rows: int, sequence_length: int, what: str) -> None:
        """Refuse a batch size that a hook has ruled out, or that the devices cannot share."""
        unit = math.lcm(self.divisibility, sequence_length) * self.shards.count
        if rows % unit:
            who = ["get_batch_divisibility_req"] * (self.divisibility > 1)
            who += ["num_devices"] * (self.shards.count > 1)
            who += ["model.max_seq_len"] * (sequence_length > 1)
            sizes = [size for size in (rows // unit * unit, (rows // unit + 1) * unit) if size]
            raise DataError(
                f"{what} has {rows} steps, which is no multiple of {unit}, as "
                f"{' with '.join(who)} needs. Use {' or '.join(map(str, sizes))}."
            )

    def answering(self, hook: str) -> str:
        """Whom to name in an error about a hook's result."""
        return " and ".join(self.hooks.answering(hook)) or hook

    def normalize(self, batch: SampleBatch, done: Collection[str] = ()) -> SampleBatch:
        """A batch as hooks see it. The columns in `done` are not raw, and are left alone."""
        batch = batch.replace()
        batch._columns = self._normalized(batch._columns, done)
        return batch

    @property
    def restores_zeros(self) -> bool:
        """Whether the zeros beyond an episode's ends must be put back after normalising a view."""
        return bool(self.observation_filter.variables) and self.config.defaults_version > 1

    def _normalized(self, columns: dict[str, Any], done: Any) -> dict[str, Any]:
        def normalized(name: str, column: Any) -> Any:
            if name in done:
                return column
            if self.schema.shows_observations(name):
                column = self.observation_filter(column)
                inside = columns.get(name + INSIDE) if self.restores_zeros else None
                return column if inside is None else where_rows(inside, column)
            if name in ("burn_in", "lookahead"):
                return self._normalized(column, done)
            return self.reward_filter(column) if name == "rewards" else column

        return {name: normalized(name, column) for name, column in columns.items()}

    def forward(self, batch: SampleBatch, model: Any, training: bool | None) -> dict[str, Any]:
        """`run_model`. Hooks share a pass, unless they ask for one in training mode by name."""
        batch._refuse_fragment("A model")
        scope = self.runtime.scope
        in_training = self._is_training(batch, model) if training is None else training

        def run() -> dict[str, Any]:
            if scope.model_losses:
                scope.model_losses.after_pass(training=True)  # Of a hook's own call before this.
            outputs = run_model(model, batch, in_training)
            if scope.model_losses:
                scope.model_losses.after_pass(in_training)
            return outputs

        if training:
            return run()
        inputs = tree.flatten([model_inputs(model, batch), batch._columns.get("state_in")])
        return dict(scope.passes.get(model, inputs, in_training, run))

    def _is_training(self, batch: SampleBatch, model: Any) -> bool:
        is_target = any(model is target for _, target in self.learner.targets)
        return self.runtime.scope.is_training and batch._previous is None and not is_target

    def acting_arguments(self, batch: SampleBatch, model: Any, outputs: Any) -> dict[str, Any]:
        batch._refuse_fragment("policy.distribution")
        scope = self.runtime.scope
        return {
            "model": model,
            "obs_batch": batch["obs"],
            "state_batches": batch.get("state_in", []),
            "input_dict": batch,
            "explore": scope.explore,
            "timestep": scope.timestep,
            "is_training": self._is_training(batch, model),
            "outputs": outputs,
        }

    def ask_distribution(self, batch: SampleBatch, model: Any, outputs: Any) -> Sequence[Any]:
        arguments = self.acting_arguments(batch, model, outputs)
        answer = self.hooks.call("action_distribution_fn", **arguments)
        if not (isinstance(answer, tuple | list) and len(answer) == 3 and callable(answer[1])):
            raise HookError(
                f"{self.answering('action_distribution_fn')} must return "
                "(dist_inputs, dist_class, state_out)."
            )
        return answer

    def dist_class_for(self, batch: SampleBatch) -> Any:
        """What a loss gets as `dist_class`. The hooks are asked, as it may hold the rows' mask."""
        return lambda inputs: self.ask_distribution(batch, self.model, {})[1](inputs)

    def distribution(
        self, batch: SampleBatch, model: Any, outputs: Any
    ) -> tuple[Distribution, Any, Any]:
        inputs, dist_class, state_out = self.ask_distribution(batch, model, outputs)
        if dist_class is self.dist_class and inputs.shape[1:] != [self.num_outputs]:
            raise HookError(
                f"The distribution of {self.actions.reader.space} needs inputs of shape "
                f"(batch, {self.num_outputs}), and got {inputs.shape}. Check the model's output."
            )
        return dist_class(inputs), dist_class, state_out


def _clone(model: Any) -> Any:
    try:
        return model.clone() if isinstance(model, CatalogModel) else keras.models.clone_model(model)
    except Exception as error:
        raise HookError(
            f"The target network needs a copy of {type(model).__name__}, and Keras cannot clone "
            "it. Give it a get_config method, or return a new model from each make_model call."
        ) from error


@contextlib.contextmanager
def _seeded_initializers(seed: int | None) -> Iterator[None]:
    """Keras takes the seed of each unseeded initializer and dropout layer from `random`."""
    outer = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(outer)
