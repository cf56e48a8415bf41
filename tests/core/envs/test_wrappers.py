"""Statistics, attributes and time limits that lie in an environment's wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, TimeLimit
from pettingzoo.utils import BaseParallelWrapper, aec_to_parallel, parallel_to_aec

import hookrl
from hookrl import HookRLError
from hookrl.core.runs.play import play
from hookrl.core.teams.team import roster_of
from support import AT_ONCE, EAGER, close, make, plugin, told, without_updates
from support.agent_envs import Drifters, policy_for
from support.envs import Counter

QUICK = {**AT_ONCE, **EAGER, "num_envs": 2}


class Swing(Counter):
    """Shows 100 at a reset and 104 after its only step: a mean of 102, and a deviation of 2."""

    def __init__(self):
        super().__init__((1,))

    def observe(self):
        return np.full(2, 100 + 4 * self.t, np.float32)


def normalised():
    return NormalizeObservation(Swing())


def first_seen(policy, env):
    return hookrl.collect(policy, env, 2)["obs"][:, 0]


# After 4 steps of 2 copies there have been 10 resets and 8 steps.
SEEN = (100 - np.mean([100] * 10 + [104] * 8)) / np.std([100] * 10 + [104] * 8)


@pytest.mark.parametrize(
    "evaluated_in",
    [
        normalised,
        lambda: SyncVectorEnv([normalised] * 2),
        lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Swing] * 2)),
    ],
)
def test_new_copies_are_played_with_the_statistics_of_all_training_copies(evaluated_in):
    policy = make(QUICK, env=normalised())
    hookrl.train(policy, normalised, 8, eval_every=4, eval_episodes=1)
    close(first_seen(policy, evaluated_in), [SEEN] * 2, atol=0.01)


def test_an_object_has_its_own_statistics_back_and_frozen_ones_are_kept():
    policy, env = make(QUICK, env=normalised()), normalised()
    hookrl.train(policy, normalised, 8)
    close(first_seen(policy, env), [SEEN] * 2, atol=0.01)
    assert env.obs_rms.count < 1 and env.update_running_mean
    env.update_running_mean = False
    close(first_seen(policy, env), [100, 100])


def test_statistics_that_are_unknown_or_out_of_reach_are_refused():
    policy = make(QUICK, env=normalised())
    with told("right only if its weights are untrained"):
        hookrl.evaluate(policy, normalised, 1)
    space = policy.observation_space
    hookrl.train(policy, lambda: gym.wrappers.TransformObservation(Swing(), np.log, space), 4)
    with pytest.raises(HookRLError, match="NormalizeObservation has empty statistics"):
        hookrl.evaluate(policy, normalised, 1)
    policy = make({**QUICK, "gym_env_vectorize_mode": "async", "num_envs": 1}, env=normalised())
    with pytest.raises(HookRLError, match=r"in other processes.*observation_filter"):
        hookrl.train(policy, normalised, 4)


class Bonus(BaseParallelWrapper):
    bonus = 0

    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, dict.fromkeys(rewards, self.bonus), *rest


@without_updates
@pytest.mark.parametrize(
    "outer", [BaseParallelWrapper, lambda x: aec_to_parallel(parallel_to_aec(x))]
)
def test_set_attr_reaches_the_pettingzoo_wrapper_that_has_the_attribute(outer):
    root = Drifters(join=1, end=0)
    root.metadata, root.render_mode = {}, None
    inner = Bonus(root)
    inner.metadata = {}

    def on_train_start(envs):
        envs.set_attr("bonus", 10)
        assert envs.get_attr("bonus") == (10,)

    policy = policy_for(Drifters, None, EAGER, [plugin(on_train_start=on_train_start)])
    hookrl.train(policy, outer(inner), 1)
    assert inner.bonus == 10 and not hasattr(root, "bonus")


@without_updates
def test_set_attr_reaches_the_wrapper_of_a_vector_env():
    env = gym.wrappers.vector.NormalizeReward(SyncVectorEnv([Counter] * 2))
    hook = plugin(on_train_start=lambda envs: envs.set_attr("gamma", 0.5))
    hookrl.train(make(EAGER, [hook], env=Counter()), env, 2)
    assert env.gamma == 0.5


def test_an_episode_is_played_to_its_end_or_is_refused_as_endless():
    roster = roster_of(make(EAGER, env=Counter()))
    for env in (Counter((4,)), TimeLimit(Counter((99,)), 7)):
        (played,) = play(roster, env, 1, patience=5)
        returns, _, length, _ = played.score
        assert length in (4, 7) and returns == {None: sum(range(length + 1))}
    with pytest.raises(HookRLError, match=r"after 5 steps.*max_episode_steps"):
        play(roster, Counter((99,)), 1, patience=5)
    with pytest.raises(HookRLError, match="after 5 steps"):
        play(roster_of(policy_for(Drifters, None, EAGER)), Drifters(end=0), 1, patience=5)


@pytest.mark.slow
def test_a_long_evaluation_acts_alike_once_it_is_compiled(monkeypatch):
    policy = make({"model.use_lstm": True, "model.lstm_cell_size": 4}, env=Counter())
    plain = hookrl.collect(policy, lambda: Counter((20,)), 2, explore=True)
    monkeypatch.setattr("hookrl.core.runs.play._STEPS_BEFORE_COMPILING", 0)
    np.testing.assert_equal(hookrl.collect(policy, lambda: Counter((20,)), 2, explore=True), plain)


@pytest.mark.slow
def test_a_long_episode_gives_its_whole_return():
    env = gym.wrappers.TransformReward(Counter((150_000,)), lambda _: 1.0)
    assert hookrl.evaluate(make(env=env), env, 1).returns == [150_000]
