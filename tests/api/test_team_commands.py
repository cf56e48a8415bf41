"""The command line on PettingZoo's environments."""

import json
import re

import imageio.v2 as imageio
import pytest

import hookrl
from hookrl._cli.main import main

TALK, TIC_TAC_TOE = "mpe2:mpe/simple_speaker_listener-v4", "pettingzoo:classic/tictactoe-v3"
QUICK = ["--seed", "0", "--eval-every", "0", "--set", "execution=eager", "--set", "num_envs=1"]
QUICK += ["--set", "rollout_fragment_length=4", "--set", "model.fcnet_hiddens=[4]", "--no-preset"]


def result_of(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_a_policy_for_each_agent_is_trained_resumed_and_played(tmp_path, capsys):
    flags = ["--policies", "each", "--steps", 8, "--out", tmp_path, *QUICK]
    assert (
        result_of(capsys, "train", "a2c", TALK, *flags)["policies/speaker_0/num_grad_updates"] == 2
    )
    assert result_of(capsys, "resume", tmp_path, "--steps", 12)["num_grad_updates"] == 6
    assert result_of(capsys, "resume", tmp_path)["timestep"] == 12
    played = result_of(capsys, "eval", tmp_path, "--episodes", 1)
    assert (
        played["lengths"] == [25] and played["agent_returns"]["listener_0"] == played["mean_return"]
    )
    assert len({each.config.seed for each in hookrl.load(tmp_path).policies.values()}) == 2


@pytest.mark.slow
def test_a_board_game_gets_its_masks_and_is_played_against_others(tmp_path, capsys):
    result_of(capsys, "train", "a2c", TIC_TAC_TOE, "--steps", 10, "--out", tmp_path, *QUICK)
    assert "action_mask" in hookrl.load(tmp_path).config.extensions
    played = result_of(capsys, "eval", tmp_path, "--against", tmp_path, "--episodes", 2)
    # It meets itself, so each game comes once from either side.
    assert played["wins"] == played["losses"] and played["mean_return"] == 0
    assert main(["eval", str(tmp_path), "--against", "random", "--episodes", "4"]) == 0
    assert re.search(r"wins \d .*draws \d .*losses \d", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "frames"), [(TALK, 26), (TIC_TAC_TOE, None)])
def test_a_team_is_plotted_filmed_explained_and_exported(tmp_path, capsys, env, frames):
    run, film = tmp_path / "run", tmp_path / "film.mp4"
    result_of(
        capsys, "train", "a2c", env, "--policies", "each", "--steps", 52, "--out", run, *QUICK
    )
    assert main(["plot", str(run), "--out", str(tmp_path / "curve.svg")]) == 0
    assert "a team of 2" in (tmp_path / "curve.svg").read_text()
    played = result_of(capsys, "eval", run, "--episodes", 1, "--video", film)
    with imageio.get_reader(film) as reader:
        assert reader.count_frames() == (frames or played["lengths"][0] + 1)
    assert main(["export", str(run), "--format", "onnx", "--out", str(tmp_path / "onnx")]) == 0
    names = list(played["agent_returns"])
    assert {path.stem for path in (tmp_path / "onnx").iterdir()} == set(names)
    explained = result_of(capsys, "explain", "a2c", env, "--policies", "each")
    assert list(explained["policies"]) == names


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a2c", TALK], "'speaker_0' and 'listener_0' cannot share one policy"),
        (["a2c", "CartPole-v1", "--policies", "each"], "--policies each needs a PettingZoo"),
        (["a2c", TALK, "--env-kwargs", "nope=1"], "does not take"),
    ],
)
def test_a_mistake_is_one_line(words, message, capsys):
    assert main(["train", *words, *QUICK]) == 2
    assert message in capsys.readouterr().err


def test_a_key_under_an_agents_name_is_for_its_policy_alone(tmp_path, capsys):
    flags = ["--policies", "each", "--steps", 4, "--out", tmp_path, *QUICK]
    keys = ["--set", "lr=0.25", "--set", "listener_0.lr=0.5"]
    last = result_of(capsys, "train", "a2c", TALK, *flags, *keys)
    assert (last["policies/speaker_0/cur_lr"], last["policies/listener_0/cur_lr"]) == (0.25, 0.5)


def test_a_class_after_a_module_gets_the_form_that_works(capsys):
    assert main(["explain", "a2c", "support.agent_envs:Signal"]) == 2
    assert "as in support/agent_envs.py:Signal" in capsys.readouterr().err
