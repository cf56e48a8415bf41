"""Wires a policy's parts, and then lets its hooks fill them."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.audit.dummy_pass import run_dummy_pass
from hookrl.core.agent.counters import Counters, RandomStreams
from hookrl.core.agent.defaults import DefaultEncoder, Defaults, DefaultSource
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
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import AlgorithmConfig, TargetConfig
from hookrl.core.hooks.checks import Spec, plugin_label
from hookrl.core.hooks.manager import HookManager
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.hooks.tenancy import Tenancy
from hookrl.core.models.batch_normalizer import BatchNormalizer
from hookrl.core.models.catalog import CatalogModel
from hookrl.core.models.exploration import Exploration
from hookrl.core.ops.devices import current_device
from hookrl.core.spaces.agents import Agents
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.callbacks.python_calls import PythonCalls
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.variables import variables_of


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
    networks = Networks(hooks, scopes, schema, codecs, algorithm.continuous_distribution)
    exploration = Exploration(config.exploration_config, codecs.actions.policy_space)
    later = {"make_encoder": DefaultEncoder(), "make_source": DefaultSource()}
    defaults = [plugin for hook, plugin in later.items() if specs[hook].is_engines]
    plugins = [Defaults(networks, exploration), *defaults, algorithm, *extensions]
    hooks.add_plugins(plugins, plugin_label(algorithm), tenancies)

    normalizer = BatchNormalizer.of(schema, codecs.observation_space, config)
    history = History(schema, normalizer, networks.initial_state, exploration.state_specs)
    objectives = Objectives(hooks, state, counters, faults, config)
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
        normalizer=normalizer,
        exploration=exploration,
        networks=networks,
        python_calls=PythonCalls(faults),
        teammates=Teammates(agents, scopes),
        actor=Actor(hooks, scopes, faults, networks, history, codecs.actions),
        learner=Learner(hooks, scopes, counters, networks, objectives, shards),
    )


def set_up(agent: Agent, existing_model: Any = None) -> None:
    """Call the plain hooks in order, then the dummy pass."""
    hooks, state, networks = agent.hooks, agent.state, agent.networks
    objectives = agent.learner.objectives
    given = {
        "observation_space": agent.codecs.observation_space,
        "action_space": agent.codecs.action_space,
        "config": agent.config,
    }
    hooks.call("validate_spaces", **given)
    agent.exploration.check_fit()
    state.in_setup = True
    with _seeded_initializers(agent.config.seed):
        _make_models(agent, existing_model, given)
        hooks.call("setup")
        objectives.ensure_primary(networks.model)
        objectives.make_optimizers()
    state.in_setup = False
    state.add("observation_filter", agent.normalizer.observations.variables)
    state.add("reward_filter", agent.normalizer.rewards.variables)
    counters = {
        "global_timestep": agent.counters.timestep,
        "num_grad_updates": agent.counters.num_grad_updates,
    }
    state.add_others("counters", counters)
    agent.caller.primary_objective = objectives.primary.name
    agent.learner.divisibility = hooks.call("get_batch_divisibility_req")
    if networks.initial_state():
        networks.sequence_length = agent.config.model.max_seq_len
    agent.findings = run_dummy_pass(agent)
    agent.schema.drop_unread_agent_columns()
    agent.findings.problems += _idle_keys(agent)
    for problem in agent.findings.problems:
        warn(problem)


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
    networks.output_names = networks.prepare(model)
    if agent.algorithm.target_network:
        target = hooks.call("make_model", **given) if existing is None else model
        networks.target_model = _clone(model) if target is model else target
        networks.prepare(networks.target_model)
        agent.state.add("target_model", networks.target_model)
        add_target(agent, model, networks.target_model)


def _idle_keys(agent: Agent) -> Iterator[str]:
    """A sentence for each key that this model or these observations leave without effect."""
    config = agent.config
    defaults = type(config)()
    is_recurrent = bool(agent.networks.initial_state())
    if not is_recurrent and config.model.max_seq_len != defaults.model.max_seq_len:
        yield "model.max_seq_len has no effect without a recurrent model."
    if config.model.share_encoder and not variables_of(agent.networks.shared_encoder):
        yield (
            "model.share_encoder has no effect without critics, and an encoder that has weights, "
            "as that of an image has. A value function shares its layers by vf_share_layers."
        )
    is_asked = config.observation_filter not in ("NoFilter", defaults.observation_filter)
    if is_asked and not (agent.normalizer.observations.variables or agent.findings.problems):
        yield (
            f"observation_filter has no effect on {agent.codecs.observation_space}: it "
            "standardises a Box that is not uint8, and reaches beyond [0, 1]."
        )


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
