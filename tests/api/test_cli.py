import json
import sys

import pytest
from gymnasium import spaces

import hookrl
from hookrl._cli.main import main
from support import make, without_updates
from support.varying import PAIR

HOOK_FILE = """
from hookrl import hookimpl

class Constant:
    @hookimpl
    def stats_fn(self):
        return {"answer": 42}
"""


def test_train_then_eval_with_a_hook_from_a_file(tmp_path, capsys):
    (tmp_path / "cli_hooks.py").write_text(HOOK_FILE)
    hook, out = ["--hook", f"{tmp_path}/cli_hooks.py:Constant"], str(tmp_path / "run")
    train = [
        "train",
        "SimpleQ",
        "CartPole-v1",
        "--steps",
        "1.3e3",
        "--eval-every",
        "0",
        "--seed",
        "3",
        "--out",
        out,
    ]
    assert (
        main([*train, *hook, "--set", "model.fcnet_hiddens=[8]", "--set", "lr=1e-4", "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["timestep"], result["answer"], result["execution"]) == (1300, 42, "fused")
    assert result["cur_lr"] == pytest.approx(1e-4)

    assert main(["eval", out, "--episodes", "3", "--json", *hook]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["mean_return"] == pytest.approx(sum(result["lengths"]) / 3)
    assert main(["eval", out]) == 2
    assert "--hook file.py:Constant" in capsys.readouterr().err
    assert main(train) == 2
    assert out in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
@without_updates
@pytest.mark.slow
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert (
        main(["train", "simple_q", "CartPole-v1", "--steps", "1_00", "--set", "execution=eager"])
        == 0
    )
    output = capsys.readouterr().out
    assert "preset: CartPole-v1" in output and "execution: eager" in output
    assert "100/100 steps  return" in output and "steps/s" in output
    assert ("100%|" in output) == terminal


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train"),
        ("train simpel_q CartPole-v1", "Did you mean simple_q"),
        ("train simple_q Cartpole-v1", "Did you mean CartPole-v1"),
        ("train simple_q CartPole-v1 --set gama=1", "Did you mean gamma"),
        ("train simple_q CartPole-v1 --set gamma", "key=value"),
        ("train simple_q CartPole-v1 --step 5", "Did you mean --steps"),
        ("train simple_q CartPole-v1 --steps 1.5", "whole number"),
        ("train simple_q CartPole-v1 --hook missing.py:X", "There is no file missing.py"),
        ("train simple_q CartPole-v1 --hook nothing", "No extension named 'nothing'"),
        ("train simple_q Pendulum-v1", "simple_q needs Discrete actions"),
        ("eval nowhere", "nowhere"),
    ],
)
def test_a_mistake_exits_with_2_and_says_what_was_meant(command, message, capsys):
    assert main(command.split()) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error


def test_every_public_name_resolves():
    assert all(getattr(hookrl, name) is not None for name in hookrl.__all__)


@without_updates
def test_an_environment_from_the_current_folder_after_a_flag(tmp_path, monkeypatch, capsys):
    source = "import gymnasium, support.envs\ngymnasium.register('Here-v0', support.envs.Counter)"
    (tmp_path / "right_here.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    assert main(["train", "dqn", "--set=execution=eager", "right_here:Here-v0", "--steps=4"]) == 0
    assert "trained 4 steps" in capsys.readouterr().out


def test_set_gives_a_saved_policy_larger_limits(tmp_path, capsys):
    (tmp_path / "queueing.py").write_text(
        "from gymnasium import spaces\nfrom support.varying import PAIR, Anything\n\n"
        "def make():\n    return Anything(spaces.Sequence(PAIR), spaces.Discrete(2), least=2)\n"
    )
    space = spaces.Sequence(PAIR)
    make({"model.max_items": 1, "execution": "eager"}, obs=space).save(tmp_path / "saved")
    command = ["eval", str(tmp_path / "saved"), "--env", f"{tmp_path}/queueing.py:make"]
    assert main(command) == 2
    assert "model.max_items is 1" in capsys.readouterr().err
    assert main([*command, "--set", "model.max_items=9"]) == 0
