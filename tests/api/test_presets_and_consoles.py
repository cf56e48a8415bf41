"""Presets, and commands on consoles and with file names that are not the usual ones."""

import io
import json
import sys
import types

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

import hookrl
from hookrl._cli.main import main
from support import EAGER, make

pytestmark = pytest.mark.filterwarnings("default::hookrl.HookRLWarning")


def test_a_presets_schedules_are_stretched_over_the_steps(tmp_path, capsys):
    command = "train simple_q CartPole-v1 --steps 130000 --eval-every 0 --set execution=eager"
    (tmp_path / "stop.py").write_text(
        "import hookrl\n@hookrl.hookimpl\ndef on_train_start(policy):\n    policy.request_stop()\n"
    )
    own = [
        "--set",
        "exploration_config.epsilon_schedule=[[0,1],[50,0]]",
        "--hook",
        str(tmp_path / "stop.py"),
    ]
    assert main([*command.split(), *own, "--out", str(tmp_path / "run")]) == 0
    config = json.loads((tmp_path / "run/run.json").read_text())["config"]
    assert config["lr_schedule"] == [[0, 1e-3], [130_000, 0]]
    assert config["exploration_config"]["epsilon_schedule"] == [[0, 1], [50, 0]]
    assert "warning" not in capsys.readouterr().err


class Game(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (210, 160, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, frameskip=4):
        self.frameskip = frameskip

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape, np.uint8), {}

    def step(self, action):
        return self.reset()[0], self.frameskip, True, False, {}


@pytest.fixture
def atari(monkeypatch):
    """Stand-ins for the emulator and its preprocessing, which are extras."""

    def preprocess(env, frame_skip=4):
        space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
        return gym.wrappers.TransformObservation(env, lambda obs: obs[:84, :84, 0], space)

    ale = types.ModuleType("ale_py")
    ale.ALEInterface = types.SimpleNamespace(setLoggerMode=lambda mode: None)
    ale.LoggerMode = types.SimpleNamespace(Error=0)
    monkeypatch.setitem(sys.modules, "ale_py", ale)
    monkeypatch.setattr(gym.wrappers, "AtariPreprocessing", preprocess)
    for name in ("ALE/Pong-v5", "PongNoFrameskip-v4"):
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, Game))


@pytest.mark.parametrize("name", ["ale_py:ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_an_atari_game_gets_the_preset_and_the_preprocessing_under_any_name(atari, capsys, name):
    small = ["--set", "replay_buffer_config.capacity=10", "--set", "execution=eager"]
    assert main(["explain", "dqn", name, *small, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    # The Nature network on four frames of 84×84, with a dueling head for two actions.
    assert (report["preset"], report["models"]["model"]) == ("ALE/*", 1_684_128 + 3 * 513)


def test_a_policy_for_raw_atari_frames_still_gets_them(atari):
    assert hookrl.evaluate(make(EAGER, env=Game()), "ale_py:ALE/Pong-v5", 1).returns == [4]


def test_explain_shows_what_is_dead_and_works_on_a_console_in_cp1252(tmp_path, monkeypatch):
    (tmp_path / "dead.py").write_text(
        "import hookrl, tensorflow as tf\n"
        "@hookrl.hookimpl\ndef setup(policy):\n    policy.track('x', tf.Variable(1.0))\n"
        "@hookrl.hookimpl\ndef extra_loss(policy):\n    return 2 * policy.tracked['x']\n"
    )
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert (
        main(["explain", "dqn", "--hook", str(tmp_path / "dead.py"), "--set", "execution=eager"])
        == 0
    )
    sys.stdout.seek(0)
    text = sys.stdout.read()
    assert (
        "never trained: tracked/x/0" in text and "problem: dead.extra_loss uses tracked/x/0" in text
    )
    assert "from DQN.loss + dead.extra_loss" in text and "final_epsilon" in text


def test_the_ending_of_an_exports_name_chooses_its_format(tmp_path):
    make(EAGER).save(tmp_path / "policy")
    assert main(["export", str(tmp_path / "policy"), "--out", str(tmp_path / "a.onnx")]) == 0
    assert onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()[0].name == "obs"
