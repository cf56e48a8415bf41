"""What one agent can do, many can: async copies, datasets, and hindsight."""

import functools
import os

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import hookrl
from hookrl._cli.main import main
from support import AT_ONCE, EAGER, ROOT, Seen, assert_same_weights, make, plugin, refused
from support.agent_envs import (
    Drifters,
    DriftersInTurn,
    Shifts,
    Signal,
    policy_for,
    team_for,
    team_targets,
    team_weights,
)
from support.envs import Counter

SMALL_BATCHES = {**AT_ONCE, "train_batch_size": 16}
JOINS = functools.partial(Shifts, a=range(4), b=range(2, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "hooks"), [(Drifters, ["qmix"]), (DriftersInTurn, [])])
def test_async_and_sync_copies_give_the_same_weights_and_episodes(env, hooks):
    weights, played = [], []
    for mode in ("sync", "async"):
        config = {**SMALL_BATCHES, "num_envs": 3, "gym_env_vectorize_mode": mode}
        team = team_for(env, config, hooks)
        assert hookrl.train(team, env, 90).metrics[-1]["num_grad_updates"] > 20
        weights.append(team_weights(team))
        played.append(hookrl.evaluate(team, env, 3, against="random" if not hooks else None))
    assert_same_weights(*weights)
    assert played[0] == played[1]


class PaysItsProcess(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(os.getpid()), *rest


@pytest.mark.slow
def test_async_copies_are_evaluated_and_recorded_in_processes_of_their_own():
    env = functools.partial(PaysItsProcess, (1,))
    policy = make({"gym_env_vectorize_mode": "async", "num_env_processes": 3}, env=env())
    for processes in (
        hookrl.evaluate(policy, env, 3).returns,
        hookrl.collect(policy, env, 2)["rewards"],
    ):
        assert len({*processes} - {os.getpid()}) == len(processes)
    assert hookrl.evaluate(make(env=env()), env, 2).returns == [os.getpid()] * 2


@pytest.mark.slow
def test_the_evaluations_of_a_run_make_new_copies_in_the_same_processes():
    results = []
    hook = plugin(on_evaluation=lambda result: results.append(result))
    config = {**SMALL_BATCHES, "gym_env_vectorize_mode": "async"}
    env = functools.partial(PaysItsProcess, (1, 2))
    hookrl.train(make(config, [hook], env=env()), env, 4, eval_every=2, eval_episodes=2)
    first, second = results
    assert sorted(first.returns) == sorted(second.returns) and second.lengths == [1, 1]
    assert not any(psutil.pid_exists(int(process)) for process in first.returns)


def test_collect_gives_each_agents_steps_with_their_moments():
    steps = hookrl.collect(policy_for(JOINS, config=EAGER), JOINS, 2)
    assert list(steps) == ["a", "b"]
    assert steps["a"]["env_step"].tolist() == [0, 1, 2, 3] * 2
    b = {name: np.ravel(column).tolist() for name, column in steps["b"].items()}
    assert b["env_episode"] == [0, 0, 1, 1] and b["terminateds"] == [False, True] * 2
    assert b["obs"] == b["global_state"] == b["env_step"] == [2, 3] * 2
    assert b["new_obs"] == b["new_global_state"] == [3, 4] * 2


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Shifts(a=range(4), b=range(1)), [5, 5, 5, 1]),
        (Shifts("ab", a=range(4), b=range(4)), [9, 9, 9, 9]),
        (Shifts(a=range(2), b=range(2, 4)), [5, 5, 5, 1]),
    ],
    ids=["dies", "time limit", "takes over"],
)
def test_a_teams_targets_on_its_recorded_steps_are_those_in_its_game(env, expected, tmp_path):
    hookrl.collect(policy_for(env, config=EAGER), env, 2, out=tmp_path / "steps.npz")
    targets = team_targets(env, {"train_batch_size": 32}, steps=2, data=tmp_path / "steps.npz")
    assert targets == [{each} for each in expected]


def test_a_stored_dataset_of_agents_opens():
    path = ROOT / "tests/stored/dataset_2.npz"
    assert team_targets(JOINS(), {"train_batch_size": 32}, steps=2, data=path) == [
        {5},
        {9},
        {9},
        {1},
    ]


@pytest.mark.slow
def test_a_team_with_other_spaces_clones_its_own_steps_and_resumes(tmp_path):
    bits = np.arange(40) % 2
    heard = np.eye(3, dtype=np.float32)[2 * bits]
    data = {
        "speaker": {"obs": bits, "actions": 2 * bits},
        "listener": {"obs": heard, "actions": bits},
    }
    whole, halted = (team_for(Signal, {"lr": 0.02}, algorithm="bc") for _ in range(2))
    hookrl.train(whole, data, 120)
    assert hookrl.evaluate(whole, Signal, 8).returns == [1] * 8
    hookrl.train(halted, data, 50, out=tmp_path / "run")
    assert_same_weights(
        team_weights(hookrl.resume(tmp_path / "run", 120).policy), team_weights(whole)
    )


def test_datasets_of_agents_that_cannot_serve_are_refused(tmp_path):
    policy = policy_for(JOINS, None, EAGER, ["qmix"])
    with refused(r"Minari holds the steps of one agent"):
        hookrl.collect(policy, JOINS, 1, out=tmp_path / "folder")
    steps = hookrl.collect(policy, JOINS, 1)
    with refused("'c', which is none of policy.agents"):
        hookrl.train(policy, {**steps, "c": steps["a"]}, 1)
    with refused("'a' must rise by env_episode"):
        hookrl.train(policy, {**steps, "a": {**steps["a"], "env_step": np.zeros(4, int)}}, 1)
    del steps["b"]["env_step"]
    with refused("no column env_step"):
        hookrl.train(policy, steps, 1)


@pytest.mark.slow
def test_the_command_line_records_a_game_and_trains_on_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    game = "classic/tictactoe-v3"
    soon = ["--set", "num_steps_sampled_before_learning_starts=0", "--eval-every", "0"]
    assert main(["train", "dqn", game, "--steps", "20", "--out", "first", *soon]) == 0
    assert main(["collect", "first", "--episodes", "2", "--out", "steps.npz"]) == 0
    with np.load("steps.npz") as file:
        moves = len(file["player_1/actions"]) + len(file["player_2/actions"])
    assert (
        10 <= moves <= 18
        and f"wrote {moves} steps, of mean return 0.000" in capsys.readouterr().out
    )
    assert main(["train", "bc", "--dataset", "steps.npz", "--steps", "300", "--out", "clone"]) == 0
    teacher, clone = (hookrl.collect(hookrl.load(run), game, 1) for run in ("first", "clone"))
    np.testing.assert_equal(clone, teacher)


class Reach(ParallelEnv):
    """Each agent stands at its action for one step, and is never at the goal that it was given."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Dict(
            dict.fromkeys(["achieved_goal", "desired_goal"], spaces.Box(0, 99, (1,)))
        )

    def action_space(self, agent):
        return spaces.Discrete(2)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal)[..., 0] - 1.0

    def seen(self, places):
        goal = np.float32([99])
        return {x: {"achieved_goal": np.float32([places[x]]), "desired_goal": goal} for x in places}

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.seen({"a": 0, "b": 0}), {}

    def step(self, actions):
        self.agents = []
        both = (dict.fromkeys(actions, each) for each in (-1.0, False, True, {}))
        return self.seen({"a": 10 + actions["a"], "b": 20 + actions["b"]}), *both


def test_her_gives_each_agent_the_goals_that_it_achieved_itself():
    seen = Seen("obs", "new_obs", "rewards")
    config = {**SMALL_BATCHES, **EAGER, "extensions.her.relabel_fraction": 1.0}
    hookrl.train(policy_for(Reach, None, config, ["her", seen]), Reach, 8)
    last = seen.batches[-1]
    assert (last["obs"]["desired_goal"] == last["new_obs"]["achieved_goal"]).all()
    assert {*(last["obs"]["desired_goal"].ravel() // 10)} == {1, 2} and not last["rewards"].any()
