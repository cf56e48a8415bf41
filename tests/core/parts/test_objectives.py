"""Objectives with their own rate, limit, variables and source; and moving averages."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError, hookimpl
from support import AT_ONCE, EAGER, RAW, Seen, close, make, plugin, random_batch
from support.envs import Counter


class Slope:
    """An objective whose gradient is 10 times its batch's mean reward, under plain descent."""

    def __init__(self, **options):
        self.options = options

    @hookimpl
    def setup(self, policy):
        self.x = policy.track("x", tf.Variable(0.0))
        policy.add_objective("slope", self.x, **self.options)

    @hookimpl
    def optimizer(self, config):
        return keras.optimizers.SGD(config.lr)

    @hookimpl
    def loss(self, train_batch, objective):
        return (
            10 * self.x * train_batch.mean(train_batch["rewards"]) if objective == "slope" else None
        )


@pytest.mark.parametrize(
    ("options", "moved"),
    [
        ({}, 2 * 0.1 * 4),
        ({"lr": 0.5}, 2 * 0.5 * 4),
        ({"grad_clip": 7}, 2 * 0.1 * 7),
        ({"lr": [[0, 1.0], [4, 0.0]]}, (0.75 + 0.5) * 4),
    ],
)
def test_its_own_rate_and_limit(options, moved):
    slope, env = Slope(**options), Counter((1,))
    policy = make({**AT_ONCE, **EAGER, "lr": 0.1, "grad_clip": 4}, [slope], env=env)
    stats = hookrl.train(policy, env, 2).metrics[-1]
    close([slope.x, stats["cur_lr"]], [-moved, 0.1])


def test_each_objective_of_sac_has_its_rate():
    rates = {"critic_lr": 0.1, "actor_lr": 0.01, "alpha_lr": 0.001}
    policy = make({**EAGER, **rates}, actions=spaces.Box(-1, 1, (1,)), algorithm="sac")
    before = policy.get_weights()
    policy.learn_on_batch(random_batch(policy))
    moved = {name: abs(new - before[name]).max() for name, new in policy.get_weights().items()}
    # Adam's first step is as long as its rate.
    for part, rate in [("tracked/critic", 0.1), ("model", 0.01), ("tracked/log_alpha", 0.001)]:
        close(max(x for name, x in moved.items() if name.startswith(part)), rate, atol=rate / 50)


class Latest(hookrl.Source):
    """Only ever the newest step."""

    capacity = batch_size = 1

    def select(self, span, update, timestep, seed):
        return hookrl.Selection(
            span.end - 1, tf.zeros([1], tf.int64), tf.ones([1]), tf.ones([1, 1], bool)
        )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "fused", "stepwise"])
def test_its_own_source_gives_steps_that_prepare_batch_has_not_seen(mode):
    slope, env = Slope(source=Latest, lr=1.0), Counter((5,))
    zeroing = plugin(
        prepare_batch=lambda train_batch: {**train_batch, "rewards": 0 * train_batch["rewards"]}
    )
    config = {**AT_ONCE, "execution": mode, "grad_clip": None}
    hookrl.train(make(config, [slope, zeroing], env=env), env, 4)
    close(slope.x, -10 * (1 + 2 + 3 + 4))


def test_a_hook_chooses_the_source():
    def make_source(config, num_envs, sequence_length):
        return Latest(config, num_envs, sequence_length)

    env, seen = Counter((5,)), Seen("rewards")
    hookrl.train(
        make({**AT_ONCE, **EAGER}, [plugin(make_source=make_source), seen], env=env), env, 3
    )
    close([batch["rewards"] for batch in seen.batches], [[1], [2], [3]])
    with pytest.raises(HookRLError, match=r"Mine.make_source must give a hookrl.Source"):
        hookrl.train(make(EAGER, [plugin(make_source=lambda: Latest)], env=env), env, 1)


def extending(objective):
    def setup(policy):
        policy.extend_objective(objective, policy.track("x", tf.Variable(0.0)))

    return plugin(setup=setup, extra_loss=lambda policy: 3 * policy.tracked["x"])


@pytest.mark.parametrize(("algorithm", "objective"), [("dqn", "main"), ("sac", "actor")])
def test_an_extended_objective_trains_the_new_variable(algorithm, objective):
    descent = plugin(optimizer=lambda: keras.optimizers.SGD(0.5))
    policy = make(
        {**EAGER, **RAW, "grad_clip": None}, [extending(objective), descent], algorithm=algorithm
    )
    policy.learn_on_batch(random_batch(policy))
    close(policy.tracked["x"], -1.5)


def test_extending_a_misspelt_objective():
    with pytest.raises(HookRLError, match=r"no objective 'actr'. Did you mean actor"):
        make(EAGER, [extending("actr")], algorithm="sac")


def test_a_moving_average_on_an_algorithm_without_targets():
    def setup(policy):
        policy.track("slow", policy.build_model(), target_of=policy.model, tau=0.25)

    policy = make({**EAGER, "lr": 0.1}, [plugin(setup=setup)], algorithm="bc")
    average = policy.model.get_weights()[0]
    for _ in range(2):
        policy.learn_on_batch(random_batch(policy))
        average = 0.75 * average + 0.25 * policy.model.get_weights()[0]
    close(policy.tracked["slow"].get_weights()[0], average)
    assert not np.allclose(average, policy.model.get_weights()[0], atol=0.01)


@pytest.mark.parametrize("order", [1, -1], ids=["newest first", "oldest first"])
def test_a_chain_of_targets_keeps_the_latest_versions(order):
    def setup(policy):
        chain = [policy.target_model, policy.build_model(), policy.build_model()]
        for place in [1, 2][::order]:
            policy.track(f"older_{place}", chain[place], target_of=chain[place - 1])

    policy = make(EAGER, [plugin(setup=setup)])
    for version in (1.0, 2.0, 3.0, 4.0):
        policy.model.heads[0].bias.assign([version, version])
        policy.update_target()
    chain = [policy.target_model, policy.tracked["older_1"], policy.tracked["older_2"]]
    assert [float(each.heads[0].bias[0]) for each in chain] == [4, 3, 2]
