"""Episodes by their seeds, rules in place of policies, and paired differences."""

import functools
import time

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl.core.envs.names import arguments_of
from support import AT_ONCE, EAGER, close, constant_outputs, make, refused
from support.agent_envs import Shifts, Signal
from support.envs import Weather


def own_loop(env, rule, seed):
    (obs, _), total, ended = env.reset(seed=seed), 0.0, False
    while not ended:
        obs, reward, *ends, _ = env.step(rule(obs))
        total, ended = total + reward, any(ends)
    return total


def always_one():
    return make(EAGER, [constant_outputs([0, 1])], env=Weather())


@pytest.mark.parametrize(
    "env",
    [
        Weather,
        Weather(),
        *(
            gym.vector.SyncVectorEnv([Weather] * 3, autoreset_mode=mode)
            for mode in gym.vector.AutoresetMode
        ),
    ],
)
def test_episode_i_is_that_of_the_seed_plus_i(env):
    expected = [own_loop(Weather(), lambda obs: 1, 10_000 + i) for i in range(19)]
    close(hookrl.evaluate(always_one(), env, 19, seed=10_000).returns, expected)


def test_a_copy_takes_no_step_beyond_its_episodes():
    steps = []

    class Counted(Weather):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    assert sum(hookrl.evaluate(always_one(), Counted, 8).lengths) == len(steps)


def test_all_evaluations_of_all_runs_play_the_same_episodes():
    found = set()
    for seed in (0, 1):
        policy = make({**EAGER, **AT_ONCE, "seed": seed}, env=Weather())
        metrics = hookrl.train(policy, Weather, 2, eval_every=1).metrics
        found |= {row["eval_return_mean"] for row in metrics}
    assert len(found) == 1 and hookrl.evaluate(policy, Weather, 5).mean_return not in found


def test_a_baseline_plays_the_same_episodes():
    env = functools.partial(Weather, gain=0.01)
    result = hookrl.evaluate(always_one(), env, 4, seed=1, baseline=lambda obs: 0)
    gains = 0.01 * np.array(result.lengths)
    assert result.baseline.lengths == result.lengths and len(set(result.lengths)) > 1
    close(result.difference, gains.mean())
    reach = 3.182446 * gains.std(ddof=1) / 2  # Student's t with three degrees of freedom.
    close(result.difference_interval, gains.mean() + np.array([-reach, reach]))
    assert hookrl.evaluate(always_one(), env, 2).difference is None


def test_a_rule_sees_what_its_own_loop_would_and_is_reset():
    class Damper:
        def reset(self):
            self.total = 0.0

        def __call__(self, obs):
            self.total += obs[2]
            return -0.5 * self.total  # Beyond the bounds, and without their shape.

    def afresh(seed):
        (rule := Damper()).reset()
        env = gym.make("Pendulum-v1", max_episode_steps=20)
        return own_loop(env, lambda obs: np.float32([rule(obs)]), seed)

    env = functools.partial(gym.make, "Pendulum-v1", max_episode_steps=20)
    close(hookrl.evaluate(Damper(), env, 2, seed=5).returns, [afresh(5), afresh(6)])
    assert np.abs(hookrl.collect(Damper(), env, 2, seed=5)["actions"]).max() == 2


def test_a_rule_gives_the_steps_of_a_policy_that_acts_alike(tmp_path):
    own = hookrl.collect(lambda obs: 1, Weather, 3, seed=2, out=tmp_path / "rule.npz")
    theirs = hookrl.collect(always_one(), Weather, 3, seed=2)
    assert list(own) == list(theirs)
    for name in own:
        close(own[name], theirs[name])
        assert own[name].dtype == theirs[name].dtype
    hookrl.train(make(EAGER, algorithm="bc", env=Weather()), tmp_path / "rule.npz", 1)


def test_a_rule_plays_all_agents():
    steps = hookrl.collect(lambda obs: 1, Shifts(a=range(4), b=range(2, 4)), 2)["b"]
    assert steps["env_step"].tolist() == steps["global_state"].ravel().tolist() == [2, 3] * 2
    assert steps["env_episode"].tolist() == [0, 0, 1, 1]

    def talk(obs):
        return obs if np.ndim(obs) == 0 else int(obs[1])

    assert hookrl.evaluate(talk, Signal, 4).agent_returns == {"speaker": 1, "listener": 1}


@pytest.mark.parametrize(
    ("action", "message"), [(2, "chose 2.0, which is not in"), (0.5, "not in"), ([0, 1], "shape")]
)
def test_a_rules_wrong_action_is_named(action, message):
    with refused(message):
        hookrl.evaluate(lambda obs: action, Weather)


class Mixed:
    def __init__(self, rate, widths, api_key, address, minutes):
        self._rate, self.widths, self.api_key, self.address = rate, widths, api_key, address
        self.seconds = tf.constant(0.1 * minutes)
        self.calls = 0
        self.deadline = time.time() + minutes

    def count(self):
        self.calls += 1


def test_a_hooks_arguments_have_no_secrets_and_no_counters():
    hook = Mixed(0.5, [4, 4], "planted", "https://me:planted@host/a", 2)
    found = arguments_of(hook, is_callback=False)
    assert found.pop("address").startswith("#")
    assert found == {"rate": "0.5", "widths": "[4, 4]", "seconds": "0.2"}
    assert arguments_of(hook, is_callback=True) == {"rate": "0.5", "seconds": "0.2"}
