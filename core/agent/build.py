"""Wires a policy's parts, and then lets its hooks fill them."""

import contextlib
import contextvars
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.audit.dummy_pass import run_dummy_pass
from hookrl.core.agent.audit.idle_keys import needless_keys, replaced_keys
from hookrl.core.agent.counters import Counters, RandomStreams
from hookrl.core.agent.defaults import Defaults
from hookrl.core.agent.history import History
from hookrl.core.agent.hook_caller import HookCaller
from hookrl.core.agent.learner import Learner
from hookrl.core.agent.networks import Networks
from hookrl.core.agent.objectives import Objectives
from hookrl.core.agent.observer import Observer
from hookrl.core.agent.parts import Agent
from hookrl.core.agent.scopes import Scopes
from hookrl.core.agent.shards import Shards
from hookrl.core.agent.state import State
from hookrl.core.agent.teammates import Teammates
from hookrl.core.base.errors import HookError, warn
from hookrl.core.base.upgrade import Edition
from hookrl.core.batch.clipping import RewardClipper
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import AlgorithmConfig, TargetConfig
from hookrl.core.hooks.checks import Spec, plugin_label
from hookrl.core.hooks.manager import HookManager
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.hooks.tenancy import Tenancy
from hookrl.core.models.catalog import CatalogModel
from hookrl.core.models.encoder import image_places
from hookrl.core.models.exploration import Exploration
from hookrl.core.models.units import Units
from hookrl.core.ops.context import holding
from hookrl.core.ops.devices import current_device
from hookrl.core.spaces.agents import Agents
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.callbacks.python_calls import PythonCalls
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.side_effects import seeded_draws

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
    specs: Mapping[str, Spec],
    tenancies: Mapping[int, Tenancy],
    policy: Callable[[], object],
    agents: Agents | None = None,
) -> Agent:
    """The parts, with no model yet: no hook has run. `policy()` is what hooks get as `policy`."""
    shards = Shards(config.num_devices)  # Before any op, as it may split the CPU.
    schema = Schema(codecs.observations.specs, codecs.actions.specs)
    if agents is not None:
        schema.add_agent_columns(agents.state_space.shape[0])
    state, counters, faults, scopes = State(), Counters(), Faults(), Scopes()
    streams = RandomStreams(config.seed or 0)

    caller = HookCaller(scopes, streams)
    observer = Observer(schema, state, scopes, config.gamma)
    hooks = HookManager(specs, caller, observer, policy)
    edition, space = _EDITION.get() or Edition(), codecs.observation_space
    _EDITION.set(None)
    units = Units(space, image_places(space, config.model, edition.number), config, edition)
    networks = Networks(hooks, scopes, schema, codecs, units, algorithm, observer.made_models)
    unit = units.reward_scale if algorithm.acts_on_q_values else lambda: 1.0
    exploration = Exploration(
        config.exploration_config, codecs.actions.policy_space, counters.planned, unit
    )
    plugins = [Defaults(networks, exploration), algorithm, *extensions]
    hooks.add_plugins(plugins, plugin_label(algorithm), tenancies)

    history = History(schema, units.pads_views, networks.initial_state, exploration.state_specs)
    objectives = Objectives(hooks, state, counters, faults, config, edition)
    return Agent(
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
    )


def set_up(agent: Agent, existing_model: Any = None) -> None:
    """Call the plain hooks in order, then the dummy pass; and refuse what it finds to be wrong."""
    given = {
        "observation_space": agent.codecs.observation_space,
        "action_space": agent.codecs.action_space,
        "config": agent.config,
    }
    agent.hooks.call("validate_spaces", **given)
    agent.exploration.check_fit()
    with agent.networks.key_reads.watching(agent.config):
        _fill(agent, existing_model, given)
        run_dummy_pass(agent)
    # The statistics learn from the minibatches.
    agent.schema.train_reads |= agent.networks.units.columns.keys() - {"obs"}
    agent.schema.drop_unread_agent_columns()
    findings = agent.findings
    for sentence in list(needless_keys(agent)):
        findings.note(sentence, is_certain=False)
    inherited, only_warns = _INHERITED.get(), _ONLY_WARNS.get()
    for sentence, is_traced in replaced_keys(agent, inherited or {}):
        is_certain = findings.saw_every_path or not is_traced
        findings.note(sentence, is_certain)
        if inherited and is_certain:
            only_warns = False
    findings.is_open = False
    if findings.faults and not only_warns:
        raise HookError("\n".join(findings.faults))
    for problem in findings.problems:
        warn(problem)


def _fill(agent: Agent, existing_model: Any, given: dict[str, Any]) -> None:
    hooks, state, networks = agent.hooks, agent.state, agent.networks
    objectives = agent.learner.objectives
    state.in_setup = True
    with _seeded_initializers(agent.config.seed), seeded_draws(agent.config.seed):
        _make_models(agent, existing_model, given)
        hooks.call("setup")
        objectives.ensure_primary(networks.model)
        for objective in objectives:
            objective.power = agent.algorithm.loss_powers.get(objective.name, 0)
        with networks.key_reads.paused():
            objectives.make_optimizers()
    state.in_setup = False
    required, optional = networks.units.variables()
    for name, variables in (required | optional).items():
        state.add(name, variables)
    state.optional.update(optional)
    counters = {
        "global_timestep": agent.counters.timestep,
        "num_grad_updates": agent.counters.num_grad_updates,
    }
    state.add_others("counters", counters)
    course = {"head_start": agent.exploration.head_start, "planned": agent.counters.planned}
    state.add_others("exploration", course)
    state.optional.add("exploration")
    agent.caller.primary_objective = objectives.primary.name
    agent.learner.divisibility = hooks.call("get_batch_divisibility_req")
    if networks.initial_state():
        networks.sequence_length = agent.config.model.max_seq_len


def add_target(agent: Agent, online: Any, target: Any, tau: float | None = None) -> None:
    if tau is None and not isinstance(agent.config, TargetConfig):
        raise HookError(
            f"{plugin_label(agent.algorithm)} has a target network, so its Config must "
            "inherit from hookrl.TargetConfig. Or give policy.track a tau."
        )
    agent.networks.targets.add(online, target, tau)


def _make_models(agent: Agent, existing: Any, given: dict[str, Any]) -> None:
    hooks, networks = agent.hooks, agent.networks
    model = networks.model = hooks.call("make_model", **given) if existing is None else existing
    if not isinstance(model, keras.Model):
        who = hooks.blame("make_model") if existing is None else "existing_model"
        raise HookError(f"{who} must give a Keras 3 model, not {model!r}.")
    agent.state.add("model", model)
    networks.actors.add(model)
    networks.units.adopt(model)
    networks.output_names = networks.prepare(model)
    if agent.algorithm.target_network:
        target = hooks.call("make_model", **given) if existing is None else model
        networks.target_model = _clone(model) if target is model else target
        networks.actors.add(networks.target_model)
        networks.prepare(networks.target_model)
        agent.state.add("target_model", networks.target_model)
        add_target(agent, model, networks.target_model)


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
