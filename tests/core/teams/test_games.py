"""Games whose agents have masks, wait, come and go."""

import numpy as np
import pettingzoo
import pytest
import tensorflow as tf
from gymnasium import spaces
from pettingzoo.utils import turn_based_aec_to_parallel

import hookrl
from hookrl import HookRLError
from support import AT_ONCE, EAGER, Seen, close, plugin
from support.agent_envs import Shifts, policy_for, team_targets

QUICK = {**AT_ONCE, **EAGER}
REPLAY = {**AT_ONCE, "rollout_fragment_length": 12, "train_batch_size": 200}


def test_flags_in_lists_are_read_and_the_list_may_stay_once_all_have_ended():
    class Untidy(Shifts):
        def step(self, actions):
            result = super().step(actions)
            self.agents = self.possible_agents
            return result

    env = Untidy(a=range(9), b=range(9))
    assert hookrl.evaluate(policy_for(env, None, EAGER), env, 2).returns == [9, 9]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Shifts(a=range(4), b=range(1)), [5, 5, 5, 1]),
        (Shifts("b", a=range(4), b=range(1)), [5, 5, 5, 1]),
        (Shifts("ab", a=range(4), b=range(4)), [9, 9, 9, 9]),
        (Shifts(a=range(4), b=range(2, 4)), [5, 9, 9, 1]),
        (Shifts(a=range(2), b=range(2, 4)), [5, 5, 5, 1]),
    ],
    ids=["dies", "is truncated", "time limit", "joins", "takes over"],
)
def test_a_teams_target_has_the_values_of_those_that_are_there_next(env, expected):
    """It is 1, and half of 8 for each such agent."""
    assert team_targets(env, REPLAY) == [{each} for each in expected]


@pytest.mark.slow
def test_a_fragment_that_ends_before_an_agent_joins_bootstraps_a_step_earlier():
    config = {"lambda_": 1.0, "num_envs": 1, "num_epochs": 1, "rollout_fragment_length": 4}
    targets = team_targets(Shifts(a=range(2), b=range(2, 4)), config, "pqn")
    assert targets == [{1 + 5 / 2, 1 + 8 / 2}, {1 + 8 / 2}, {1.5}, {1}]


def test_a_game_that_has_no_state_after_its_end_trains_a_central_critic():
    class Fragile(Shifts):
        def state(self):
            assert self.agents, "The world has been destroyed."
            return super().state()

    env, seen = Fragile(a=range(3), b=range(3)), Seen("global_state", "new_global_state")
    config = {**EAGER, "rollout_fragment_length": 3}
    hookrl.train(policy_for(env, None, config, ["central_critic", seen], "a2c"), env, 3)
    (batch,) = seen.batches
    close(batch["new_global_state"], np.minimum(batch["global_state"] + 1, 2))


def in_turn():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def in_parallel():
    return turn_based_aec_to_parallel(in_turn())


@pytest.mark.parametrize("env", [in_turn, in_parallel])
def test_a_forbidden_move_is_refused(env):
    policy = policy_for(env, None, EAGER)
    with pytest.raises(HookRLError, match=r"action_mask forbids.*hooks=\['action_mask'\]"):
        hookrl.train(policy, env, 30)
    board = {"observation": np.zeros((3, 3, 2), np.int8), "action_mask": np.ones(9, np.int8)}
    board["action_mask"][policy.compute_single_action(board, explore=False)[0]] = 0
    with pytest.raises(HookRLError, match="'player_1' chose an action"):
        hookrl.Team({"both": policy}).compute_actions({"player_1": board}, explore=False)


@pytest.mark.slow
def test_agents_that_wait_in_a_parallel_game_give_the_steps_of_the_turn_based_one():
    batches = []
    for env in (in_turn, in_parallel):
        seen = Seen("obs", "actions", "rewards", "new_obs", "terminateds")
        config = {**QUICK, "rollout_fragment_length": 12}
        hookrl.train(policy_for(env, None, config, ["action_mask", seen]), env, 30)
        batches.append(seen.batches[-1])
    np.testing.assert_equal(*batches)
    assert -1 in batches[1]["rewards"]
    with pytest.raises(HookRLError, match="'player_2' allows nothing, and a hook needs"):
        hookrl.train(policy_for(in_parallel, None, EAGER, ["action_mask", "qmix"]), in_parallel, 1)


def test_compute_actions_needs_only_what_would_change_the_action():
    class Steering(Shifts):
        def action_space(self, agent):
            return spaces.Box(-1, 1, (1,))

    env, observations = Steering(a=range(3)), {"a": np.zeros(1)}
    config = {**EAGER, "exploration_config.type": "OrnsteinUhlenbeckNoise"}
    noisy = hookrl.Team({"a": policy_for(env, None, config, algorithm="ddpg")})
    assert noisy.policies["a"].get_initial_state()
    assert set(noisy.compute_actions(observations, explore=False)) == {"a"}
    config = {**EAGER, "model.use_lstm": True, "model.lstm_use_prev_reward": True}
    team, states = hookrl.Team({"a": policy_for(Shifts(a=[0]), None, config)}), {}
    team.compute_actions(observations, states)
    team.compute_actions(observations, states, rewards={"a": 1.0})
    with pytest.raises(HookRLError, match="pass rewards="):
        team.compute_actions(observations, states)


@pytest.mark.slow
@pytest.mark.parametrize("n_step", [1, 3])
def test_an_agent_that_joins_is_valued_with_an_empty_memory(n_step):
    env, seen = Shifts(a=range(2), b=range(2, 4)), []

    def stats_fn(policy, train_batch, outputs):
        rows = [train_batch["obs"], outputs["q_values"] - outputs["td_error"], train_batch["valid"]]
        return {"kept": policy.call_python(lambda *x: seen.append(x) or 0, rows, tf.TensorSpec([]))}

    config = {**REPLAY, **EAGER, "extensions.qmix.mixer": "vdn", "gamma": 0.5, "lr": 0.0}
    config |= {"model.use_lstm": True, "model.max_seq_len": 3, "n_step": n_step}
    policy = policy_for(env, None, config, ["qmix", plugin(stats_fn=stats_fn)], "dqn")
    hookrl.train(policy, env, 24)
    obs, targets, valid = seen[-1]
    before_joining = targets[valid & (obs[:, 0] == 1)]
    first_value = policy.compute_single_action([2])[2]["q_values"].max()
    assert before_joining.size
    close(before_joining, 1 + first_value / 2)
