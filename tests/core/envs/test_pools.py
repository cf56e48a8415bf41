"""The ids of EnvPool."""

import numpy as np
import pytest

import hookrl
from hookrl.core.envs.ids import make_env
from support import assert_same_weights, close, make, refused
from support.envs import Bandit
from support.inside import session_of

pytest.importorskip("envpool")
CARTPOLE = "envpool/CartPole-v1"


def test_a_copy_follows_its_seed_and_gymnasiums_dynamics():
    ours, theirs = make_env(CARTPOLE, max_episode_steps=3), make_env("CartPole-v1")
    first, again, other = (ours.reset(seed=seed)[0] for seed in (2**31 - 1, 2**31 - 1, 2))
    assert (first == again).all() and (first != other).all()
    theirs.reset()
    theirs.unwrapped.state = other.astype(float)
    for step, action in enumerate([1, 0, 0]):
        obs, *rest = ours.step(action)
        close(obs, theirs.step(action)[0])
        assert rest == [1, False, step == 2, {}]


@pytest.mark.slow
def test_the_copies_of_a_run_are_one_pool_and_a_seed_has_one_result():
    policies = [make({"num_envs": 4}, algorithm="ppo", env=make_env(CARTPOLE)) for _ in "ab"]
    for policy in policies:
        hookrl.train(policy, CARTPOLE, 2200)
    assert_same_weights(*policies)
    assert [pool.num_envs for pool in session_of(policy).feed.envs.local] == [4]
    one, other = (hookrl.evaluate(x, CARTPOLE, episodes=6, seed=1).returns for x in policies)
    assert np.array_equal(one, other) and len(set(one)) > 1


def test_mistakes_are_named():
    for name, keywords, message in (
        ("envpool/CartPol-v1", {}, "Did you mean envpool/CartPole-v1"),
        (CARTPOLE, {"batch_size": 1}, "takes no batch_size"),
        (CARTPOLE, {"gravity": 1}, "does not take .*gravity"),
    ):
        with refused(message):
            make_env(name, **keywords)


@pytest.mark.slow
def test_large_images_are_fused_only_where_any_thread_may_step_them():
    name = "envpool/Pong-v5"
    policy = make({"num_steps_sampled_before_learning_starts": 0}, env=make_env(name))
    assert hookrl.train(policy, name, 4).execution == "fused"
    own = Bandit(policy.action_space, float, policy.observation_space)
    assert hookrl.train(policy, own, 4).execution == "stepwise"
