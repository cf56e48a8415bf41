import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from hookrl.core.envs.classic_control import TWINS
from support import AT_ONCE, MODES, Spy, assert_same_weights, close, make


@pytest.mark.parametrize("name", TWINS)
def test_each_step_matches_gymnasiums(name):
    twin, env, rng = TWINS[name](), gym.make(name), np.random.default_rng(0)
    env.action_space.seed(0)
    obs, rows = env.reset(seed=0)[0], []
    for _ in range(4000):
        action = env.action_space.sample()
        if name in ("MountainCar-v0", "Acrobot-v1") and rng.random() < 0.8:
            action = 2 * (obs[-1] > 0)  # Pumping reaches the goal, and the wall.
        state = np.array(env.unwrapped.state, np.float32)
        obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((state, action, obs, reward, terminated))
        if terminated or truncated:
            obs = env.reset()[0]
    states, actions, *expected = map(np.array, zip(*rows, strict=True))
    following, rewards, terminateds = twin.step(tf.constant(states), tf.constant(actions), None)
    close(twin.observe(following), expected[0], atol=1e-4)
    close(rewards, expected[1], atol=1e-4)
    np.testing.assert_array_equal(terminateds, expected[2])
    assert expected[2].any() == (name != "Pendulum-v1")

    ours = twin.observe(twin.reset(4000, tf.constant([1, 2]))).numpy()
    theirs = np.array([env.reset()[0] for _ in range(4000)])
    for measure in (np.min, np.max, np.mean):
        assert (abs(measure(ours, 0) - measure(theirs, 0)) <= 0.04 * np.ptp(theirs, 0)).all()


class Stairs(hookrl.TensorEnv):
    """Counts steps, and pays the count. Copy 0 terminates at 2, and the others are truncated."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 3

    def reset(self, count, seed):
        return {"t": tf.zeros([count, 1]), "copy": tf.range(count)}

    def observe(self, state):
        return state["t"]

    def step(self, state, actions, seed):
        t = state["t"] + 1
        return {**state, "t": t}, t[:, 0], (t[:, 0] == 2) & (state["copy"] == 0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_ones_own_is_reset_truncated_and_evaluated(mode):
    spy, env = Spy(32, obs=[1], new_obs=[1], terminateds=[], truncateds=[]), Stairs()
    config = {**AT_ONCE, "num_envs": 2, "rollout_fragment_length": 6, "execution": mode}
    policy = make(config, [spy], env=env)
    last = hookrl.train(policy, env, 12).metrics[-1]
    assert (last["episodes"], last["episode_return_mean"]) == (5, (3 * 3 + 2 * 6) / 5)
    close(spy["new_obs"], spy["obs"] + 1)
    close(spy["truncateds"], spy["new_obs"][:, 0] == 3)
    assert set(spy["new_obs"][spy["terminateds"] == 1, 0]) == {2}
    assert hookrl.evaluate(policy, env, 2).returns == [3, 3]


@pytest.mark.slow
def test_what_is_learnt_on_a_twin_holds_on_gymnasiums_and_resumes_exactly(tmp_path):
    config = {"num_envs": 64, "rollout_fragment_length": 32, "minibatch_size": 512, "lr": 3e-3}
    config.update({"model.fcnet_hiddens": [32], "lr_decay": 0})
    policy = make(config, algorithm="ppo", env=gym.make("CartPole-v1"))
    hookrl.train(policy, "tensor/CartPole-v1", 6400, out=tmp_path, eval_every=0)
    hookrl.train(policy, "tensor/CartPole-v1", 128_000 - 6400)
    assert_same_weights(hookrl.resume(tmp_path, 128_000).policy, policy)
    assert hookrl.evaluate(policy, "CartPole-v1", 10).mean_return > 400


def test_refusals():
    class Wide(Stairs):
        def observe(self, state):
            return tf.tile(state["t"], [1, 2])

    for env, hooks, message in [
        ("tensor/Cartpole-v0", [], "Did you mean tensor/CartPole-v1"),
        ("tensor/CartPole-v1", [], "observation space is"),
        (Stairs(), ["action_mask"], "a TensorEnv has no info"),
        (Wide(), [], r"Wide's obs has shape \(1, 2\), and must have \(1, 1\)"),
    ]:
        with pytest.raises(HookRLError, match=message):
            hookrl.train(make({"execution": "eager"}, hooks, env=Stairs()), env, 1)
