"""A copy that raises or dies is replaced on request, and its episode counts as truncated."""

import functools
import os
import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest

import hookrl
from support import EAGER, MODES, make, plugin, refused, slow, told, without_updates
from support.agent_envs import Drifters, DriftersInTurn, policy_for
from support.inside import store_of

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = without_updates
REPLACED = r"copy 0 is replaced \(\d of \d\), after .*Error|no update yet"


class Crashing(gym.Env):
    """Shows its own steps and its gain, and pays that. Episodes have 3 steps, and the 6th fails."""

    observation_space, action_space = gym.spaces.Box(0, 99, (2,)), gym.spaces.Discrete(2)

    def __init__(self, how="raises", last=6):
        self.how, self.last, self.steps, self.gain = how, last, 0, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.how == "in reset" and self.steps == self.last:
            raise OSError("no licence")
        return np.float32([self.steps, self.gain]), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.last and self.how != "in reset":
            if self.how == "dies":
                os._exit(3)
            if self.how == "is malformed":
                return np.zeros(5), 0.0, False, False, {}
            raise OSError("the solver diverged")
        ended = self.steps % 3 == 0
        return np.float32([self.steps, self.gain]), self.gain, ended, False, {"at": self.steps}


def stored(policy, *names):
    table = next(store_of(policy).tables()["steps"].chunks(1000))
    return [table[name].tolist() for name in names]


def trained(how, steps, **config):
    episodes = []
    hook = plugin(
        on_train_start=lambda envs: envs.set_attr("gain", 2.0),
        on_episode_end=lambda episode: episodes.append(episode),
    )
    policy = make({"max_env_restarts": 2, **config}, [hook], env=Crashing())
    return policy, hookrl.train(policy, functools.partial(Crashing, how), steps), episodes


@pytest.mark.parametrize(
    ("how", "config"),
    [
        ("raises", {"execution": "fused"}),
        *(slow("raises", {"execution": mode}) for mode in MODES[1:]),
        slow("raises", {"gym_env_vectorize_mode": "async"}),
        slow("dies", {"gym_env_vectorize_mode": "async"}),
        slow("dies", {"overlap_updates": True}),
    ],
)
def test_the_episode_is_cut_before_the_lost_step_and_the_new_copy_keeps_its_attributes(how, config):
    with told(REPLACED):
        policy, result, episodes = trained(how, 12, **config)
    t, terminated, truncated, rewards = stored(policy, "t", "terminateds", "truncateds", "rewards")
    assert t == [0, 1, 2, 0, 1] * 2 + [0, 1]
    assert terminated == [0, 0, 1, 0, 0] * 2 + [0, 0]
    assert truncated == [0, 0, 0, 0, 1] * 2 + [0, 0]
    assert rewards == [2] * 12
    assert [(x.length, x.episode_return, x.info) for x in episodes] == [
        (3, 6, {"at": 3}),
        (2, 4, {}),
    ] * 2
    assert result.metrics[-1]["env_restarts"] == 2


def test_a_reset_that_fails_loses_no_step():
    with told(REPLACED):
        policy, _, episodes = trained("in reset", 8, **EAGER)
    assert stored(policy, "t", "truncateds") == [[0, 1, 2, 0, 1, 2, 0, 1], [0] * 8]
    assert [x.info for x in episodes] == [{"at": 3}, {"at": 6}]


def test_the_run_ends_once_the_restarts_are_spent_and_at_once_by_default():
    with told(REPLACED), pytest.raises(OSError, match=r"(?s)diverged.*replaced 2 times"):
        trained("raises", 20, **EAGER)
    with pytest.raises(OSError, match="diverged"):
        trained("raises", 20, max_env_restarts=0, **EAGER)


def test_a_mistake_in_the_environment_and_an_object_are_refused():
    with refused("has shape"):
        trained("is malformed", 12, **EAGER)
    with refused("max_env_restarts needs an id or a factory"):
        hookrl.train(make({"max_env_restarts": 1, **EAGER}, env=Crashing()), Crashing(), 4)


def test_an_evaluation_plays_the_episode_again():
    lives = iter([2, 99, 99, 99])
    policy = make({"max_env_restarts": 1, **EAGER}, env=Crashing())
    with told(REPLACED):
        steps = hookrl.collect(policy, lambda: Crashing(last=next(lives)), 3)
    assert (steps["new_obs"][:, 0] == steps["obs"][:, 0] + 1).all()
    assert steps["terminateds"].sum() == 3 and not steps["truncateds"].any()


@pytest.mark.parametrize("kind", [Drifters, DriftersInTurn])
@pytest.mark.slow
def test_each_agents_episodes_stay_whole(kind):
    class Failing(kind):
        calls = 0

        def step(self, actions):
            self.calls += 1
            if self.calls == 12:
                raise OSError
            return super().step(actions)

    policy = policy_for(
        Failing, config={"max_env_restarts": 9, "replay_buffer_config.capacity": 999}
    )
    with told(REPLACED):
        result = hookrl.train(policy, Failing, 40)
    counts, store = store_of(policy).count.numpy(), store_of(policy)
    t, terminated, truncated = (
        np.reshape(x, (-1, store.num_envs))
        for x in stored(policy, "t", "terminateds", "truncateds")
    )
    for lane, count in enumerate(counts):
        ends = (terminated | truncated)[: count - 1, lane]
        assert (ends == (t[1:count, lane] == 0)).all()
    assert result.metrics[-1]["env_restarts"] >= 3 and counts.sum() > 25
