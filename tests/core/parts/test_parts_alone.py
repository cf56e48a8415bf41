"""An actor and a learner from the few things that they use, with no policy."""

import gc
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import Edition
from hookrl.core.hooks.checks import read_specs
from hookrl.core.hooks.manager import HookManager
from hookrl.core.models.units import Units
from hookrl.core.parts.actor import Actor, History
from hookrl.core.parts.hook_caller import HookCaller, Observer
from hookrl.core.parts.learner import Learner
from hookrl.core.parts.networks import Networks
from hookrl.core.parts.objectives import Objectives
from hookrl.core.parts.scopes import Scope, Scopes
from hookrl.core.parts.shards import Shards
from hookrl.core.parts.state import Counters, RandomStreams, State
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.faults import Faults
from hookrl.registry.hook_specs import EngineHooks
from support import AT_ONCE, BOX, EAGER, close, make
from support.envs import Counter
from support.inside import parts_of, session_of


class Linear:
    """Takes the action with the higher output, and pulls the outputs towards 0."""

    @hookrl.hookimpl
    def action_sampler_fn(self, model, obs_batch):
        return tf.argmax(model(obs_batch), 1), None, None, []

    @hookrl.hookimpl
    def loss(self, model, train_batch):
        return 0.5 * tf.reduce_sum(tf.square(model(train_batch["obs"])))

    @hookrl.hookimpl
    def optimizer(self):
        return keras.optimizers.SGD(0.1)

    @hookrl.hookimpl
    def compute_gradients_fn(self, tape, loss, variables):
        return zip(tape.gradient(loss, variables), variables, strict=True)

    @hookrl.hookimpl
    def apply_gradients_fn(self, optimizer, grads):
        optimizer.apply_gradients(grads)


CODECS = Codecs.of(BOX, spaces.Discrete(2, start=5))
CONFIG = hookrl.AlgorithmConfig()


@pytest.fixture
def given():
    schema, scopes, state = (
        Schema(CODECS.observations.specs, CODECS.actions.specs),
        Scopes(),
        State(),
    )
    caller = HookCaller(scopes, RandomStreams())
    caller.primary_objective = "main"
    hooks = HookManager(
        read_specs(EngineHooks), caller, Observer(schema, state, scopes, 1.0), lambda: None
    )
    hooks.add_plugins([Linear()], "linear", {})
    units = Units(BOX, set(), CONFIG, Edition())
    networks = Networks(hooks, scopes, schema, CODECS, units, hookrl.Algorithm(), set(), None)
    layer = keras.layers.Dense(2, use_bias=False, kernel_initializer="identity")
    networks.model = keras.Sequential([keras.Input([2]), layer])
    state.add("model", networks.model)
    return types.SimpleNamespace(
        schema=schema, scopes=scopes, state=state, hooks=hooks, networks=networks
    )


def test_an_actor(given):
    history = History(given.schema, lambda: False, list, [])
    actor = Actor(given.hooks, given.scopes, Faults(), given.networks, history, CODECS.actions)
    inputs = {"obs": tf.constant([[1.0, 2.0], [4.0, 3.0]]), "prev_rewards": tf.zeros([2])}
    decision = actor.act(inputs, [], Scope("act", 0, 0))
    close([decision.actions, decision.env_actions], [[1, 0], [6, 5]])


def test_a_learner(given):
    counters, model = Counters(), given.networks.model
    objectives = Objectives(given.hooks, given.state, counters, Faults(), CONFIG, Edition())
    objectives.ensure_primary(model)
    objectives.make_optimizers()
    learner = Learner(
        given.hooks, given.scopes, counters, given.networks, objectives, Shards(1), Faults()
    )
    update = learner.update(hookrl.SampleBatch(obs=tf.constant([[1.0, 2.0]])))
    # The outputs are (1, 2), so the kernel's gradient is their outer product with the inputs.
    close(model.get_weights()[0], np.eye(2) - 0.1 * np.array([[1, 2], [2, 4]]))
    assert (update.stats["loss"], counters.num_grad_updates) == (2.5, 1)


def test_no_part_points_back_at_the_policy_or_at_the_record_of_its_parts():
    policy = make({**AT_ONCE, **EAGER}, ["rnd"], env=Counter())
    hookrl.train(policy, Counter, 2)
    agent, session = parts_of(policy), session_of(policy)
    parts = [session, *vars(agent).values()]
    references = [weakref.ref(policy), weakref.ref(agent)]
    del policy, agent
    gc.collect()
    assert [each() for each in references] == [None, None] and parts[0].updated
