"""A team's returns over several steps, while agents come and go."""

import pytest

import hookrl
from support import AT_ONCE
from support.agent_envs import Shifts, policy_for, team_targets

THREE_STEPS = {**AT_ONCE, "rollout_fragment_length": 12, "train_batch_size": 200, "n_step": 3}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Shifts(a=range(4), b=range(1)), [1 + 8 / 2, 1.75, 1.5, 1]),
        (Shifts(a=range(5), b=range(2, 4)), [1.5 + 16 / 4, 1 + 16 / 2, 1.5 + 8 / 4, 5, 1]),
    ],
    ids=["dies", "joins and dies"],
)
def test_a_return_stops_where_the_team_changes(env, expected):
    targets = team_targets(env, THREE_STEPS, steps=12)
    assert [max(each) for each in targets] == expected
    assert all(len(each) == 1 for each in targets)


@pytest.mark.slow
def test_vdn_learns_the_whole_return_when_an_agent_dies():
    env = Shifts(a=range(4), b=range(1))
    config = {**AT_ONCE, "n_step": 3, "gamma": 1.0, "lr": 0.01, "model.fcnet_hiddens": [32]}
    config |= {"extensions.qmix.mixer": "vdn", "target_network_update_freq": 20}
    policy = policy_for(env, None, config, ["qmix", "agent_id"], "dqn")
    hookrl.train(policy, env, 3000)
    extras = [policy.compute_single_action([0], info={"agent_index": i})[2] for i in (0, 1)]
    assert sum(each["q_values"].max() for each in extras) == pytest.approx(4, abs=0.25)
