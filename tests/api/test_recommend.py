"""`recommend`, and `auto` on the command line."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl._cli.main import main
from hookrl.testing._task import Follow
from support import BOX, TWO, refused, slow, without_updates
from support.agent_envs import Drifters
from support.varying import Anything

FREE = spaces.Box(-np.inf, np.inf, (1,))
CAMERA, BOARD = (spaces.Box(0, 255, x, np.uint8) for x in ((48, 48, 3), (10, 10, 4)))
STACK = spaces.Box(0, 255, (4, 48, 48), np.uint8)


@pytest.mark.parametrize(
    ("observations", "actions", "steps", "algorithm", "config"),
    [
        (BOX, TWO, 10_000, "dqn", {}),
        (BOX, spaces.MultiBinary(3), 10_000, "dqn", {}),
        (BOX, TWO, 2_000_000, "ppo", {}),
        (BOARD, TWO, 2_000_000, "dqn", {}),
        (STACK, TWO, 2_000_000, "dqn", {}),
        (CAMERA, TWO, 10_000_000, "ppo", {"model": {"framestack": 4}}),
        (BOX, BOX, 10_000, "simba", {}),
        (BOX, spaces.Tuple([TWO, BOX]), 200_000, "sac", {}),
        (BOX, BOX, 1_000_000, "ppo", {}),
        (BOX, FREE, 10_000, "ppo", {}),
    ],
)
def test_it_goes_by_the_spaces_and_the_steps(observations, actions, steps, algorithm, config):
    assert hookrl.recommend(Anything(observations, actions), steps) == (algorithm, config, [])


class Masked(Anything):
    def action_masks(self):
        return [True, False]


@pytest.mark.parametrize(
    ("env", "algorithm", "hooks"),
    [
        ("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3", "ppo", ["action_mask"]),
        (functools.partial(Masked, BOX, TWO), "ppo", ["action_mask"]),
        (lambda: gym.vector.SyncVectorEnv([lambda: Masked(BOX, TWO)]), "ppo", ["action_mask"]),
        (functools.partial(Follow, TWO, "goal"), "dqn", ["her", "action_mask"]),
        (functools.partial(Follow, BOX, "goal"), "sac", ["her"]),
        (Drifters, "ppo", ["central_critic", "agent_id"]),
        ("pettingzoo:classic/tictactoe-v3", "dqn", ["action_mask", "self_play"]),
        ("tensor/CartPole-v1", "ppo", []),
    ],
)
def test_masks_goals_and_agents_bring_their_extensions(env, algorithm, hooks):
    assert hookrl.recommend(env, 5_000_000) == (algorithm, {}, hooks)


def test_it_needs_some_steps():
    with refused("steps"):
        hookrl.recommend("CartPole-v1", 0)


@without_updates
@pytest.mark.parametrize(
    ("env", "said"),
    [
        ("MountainCar-v0", "auto: dqn, as the actions are discrete"),
        slow("Pendulum-v1", "auto: simba, as"),
        slow("pettingzoo:classic/tictactoe-v3", "auto: self_play, as two agents take turns"),
        slow("mpe2:mpe/simple_speaker_listener-v4", "auto: central_critic, as"),
    ],
)
def test_the_command_says_what_it_chose_and_the_run_has_that(env, said, tmp_path, capsys):
    flags = ["--steps=8", "--set=execution=eager", "--set=gamma=0.5", "--eval-every=0"]
    assert main(["train", "auto", env, *flags, f"--out={tmp_path}"]) == 0
    assert said in capsys.readouterr().out
    saved = hookrl.load(tmp_path)
    for policy in getattr(saved, "policies", {"": saved}).values():
        assert policy.algorithm is hookrl.get_policy(hookrl.recommend(env, 8)[0]).algorithm
        assert policy.config.gamma == 0.5


def test_a_dataset_is_told_which_algorithms_take_it(capsys):
    assert main(["train", "auto", "--dataset", "logs.npz"]) == 2
    assert "On a dataset use iql" in capsys.readouterr().err
