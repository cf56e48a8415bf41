"""A user's implementation of each hook changes what training does, in each execution mode.

The hooks share a few runs, as each run has to be compiled. Every hook leaves its own mark.
"""

import functools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import HookRLError, hookimpl
from hookrl.core.hooks.checks import read_specs
from hookrl.distributions import Categorical
from hookrl.registry.hook_specs import EngineHooks
from support import AT_ONCE, MODES, RAW, close, constant_outputs, make, plugin, with_toy_losses
from support.envs import Counter

STEPS = 6
pytestmark = [pytest.mark.parametrize("mode", MODES), with_toy_losses]


class Learning:
    """Turns each update into `bias[0] += 0.5 · (2 + 3) · 10 · 2`: see the assertions."""

    def __init__(self):
        self.events = []

    @hookimpl
    def setup(self, policy):
        self.updates = policy.track("updates", tf.Variable(0))

    @hookimpl
    def optimizer(self):
        return keras.optimizers.SGD(0.5)

    @hookimpl
    def action_distribution_fn(self, obs_batch):
        return tf.zeros_like(obs_batch) + tf.constant([0.0, 1.0]), Categorical, []

    @hookimpl
    def extra_action_out_fn(self, input_dict):
        return {"seven": input_dict["obs"][:, 0] * 0 + 7}

    @hookimpl
    def postprocess_trajectory(self, sample_batch):
        sample_batch["seventy"] = sample_batch["seven"] * 10
        return sample_batch

    @hookimpl
    def prepare_batch(self, train_batch):
        return {**train_batch, "rewards": tf.ones_like(train_batch["rewards"]) * -4}

    @hookimpl
    def loss(self, model, outputs):
        outputs["note"] = tf.constant(2)
        return 2 * model.weights[1][0]

    @hookimpl
    def extra_loss(self, model):
        return 3 * model.weights[1][0]

    @hookimpl
    def compute_gradients_fn(self, tape, loss, variables):
        return [(10 * tape.gradient(loss, variables[1]), variables[1])]

    @hookimpl
    def apply_gradients_fn(self, optimizer, grads):
        optimizer.apply_gradients([(-2 * gradient, variable) for gradient, variable in grads])

    @hookimpl
    def stats_fn(self, train_batch):
        return {name: train_batch.mean(train_batch[name]) for name in ("seventy", "rewards")}

    @hookimpl
    def grad_stats_fn(self, grads):
        return {"bias_gradient": grads[1][0]}

    @hookimpl
    def extra_learn_fetches_fn(self, outputs):
        return {"note": outputs["note"]}

    @hookimpl
    def after_update(self, outputs):
        self.updates.assign_add(outputs["note"])

    @hookimpl
    def on_train_start(self, policy):
        self.events.append(("start", policy.global_timestep))

    @hookimpl
    def on_episode_end(self, episode):
        self.events.append((episode.episode_return, episode.length, episode.timestep))

    @hookimpl
    def on_train_result(self, policy, result):
        if result["timestep"] == STEPS:
            policy.request_stop()

    @hookimpl
    def on_train_end(self, result):
        self.events.append(("end", result["timestep"]))


@functools.cache
def learning_run(mode):
    env, hooks = Counter(), Learning()
    config = {**AT_ONCE, "execution": mode, "grad_clip": None}
    config["exploration_config.epsilon_schedule"] = 0
    policy = make(config | RAW, [constant_outputs([100, 0]), hooks], env=env)
    result = hookrl.train(policy, env, 100, report_every=3)
    assert result.execution == mode
    return types.SimpleNamespace(env=env, hooks=hooks, policy=policy, stats=result.metrics[-1])


def test_model_loss_gradient_and_optimizer_hooks(mode):
    run = learning_run(mode)
    # make_model starts at 100. loss 2 + extra_loss 3, × 10 in compute_gradients_fn, × -2 in
    # apply_gradients_fn, × -0.5 by the optimizer: +50 an update.
    close(run.policy.model.weights[1], [100 + 50 * STEPS, 0])
    assert run.stats["bias_gradient"] == 50
    assert run.stats["cur_lr"] == 0.5


def test_action_distribution_fn(mode):
    assert learning_run(mode).env.actions == [1] * STEPS


def test_extra_action_out_postprocess_prepare_batch_and_stats(mode):
    stats = learning_run(mode).stats
    assert (stats["seventy"], stats["rewards"]) == (70, -4)


def test_setup_and_after_update(mode):
    assert learning_run(mode).policy.tracked["updates"] == 2 * STEPS


def test_callbacks_and_request_stop(mode):
    assert learning_run(mode).hooks.events == [("start", 0), (6, 3, 3), (1, 1, 4), ("end", STEPS)]


def test_extra_learn_fetches_fn(mode):
    policy = make({"execution": mode}, [Learning()])
    batch = {"obs": np.zeros((2, 2)), "rewards": [0, 0], "terminateds": [0, 0], "seventy": [1, 1]}
    assert policy.learn_on_batch(batch)["note"] == 2


def test_action_sampler_fn_td_target_and_a_shield(mode):
    def action_sampler_fn(obs_batch, outputs):
        outputs["env_actions"] = tf.zeros_like(obs_batch[:, 0], tf.int32)
        return tf.ones_like(obs_batch[:, 0], tf.int32), None, None, []

    hooks = plugin(
        action_sampler_fn=action_sampler_fn,
        td_target=lambda train_batch: tf.ones_like(train_batch["rewards"]) * 8,
    )
    env = Counter()
    policy = make(
        {**AT_ONCE, "execution": mode, "lr": 0}, [constant_outputs([0, 5]), hooks], env=env
    )
    result = hookrl.train(policy, env, 3)
    assert env.actions == [0, 0, 0]
    assert result.metrics[-1]["mean_td_error"] == 5 - 8


def test_validate_spaces_and_divisibility(mode):
    def validate_spaces(action_space):
        raise HookRLError(f"no {action_space}")

    with pytest.raises(HookRLError, match=r"no Discrete\(2\)"):
        make({"execution": mode}, [plugin(validate_spaces=validate_spaces)])
    hooks = [
        plugin(get_batch_divisibility_req=lambda: 4),
        plugin(get_batch_divisibility_req=lambda: 6),
    ]
    with pytest.raises(HookRLError, match=r"train_batch_size has 32 .* multiple of 12.* 24 or 36"):
        hookrl.train(make({"execution": mode}, hooks, env=Counter()), Counter(), 1)


def test_no_hook_is_left_out_of_this_file(mode):
    elsewhere = {"make_model", "action_sampler_fn", "validate_spaces", "get_batch_divisibility_req"}
    # test_encoders.py, test_objectives.py and test_timeline.py have these.
    elsewhere |= {"make_encoder", "transform_observation", "make_source", "relabel"}
    elsewhere |= {"on_evaluation", "make_memory"}  # In test_steering.py and test_memory.py.
    assert set(read_specs(EngineHooks)) - set(vars(Learning)) == elsewhere
