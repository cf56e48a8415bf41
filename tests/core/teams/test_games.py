"""Games whose agents have masks, wait, come and go."""

import numpy as np
import pettingzoo
import pytest
import tensorflow as tf
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import turn_based_aec_to_parallel

import hookrl
from hookrl import HookRLError
from support import AT_ONCE, EAGER, Seen, close, constant_outputs, plugin
from support.agent_envs import policy_for

QUICK = {**AT_ONCE, **EAGER}
VDN = {**EAGER, "extensions.qmix.mixer": "vdn", "gamma": 0.5, "lr": 0.0}
REPLAY = {**AT_ONCE, "rollout_fragment_length": 12, "train_batch_size": 200}


class Shifts(ParallelEnv):
    """Each agent acts at the steps of its range, sees the step, and is paid 1."""

    state_space = spaces.Box(0, 9, (1,))

    def __init__(self, truncated="", **shifts):
        self.shifts, self.possible_agents, self.truncated = shifts, list(shifts), truncated

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.float32([self.t])

    def arrive(self, t, before):
        self.t, self.agents = t, [x for x in self.shifts if t in self.shifts[x]]
        return dict.fromkeys([*before, *self.agents], np.float32([t]))

    def reset(self, seed=None, options=None):
        return self.arrive(0, []), {}

    def step(self, actions):
        obs = self.arrive(self.t + 1, self.agents)
        left = [x for x in obs if x not in self.agents]
        terminated = {x: [x in left and x not in self.truncated] for x in obs}
        truncated = {x: x in left and x in self.truncated for x in obs}
        return obs, dict.fromkeys(actions, 1.0), terminated, truncated, {}


def test_flags_in_lists_are_read_and_the_list_may_stay_once_all_have_ended():
    class Untidy(Shifts):
        def step(self, actions):
            result = super().step(actions)
            self.agents = self.possible_agents
            return result

    env = Untidy(a=range(9), b=range(9))
    assert hookrl.evaluate(policy_for(env, None, EAGER), env, 2).returns == [9, 9]


def team_targets(env, config, algorithm="dqn", hooks=None):
    """The targets at each step. Each agent's value is 8, unless `hooks` bring another model."""
    targets = {}

    def keep(obs, values, valid):
        for step, value in zip(obs[valid, 0].tolist(), values[valid].tolist(), strict=True):
            targets.setdefault(step, set()).add(round(value, 4))
        return 0.0

    def stats_fn(policy, train_batch, outputs):
        rows = [train_batch["obs"], outputs["q_values"] - outputs["td_error"], train_batch["valid"]]
        return {"kept": policy.call_python(keep, rows, tf.TensorSpec([]))}

    hooks = ["qmix", *(hooks or [constant_outputs([8, 8])]), plugin(stats_fn=stats_fn)]
    hookrl.train(policy_for(env, None, {**VDN, **config}, hooks, algorithm), env, 24)
    return [targets[step] for step in sorted(targets)]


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
def test_a_fragment_that_ends_before_an_agent_joins_has_its_own_estimate_as_its_target():
    config = {"lambda_": 0.0, "num_envs": 1, "num_epochs": 1, "rollout_fragment_length": 4}
    targets = team_targets(Shifts(a=range(2), b=range(2, 4)), config, "pqn")
    assert targets == [{5}, {5, 8}, {5}, {1}]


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
