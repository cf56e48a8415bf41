"""`hookrl sweep`, `train --seeds`, and code from files."""

import json
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tensorflow as tf

import hookrl
from hookrl._cli import sweep
from hookrl._cli.main import main
from hookrl._cli.training import parse_seeds
from hookrl._experiments import sweeps
from support import AT_ONCE, EAGER, ROOT, refused
from support.envs import Weather

CODE = """
import os, pathlib, time
import hookrl

class Shrink:
    def __init__(self, factor):
        self._twice = 2 * factor

    @hookrl.hookimpl
    def prepare_batch(self, train_batch):
        train_batch["rewards"] *= self._twice / 2

class Fail:
    @hookrl.hookimpl
    def on_train_result(self, policy):
        if policy.config.seed == 1:
            raise RuntimeError("diverged")
        if policy.config.seed == 2:
            os._exit(1)

class DQN(hookrl.get_policy("simple_q").algorithm):
    pass

def rule(obs):
    return int(obs[2] + obs[3] > 0)
"""
TINY = ["--set=model.fcnet_hiddens=[8]", "--set=num_steps_sampled_before_learning_starts=0"]
QUICK = [*TINY, "--set=execution=eager", "--steps=4", "--eval-every=0", "--final-episodes=2"]
WHOLE = [
    *("sweep", "simple_q", "CartPole-v1,Acrobot-v1", "--vary=hook=[none,mine.py:Shrink(0.5)]"),
    *(*TINY, "--steps=2000", "--env-kwargs=max_episode_steps=50", "--checkpoint-seconds=0.1"),
    *("--eval-every=1000", "--json"),
]


@pytest.fixture(autouse=True)
def in_a_folder_with_code(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)


def test_lists_are_split_outside_brackets_and_quotes():
    assert parse_seeds("0-2,7") == [0, 1, 2, 7]
    varied = [
        "lr=[1e-3, 3e-4]",
        "hook=[none, 'a.py:B(1, \"],\")', [rnd, a.py:C(x=[1,2])]]",
        "a=x,y",
    ]
    assert sweep._varied(varied) == {
        "lr": [1e-3, 3e-4],
        "hooks": [None, 'a.py:B(1, "],")', ["rnd", "a.py:C(x=[1,2])"]],
        "a": ["x", "y"],
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["dqm", "CartPole-v1"], "Did you mean dqn"),
        (["dqn", "CartPole-v1", "--vary=lr=0.1"], "give a list"),
        (["dqn", "CartPole-v1", "--vary=lr=[0.1,1e-1]"], "lr=0.1 twice"),
        (["dqn", "CartPole-v1", "--vary=lr=[1,2]", "--set=lr=3"], "both --set and --vary"),
        (["dqn", "CartPole-v1", "--vary=seed=[1,2]"], "--seeds"),
        (["dqn", "CartPole-v1", "--vary=lr=[1,2]", "--seeds=0-9999"], "limit is 10,000"),
        (["dqn", "CartPole-v1", "--out=."], "not empty"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(flags, message, tmp_path, capsys):
    assert main(["sweep", "--out=runs", *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


def report(*flags):
    command = [sys.executable, "-m", "hookrl", *flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def curves(folder):
    figure = hookrl.compare(folder).figure("curves")
    return [line.get_xydata().tolist() for axes in figure.subfigs[0].axes for line in axes.lines]


@pytest.mark.slow
def test_a_sweep_that_is_killed_twice_or_runs_on_ray_gives_the_same_report(tmp_path):
    for finished, kills_workers in ((3, True), (11, False)):
        process = psutil.Popen([sys.executable, "-m", "hookrl", *WHOLE, "--out=killed"])
        while True:
            runs = [path.parent for path in tmp_path.glob("killed/*/*/seed-*/metrics.csv")]
            done = [run for run in runs if (run / "result.json").exists()]
            begun = [x for x in runs if x not in done and (x / "metrics.csv").stat().st_size]
            if len(done) >= finished and begun:
                break
            assert process.poll() is None
            time.sleep(0.02)
        for each in [process, *(process.children(recursive=True) if kills_workers else ())]:
            each.kill()
        process.wait()
    times = [(run / "run.json").stat().st_mtime_ns for run in done]
    killed = report(*WHOLE, "--out=killed")
    assert [(run / "run.json").stat().st_mtime_ns for run in done] == times
    assert [each["runs"] for each in killed["variants"]] == [10, 10]
    assert len(set(killed["variants"][1]["scores"]["CartPole-v1(max_episode_steps=50)"])) > 2
    assert report(*WHOLE, "--out=whole") == killed and curves("whole") == curves("killed")
    assert report(*WHOLE, "--out=ray", "--ray-address=local") == killed


@pytest.mark.slow
def test_a_failed_run_is_named_and_stops_no_other(capsys):
    flags = ["sweep", "simple_q", "CartPole-v1,Pendulum-v1", *QUICK, "--hook=mine.py:Fail"]
    assert main([*flags, "--seeds=0-3", "--out=runs"]) == 2
    out, err = capsys.readouterr()
    assert "on CartPole-v1, seed 1 failed: RuntimeError: diverged" in err
    assert "seed 2 failed: its process was killed" in err
    assert "on Pendulum-v1, seed 0 failed, and so would 3 more: simple_q needs Discrete" in err
    assert "0 done, 2 running, 2 left, 4 failed" in out and "2 done, 0 running, 0 left" in out
    assert hookrl.compare("runs").variants[0].seeds == {"CartPole-v1": [0, 3]}


@pytest.mark.slow
def test_the_same_seeds_command_finishes_after_sigterm(tmp_path, capsys):
    flags = ["train", "simple_q", "CartPole-v1", *TINY, "--steps=30000", "--seeds=0-2", "--jobs=1"]
    process = subprocess.Popen([sys.executable, "-m", "hookrl", *flags, "--out=runs"])
    while not (tmp_path / "runs/seed-1").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130 and not (tmp_path / "runs/seed-2").exists()
    assert main([*flags, "--out=runs", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seeds"] == [0, 1, 2]
    assert main([*flags, "--out=runs", "--set=lr=0.1"]) == 2
    assert "cannot be compared" in capsys.readouterr().err


class Bonus:
    def __init__(self, size):
        self.size = size

    @hookrl.hookimpl
    def prepare_batch(self, train_batch):
        train_batch["rewards"] += self.size


@pytest.mark.slow
def test_more_seeds_and_values_extend_a_sweep_from_python():
    given = {"out": "runs", "steps": 2, "config": {**EAGER, **AT_ONCE}, "jobs": 1}
    first = hookrl.sweep("simple_q", Weather, seeds=[0], vary={"hooks": [Bonus(1)]}, **given)
    more = hookrl.sweep(
        "simple_q", Weather, seeds=[0, 1], vary={"hooks": [None, Bonus(1)]}, **given
    )
    assert [(x.label, x.runs) for x in more.variants] == [
        ("simple_q + Bonus(size=1)", 2),
        ("simple_q", 2),
    ]
    # The environment ignores the actions, so all differences are those of the episodes: none.
    scores = {x for each in (*first.variants, *more.variants) for x in each.scores["Weather"]}
    assert scores == {hookrl.evaluate(lambda obs: 0, Weather, 20, seed=2 * 10**9).mean_return}
    with refused("There is no flag job. Did you mean jobs"):
        hookrl.sweep("simple_q", Weather, out="runs", job=1)


@pytest.mark.slow
def test_a_stored_sweep_opens_and_can_be_extended(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/stored/sweep_1/sweep", "runs")
    expected = json.loads((ROOT / "tests/stored/sweep_1/expected.json").read_text())
    assert {x.label: x.scores for x in hookrl.compare("runs").variants} == expected["scores"]
    assert main([*expected["command"], "--seeds=0-1", "--out=runs", "--json"]) == 0
    for variant in json.loads(capsys.readouterr().out)["variants"]:
        assert variant["runs"] == 2
        assert (
            variant["scores"]["CartPole-v1"][:1]
            == expected["scores"][variant["label"]]["CartPole-v1"]
        )
    (tmp_path / "runs/sweep.json").write_text('{"format_version": 2}')
    with refused("format version 2"):
        hookrl.compare("runs")


def test_an_algorithm_a_hook_and_a_rule_come_from_files(tmp_path, capsys, monkeypatch):
    hook = "--hook=mine.py:Shrink(0.1)"
    assert main(["train", "mine.py:DQN", "CartPole-v1", *QUICK, hook, "--out=run"]) == 0
    (recorded,) = json.loads((tmp_path / "run/run.json").read_text())["hooks"]
    assert recorded["arguments"]["factor"] == "0.1"
    monkeypatch.setattr("hookrl.registry.policies._from_files", {})
    assert main(["eval", "run", hook]) == 2
    assert "--algorithm mine.py:DQN" in capsys.readouterr().err
    again = ["run", "--algorithm=mine.py:DQN"]
    assert main(["resume", *again, "--steps=8", "--hook=mine.py:Shrink(factor=0.2)"]) == 2
    assert "had factor=0.1, and now has factor=0.2" in capsys.readouterr().err

    short = ["--env-kwargs=max_episode_steps=30", "--episodes=2", "--json"]
    assert main(["eval", *again, hook, "--baseline=mine.py:rule", *short]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (
        found["baseline"]["returns"] == [30, 30]
        and found["difference"] == found["mean_return"] - 30
    )
    assert main(["collect", "mine.py:rule", "--env=CartPole-v1", *short, "--out=rule.npz"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 60
    plot = ["plot", "run", "--metric=eval_return_mean", "--baseline=mine.py:rule", "--out=a.svg"]
    assert main(["resume", *again, hook, "--steps=8", "--eval-every=4"]) == 0
    assert main([*plot, short[0]]) == 0 and "baseline: 30.0" in (tmp_path / "a.svg").read_text()


def test_a_run_without_its_final_scores_is_unfinished_and_sweeps_differ_by_their_flags(tmp_path):
    for name in ("one", "other"):
        shutil.copytree(ROOT / "tests/stored/sweep_1/sweep", name)
    (tmp_path / "one/simple_q_lr=0.1/CartPole-v1/seed-0/result.json").unlink()
    for path in tmp_path.glob("other/**/*.json"):
        if path.name in ("run.json", "sweep.json"):
            path.write_text(path.read_text().replace("eager", "auto"))
    found = hookrl.compare(["one", "other"])
    assert "2 new episodes" in found.notes[0] and "Unfinished" in found.notes[-1]
    assert [each.label.removeprefix("simple_q, ") for each in found.variants] == [
        "lr=0.01, execution=eager",
        "lr=0.01, execution=auto",
        "lr=0.1, execution=auto",
    ]
    (tmp_path / "sweep.json").write_text("a file of the user's")
    shutil.copytree("one/simple_q_lr=0.01/CartPole-v1", "runs/plain")
    assert hookrl.compare("runs/plain").variants[0].label == "simple_q"


def test_a_sweep_tells_datasets_and_hooks_apart_and_keeps_no_secret(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir(), (tmp_path / name / "data.npz").touch()
    texts = [sweeps._path_text("dataset", path) for path in ("a/data.npz", "b/data.npz")]
    assert texts[0] != texts[1]
    (tmp_path / "gate.py").write_text("def Gate(mode, password): pass")
    assert sweeps.hook_text("gate.py:Gate('fast', 'planted')") == "gate.py:Gate('fast', <secret>)"
    assert sweeps.hook_text(Bonus(tf.Variable(0.1))) == "Bonus(size=0.1)"
