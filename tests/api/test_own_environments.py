"""A user's environment, wrappers and saved policies on the command line."""

import json
import shlex
import sys

import pytest

import hookrl
from hookrl._cli.main import main
from hookrl.core.envs.ids import EnvId
from support import assert_same_weights, without_updates

pytestmark = without_updates
SMALL = ["--set", "execution=eager", "--set", "model.fcnet_hiddens=[4]"]
SOURCE = """
import gymnasium as gym
import numpy as np


class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, price):
        self.price = price

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.price, True, False, {"fill_rate": self.price / 4}


def make(price=1):
    return Shop(price)


class Scaled(gym.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    (tmp_path / "my shop").mkdir()
    (tmp_path / "my shop/own_shop.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        found = main([*map(str, arguments)])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    yield run
    sys.modules.pop("own_shop", None)


SHOP, SCALED = "my shop/own_shop.py:make", "my shop/own_shop.py:Scaled(by=10)"


def test_a_factory_wrappers_and_an_eval_env_are_recorded_and_asked_for_again(command, monkeypatch):
    flags = ["--env-kwargs", "price=2", "--wrapper", SCALED, "--info-key", "fill_rate", "--json"]
    flags += ["--eval-env", SHOP, "--eval-env-kwargs", "price=3", "--eval-episodes", 1]
    wanted = {"episode_return_mean": 20, "eval_return_mean": 30, "eval_fill_rate_mean": 0.75}
    last = json.loads(command("train", "dqn", SHOP, "--steps", 2, "--out", "run", *SMALL, *flags))
    assert wanted.items() <= last.items()

    monkeypatch.chdir("my shop")  # The flags that are printed work from anywhere.
    asked = shlex.split(command("resume", "../run", status=2).splitlines()[-1])
    assert asked[::2] == ["--env", "--wrapper", "--eval-env"]
    for place in (0, 2, 4):
        error = command("resume", "../run", *asked[:place], *asked[place + 2 :], status=2)
        assert shlex.split(error.splitlines()[-1]) == asked
    last = json.loads(command("resume", "../run", *asked, "--steps", 4, "--json"))
    assert wanted.items() <= last.items() and last["timestep"] == 4

    assert shlex.split(command("eval", "../run", status=2).splitlines()[-1]) == asked[:4]
    assert "mean return 20.0 ± 0.0 in 10 episodes\nmean fill_rate 0.5" in command(
        "eval", "../run", *asked[:4]
    )
    assert "mean return 2.0" in command("eval", "../run", *asked[:2], "--drop-wrappers")
    for env in (None, asked[1]):
        with pytest.raises(hookrl.HookRLError, match="--wrapper"):
            hookrl.resume("../run", env=env)


def test_a_wrapper_round_an_id_is_not_imported_on_a_folders_word(command, tmp_path):
    limit = "gymnasium.wrappers:TimeLimit(3)"
    command("train", "dqn", "CartPole-v1", "--wrapper", limit, "--steps", 2, "--out", "run", *SMALL)
    assert command("eval", "run", status=2).endswith(f"\n--wrapper '{limit}'\n")
    assert "mean return 3.0" in command("eval", "run", "--wrapper", limit)
    assert json.loads((tmp_path / "run/run.json").read_text())["env_name"].endswith("TimeLimit(3)")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["none.py:make"], "There is no file none.py"),
        (["my shop/own_shop.py"], "must name a class or a function"),
        (["my shop/own_shop.py:maek"], "Did you mean make?"),
        ([SHOP, "--env-kwargs", "prise=1"], "unexpected keyword argument 'prise'"),
        ([SHOP, "--wrapper", "my shop/own_shop.py:Scaled"], "missing a required argument: 'by'"),
        ([SHOP, "--wrapper", "gymnasium.wrappers:TimeLimit(open('x', 'w'))"], "plain Python"),
        ([SHOP, "--wrapper", "builtins:repr"], "must give a gymnasium or PettingZoo"),
        (["tensor/CartPole-v1", "--wrapper", "gymnasium.wrappers:TimeLimit(3)"], "no wrappers"),
        ([SHOP, "--column", "obs=x"], "--column needs --dataset"),
    ],
)
def test_a_mistake_is_named(command, flags, message):
    assert message in command("train", "dqn", *flags, *SMALL, status=2)


@pytest.mark.slow
def test_cloning_a_csv_file_starting_ppo_from_it_and_changing_a_key(command, tmp_path):
    (tmp_path / "log.csv").write_text("level;order\n" + "0,5;1\n" * 3)
    data = ["--dataset", "log.csv", "--column", "obs=level", "--column", "actions=order"]
    command("train", "bc", SHOP, *data, "--steps", 2, "--out", "bc", "--eval-every", 0, *SMALL)
    flags = ["--steps", 8, "--set", "execution=eager", "--eval-every", 0]
    printed = command("train", "ppo", SHOP, "--init-from", "bc", "--out", "ppo", *flags)
    assert "from bc: copied 11 weight arrays, and left 11" in printed
    clone, policy = hookrl.load("bc"), hookrl.load("ppo")
    assert_same_weights(
        *(
            {"": each.compute_single_action([0.5])[2]["action_dist_inputs"]}
            for each in (clone, policy)
        )
    )
    command("resume", "ppo", "--env", SHOP, "--steps", 16, "--set", "lr=0.5")
    assert hookrl.load("ppo").config.lr == 0.5
    error = command("resume", "ppo", "--env", SHOP, "--set", "model.fcnet_hiddens=[5]", status=2)
    assert "model.fcnet_hiddens cannot be changed" in error


def test_minigrid_gives_its_image_in_its_true_range_unless_a_wrapper_chooses():
    door_key = "MiniGrid-DoorKey-5x5-v0"
    for wrappers in ((), ("minigrid.wrappers:ImgObsWrapper",)):
        env = EnvId(door_key, {}, wrappers)()
        assert (env.observation_space.shape, env.observation_space.high.max()) == ((7, 7, 3), 10)
        assert env.observation_space.contains(env.reset(seed=0)[0])
    flat = EnvId(door_key, {}, ("minigrid.wrappers:FlatObsWrapper",))()
    assert len(flat.observation_space.shape) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "steps"),
    [("ppo", "MiniGrid-DoorKey-5x5-v0", 1000), ("dqn", "MinAtar/Breakout-v1", 5100)],
)
def test_minigrid_and_minatar_train_with_one_command(command, algorithm, env, steps):
    printed = command("train", algorithm, env, "--steps", steps, "--out", "run", "--eval-every", 0)
    assert "preset: Min" in printed and hookrl.load("run").num_grad_updates > 0
    assert "mean return" in command("eval", "run", "--episodes", 1)


def test_preset_is_what_the_command_line_uses(command):
    config, steps = hookrl.preset("simple_q", "tensor/CartPole-v1")
    shown = json.loads(
        command("explain", "simple_q", "CartPole-v1", "--set", "execution=eager", "--json")
    )
    assert steps == 100_000 and shown["config"]["lr_schedule"]["value"] == config["lr_schedule"]
    assert hookrl.preset("dqn", "Mine-v0") == hookrl.preset("bc", "CartPole-v1") == ({}, 100_000)


@pytest.mark.slow
def test_deepmind_control_takes_each_action_twice():
    pytest.importorskip("shimmy")
    twice, once = (EnvId("dm_control/cartpole-balance", x)() for x in ({}, {"action_repeat": 1}))
    twice.reset(seed=1), once.reset(seed=1)
    assert twice.step([0.5])[1] == once.step([0.5])[1] + once.step([0.5])[1]
    with pytest.raises(hookrl.HookRLError, match="Did you mean dm_control/cheetah-run-v0"):
        EnvId("dm_control/cheeta-run-v0", {})()
    assert main(["train", "sac", "dm_control/walker-run-v0", "--steps=5", *SMALL]) == 0
