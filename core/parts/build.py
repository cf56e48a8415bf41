"""Wires a policy's parts, and then lets its hooks fill them."""

import contextlib
import contextvars
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from hookrl.core.base.errors import HookError, warn
from hookrl.core.batch.derived import RewardClipper
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import AlgorithmConfig, Edition, TargetConfig
from hookrl.core.hooks.checks import plugin_label, specs_for
from hookrl.core.hooks.manager import HookManager, Tenancy
from hookrl.core.hooks.plugins import Algorithm, hookimpl
from hookrl.core.models.catalog import DIST_INPUTS, CatalogModel
from hookrl.core.models.encoder import LeafEncoder, image_places
from hookrl.core.models.exploration import Exploration
from hookrl.core.models.units import Units
from hookrl.core.ops.context import holding
from hookrl.core.ops.devices import current_device
from hookrl.core.ops.transforms import zero_logps_from_actions
from hookrl.core.parts.actor import Actor, History
from hookrl.core.parts.audit.dummy_pass import run_dummy_pass
from hookrl.core.parts.audit.keys import needless_keys, replaced_keys
from hookrl.core.parts.hook_caller import HookCaller, Observer
from hookrl.core.parts.learner import Learner
from hookrl.core.parts.networks import Networks
from hookrl.core.parts.objectives import Objectives
from hookrl.core.parts.parts import Parts, Provenance
from hookrl.core.parts.scopes import Scopes, Teammates
from hookrl.core.parts.shards import Shards
from hookrl.core.parts.state import Counters, RandomStreams, State
from hookrl.core.spaces.agents import GLOBAL_STATE, Agents
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.xla.callback import PythonCalls
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.optimizers import Adam
from hookrl.core.xla.tracing import seeded_draws

_INHERITED = contextvars.ContextVar[Mapping[str, Any] | None]("inherited", default=None)
_ONLY_WARNS = contextvars.ContextVar("only_warns", default=False)
_EDITION = contextvars.ContextVar[Edition | None]("edition", default=None)


def building_as(edition: Edition) -> contextlib.AbstractContextManager[None]:
    """For the one policy that is built next. Those that its hooks build are new ones."""
    return holding(_EDITION, edition)


@contextlib.contextmanager
def excusing(keys: Mapping[str, Any] | None = None, faults: bool = False) -> Iterator[None]:
    """For building a policy that is not all its user's choice, as one from a checkpoint is.

    A hook may leave these values of `keys` unread, though no others. With `faults`, whatever else
    would be refused gives a warning.
    """
    keys, faults = keys or _INHERITED.get(), faults or _ONLY_WARNS.get()
    with holding(_INHERITED, keys), holding(_ONLY_WARNS, faults):
        yield


def build(
    algorithm: Algorithm,
    extensions: Sequence[object],
    codecs: Codecs,
    config: AlgorithmConfig,
    provenance: Provenance,
    resolver: Any,
    tenancies: Mapping[int, Tenancy],
    policy: Callable[[], object],
    agents: Agents | None = None,
) -> Parts:
    """The parts, with no model yet: no hook has run. `policy()` is what hooks get as `policy`."""
    shards = Shards(config.num_devices)  # Before any op, as it may split the CPU.
    schema = Schema(codecs.observations.specs, codecs.actions.specs)
    if agents is not None:
        schema.add_agent_columns(agents.state_space.shape[0])
    state, counters, faults, scopes = State(), Counters(), Faults(), Scopes()
    streams = RandomStreams()

    caller = HookCaller(scopes, streams)
    observer = Observer(schema, state, scopes, config.gamma)
    hooks = HookManager(specs_for(resolver.engine_hooks, type(algorithm)), caller, observer, policy)
    edition, space = _EDITION.get() or Edition(), codecs.observation_space
    _EDITION.set(None)
    units = Units(space, image_places(space, config.model, edition.number), config, edition)
    actors, points_at = observer.made_models, config.model.points_at
    networks = Networks(
        hooks, scopes, schema, codecs, units, algorithm, actors, caller.seed, points_at
    )
    unit = units.reward_scale if algorithm.acts_on_q_values else lambda: 1.0
    exploration = Exploration(
        config.exploration_config, codecs.actions.policy_space, counters.planned, unit
    )
    plugins = [Defaults(networks, exploration), algorithm, *extensions]
    hooks.add_plugins(plugins, plugin_label(algorithm), tenancies)

    history = History(schema, units.pads_views, networks.initial_state, exploration.state_specs)
    objectives = Objectives(hooks, state, counters, faults, config, edition)
    return Parts(
        config=config,
        algorithm=algorithm,
        extensions=extensions,
        device=current_device(),
        codecs=codecs,
        schema=schema,
        state=state,
        counters=counters,
        streams=streams,
        faults=faults,
        scopes=scopes,
        caller=caller,
        observer=observer,
        hooks=hooks,
        clipper=RewardClipper(schema, config.clip_rewards),
        exploration=exploration,
        networks=networks,
        python_calls=PythonCalls(faults),
        teammates=Teammates(agents, scopes),
        actor=Actor(hooks, scopes, faults, networks, history, codecs.actions),
        learner=Learner(hooks, scopes, counters, networks, objectives, shards, faults),
        provenance=provenance,
        resolver=resolver,
    )


def set_up(parts: Parts, existing_model: Any = None) -> None:
    """Call the plain hooks in order, then the dummy pass; and refuse what it finds to be wrong."""
    given = {
        "observation_space": parts.codecs.observation_space,
        "action_space": parts.codecs.action_space,
        "config": parts.config,
    }
    parts.hooks.call("validate_spaces", **given)
    parts.exploration.check_fit()
    with parts.networks.key_reads.watching(parts.config):
        _fill(parts, existing_model, given)
        run_dummy_pass(parts)
    parts.streams.change(parts.config.seed or 0)
    # The statistics learn from the minibatches.
    parts.schema.train_reads |= parts.networks.units.columns.keys() - {"obs"}
    parts.schema.drop_unread_agent_columns()
    findings = parts.findings
    if (
        GLOBAL_STATE in parts.schema.agent_columns
        and not parts.schema.inputs[GLOBAL_STATE].shape[0]
    ):
        raise HookError(
            "A hook reads global_state, and observations of varying size cannot stand for that. "
            "Give the environment a method state()."
        )
    for sentence in list(needless_keys(parts)):
        findings.note(sentence, is_certain=False)
    inherited, only_warns = _INHERITED.get(), _ONLY_WARNS.get()
    for sentence, is_traced in replaced_keys(parts, inherited or {}):
        is_certain = findings.saw_every_path or not is_traced
        findings.note(sentence, is_certain)
        if inherited and is_certain:
            only_warns = False
    findings.is_open = False
    if findings.faults and not only_warns:
        raise HookError("\n".join(findings.faults))
    for problem in findings.problems:
        warn(problem)


def _fill(parts: Parts, existing_model: Any, given: dict[str, Any]) -> None:
    hooks, state, networks = parts.hooks, parts.state, parts.networks
    objectives = parts.learner.objectives
    state.in_setup = True
    with _seeded_initializers(parts.config.seed), seeded_draws(parts.config.seed):
        _make_models(parts, existing_model, given)
        hooks.call("setup")
        objectives.ensure_primary(networks.model)
        for objective in objectives:
            objective.power = parts.algorithm.loss_powers.get(objective.name, 0)
        with networks.key_reads.paused():
            objectives.make_optimizers()
    state.in_setup = False
    required, optional = networks.units.variables()
    for name, variables in (required | optional).items():
        state.add(name, variables)
    state.optional.update(optional)
    counters = {
        "global_timestep": parts.counters.timestep,
        "num_grad_updates": parts.counters.num_grad_updates,
    }
    state.add_others("counters", counters)
    course = {"head_start": parts.exploration.head_start, "planned": parts.counters.planned}
    state.add_others("exploration", course)
    state.optional.add("exploration")
    parts.caller.primary_objective = objectives.primary.name
    parts.learner.divisibility = hooks.call("get_batch_divisibility_req")
    networks.sequence_length = parts.schema.subsequence_length
    if networks.initial_state():
        if networks.sequence_length > 1:
            raise HookError(
                "A hook calls policy.use_subsequences, which is for models without memory. This "
                "one has memory, and so learns from sequences of model.max_seq_len steps already. "
                "Use model.framestack in place of the memory."
            )
        networks.sequence_length = parts.config.model.max_seq_len


def add_target(
    parts: Parts, online: Any, target: Any, tau: float | None = None, every: int = 1
) -> None:
    if tau is None and not isinstance(parts.config, TargetConfig):
        raise HookError(
            f"{plugin_label(parts.algorithm)} has a target network, so its Config must "
            "inherit from hookrl.TargetConfig. Or give policy.track a tau."
        )
    networks = parts.networks
    networks.targets.add(online, target, tau, every)
    networks.units.lag_scale(online, target)
    if online in networks.actors:  # So that its outputs count as values if its model's do.
        networks.actors.add(target)


def _make_models(parts: Parts, existing: Any, given: dict[str, Any]) -> None:
    hooks, networks = parts.hooks, parts.networks
    model = networks.model = hooks.call("make_model", **given) if existing is None else existing
    if not isinstance(model, keras.Model):
        who = hooks.blame("make_model") if existing is None else "existing_model"
        raise HookError(f"{who} must give a Keras 3 model, not {model!r}.")
    parts.state.add("model", model)
    networks.actors.add(model)
    networks.units.adopt(model)
    networks.output_names = networks.prepare(model)
    if parts.algorithm.target_network:
        target = hooks.call("make_model", **given) if existing is None else model
        networks.target_model = _clone(model) if target is model else target
        networks.actors.add(networks.target_model)
        networks.prepare(networks.target_model)
        parts.state.add("target_model", networks.target_model)
        add_target(parts, model, networks.target_model)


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


class Defaults:
    """What happens where neither the user nor the algorithm says otherwise."""

    def __init__(self, networks: Networks, exploration: Exploration) -> None:
        self._networks, self._exploration = networks, exploration

    @hookimpl
    def make_model(self, policy: Any) -> Any:
        return policy.build_model()

    @hookimpl
    def make_encoder(self, observation_space: Any, config: Any) -> Any:
        leaves, model, units = leaf_spaces(observation_space), config.model, self._networks.units
        edition, pointed = units.edition.number, self._networks.pointed
        place = pointed[0] if pointed else None
        return LeafEncoder(leaves, model.framestack, model, edition, units.observations(), place)

    @hookimpl
    def make_memory(self, config: Any) -> Any:
        return keras.layers.LSTMCell(config.model.lstm_cell_size) if config.model.use_lstm else None

    @hookimpl
    def make_source(self, policy: Any, config: Any, num_envs: int, sequence_length: int) -> Any:
        return policy.algorithm.source(config, num_envs, sequence_length)

    @hookimpl
    def optimizer(self, config: Any) -> Any:
        return Adam(config.lr, epsilon=config.adam_epsilon)

    @hookimpl
    def action_distribution_fn(self, policy: Any, model: Any, input_dict: SampleBatch) -> Any:
        outputs = policy.forward(input_dict, model)
        if DIST_INPUTS not in outputs:
            names = [name for name in outputs if name != "state_out"]
            raise HookError(
                f"The model has the outputs {names}, and none is {DIST_INPUTS!r}. Add that one in "
                "make_model, or write an action_distribution_fn that combines them."
            )
        return outputs[DIST_INPUTS], self._networks.dist_class, outputs["state_out"]

    @hookimpl
    def action_sampler_fn(
        self, input_dict: SampleBatch, explore: bool, timestep: Any, outputs: Any, seed: Any
    ) -> Any:
        networks = self._networks
        dist, dist_class, state_out = networks.distribution(input_dict, networks.model, outputs)
        outputs["dist_class"] = dist_class
        if explore:
            actions, logp, outputs["noise"] = self._exploration.choose(
                dist, dist_class, timestep, seed, outputs["noise"]
            )
        else:
            actions = dist.deterministic_sample()
            logp = zero_logps_from_actions(actions)
        return actions, logp, dist.inputs, state_out

    @hookimpl
    def compute_gradients_fn(self, tape: tf.GradientTape, loss: Any, variables: Any) -> Any:
        return list(zip(tape.gradient(loss, variables), variables, strict=True))

    @hookimpl
    def apply_gradients_fn(self, optimizer: Any, grads: Any) -> None:
        if grads:
            optimizer.apply_gradients(grads)
