import json
import sys

import pytest

from hookrl._cli.main import main
from support.distributions import install, run_with


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["algorithm", "extension"])
def test_new_install_test_and_train_with_no_edit(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", kind, "my_thing"]) == 0
    install(tmp_path / "site", "./my_thing")
    assert "9 passed" in run_with(
        tmp_path / "site", sys.executable, "-m", "pytest", tmp_path / "my_thing"
    )
    what = (
        ["my_thing", "CartPole-v1"]
        if kind == "algorithm"
        else ["dqn", "CartPole-v1", "--hook", "my_thing"]
    )
    output = run_with(
        tmp_path / "site",
        sys.executable,
        "-m",
        "hookrl",
        "train",
        *what,
        "--steps",
        "30000",
        "--seed",
        "0",
        "--json",
    )
    assert json.loads(output)["episode_return_mean"] > 50  # Random actions last about 22 steps.


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine", "exists"),
        ("DQN", "taken by hookrl:dqn"),
        ("../up", "cannot be"),
        ('a"b', "cannot be"),
    ],
)
def test_new_overwrites_nothing(name, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert main(["new", "algorithm", name]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


@pytest.mark.slow
def test_explain(capsys):
    hooks = ["--hook", "munchausen", "--hook", "rnd", "--set", "extensions.rnd.coef=0.5"]
    assert main(["explain", "simple_q", *hooks, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["hooks"]["td_target"] == [
        ["Munchausen.td_target", "answers"],
        ["SimpleQ.td_target", "shadowed"],
    ]
    assert report["hooks"]["loss"] == [["RND.loss", "answers"], ["SimpleQ.loss", "answers"]]
    assert (
        report["columns"]["read in acting"] == ["obs"] and "new_obs" in report["columns"]["stored"]
    )
    assert (
        report["models"]["model"]
        == report["objectives"]["main"]["parameters"]
        == 5 * 64 + 65 * 64 + 65 * 2
    )
    assert report["config"]["extensions.rnd.coef"]["value"] == 0.5
    assert report["execution"] == "fused"


def test_explain_as_text_picks_an_environment_that_fits(capsys):
    assert main(["explain", "td3", "--set", "execution=eager"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for text in (
        "env: Pendulum-v1",
        "execution: eager (as the config says)",
        "Adam, every 2",
        "gamma = 0.99 Discount factor.",
    ):
        assert text in output


def test_list_shows_extensions_with_their_distribution(capsys):
    assert main(["list", "--check"]) == 0
    assert "extension rnd hookrl 0.1.0 ok" in " ".join(capsys.readouterr().out.split())
