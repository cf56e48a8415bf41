"""The argument `envs` of the `on_*` hooks."""

import functools

import gymnasium as gym
import pytest

import hookrl
from hookrl import HookRLError
from support import EAGER, make, plugin, without_updates
from support.envs import Counter

SHORT = functools.partial(Counter, (2,))


@pytest.mark.slow
@without_updates
@pytest.mark.parametrize(
    ("config", "env"),
    [
        (EAGER, SHORT),
        ({"execution": "fused"}, SHORT),
        (EAGER, lambda: gym.vector.SyncVectorEnv([SHORT] * 2, autoreset_mode="SameStep")),
        ({**EAGER, "gym_env_vectorize_mode": "async"}, SHORT),
    ],
)
def test_a_hook_changes_and_asks_each_copy(config, env):
    lengths, answers = [], []

    def on_train_result(envs, result):
        if result["timestep"] == 8:
            envs.set_attr("lengths", [(3,), (6,)])

    hooks = plugin(
        on_train_result=on_train_result,
        on_episode_end=lambda episode: lengths.append(episode.length),
        on_train_end=lambda envs: answers.extend([envs.get_attr("lengths"), envs.call("observe")]),
    )
    hookrl.train(make({**config, "num_envs": 2}, [hooks], env=Counter()), env, 20, report_every=8)
    assert sorted(lengths) == [2, 2, 2, 2, 3, 3, 6]
    assert answers[0] == ((3,), (6,))
    assert [obs[0] for obs in answers[1]] == [4, 3]


def test_the_wrong_number_of_values_is_refused():
    hooks = [plugin(on_train_start=lambda envs: envs.set_attr("lengths", [1, 2]))]
    with pytest.raises(HookRLError, match="2 values for 1 environments"):
        hookrl.train(make(EAGER, hooks, env=Counter()), Counter(), 1)
