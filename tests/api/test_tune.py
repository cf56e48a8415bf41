"""`hookrl tune`."""

import contextlib
import json
import sqlite3
import subprocess
import sys
import time

import optuna
import psutil
import pytest

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from hookrl._experiments.tuning import space, study
from support import AT_ONCE, BUILT_IN, EAGER
from support.envs import Weather

# Every episode pays 1, and a hook makes the score a known function of the keys.
HOOKS = """
import os, pathlib, time
import hookrl

class Score:
    @hookrl.hookimpl
    def on_train_result(self, policy):
        if policy.config.n_step == 4:
            raise RuntimeError("diverged")
        if policy.config.n_step == 5:
            os._exit(1)
        gate = pathlib.Path(__file__).with_name("gate")
        if gate.exists() and policy.config.seed == 2:
            gate.with_name("waiting").write_text(str(policy.config.gamma))
            time.sleep(600)
        return {"distance": abs(policy.config.gamma - 0.7)}
"""


def config_of(name="dqn"):
    return hookrl.get_policy(name).algorithm.Config()


@pytest.mark.parametrize("name", BUILT_IN["hookrl.algorithms"])
def test_each_algorithm_declares_a_space_of_its_own_keys(name):
    algorithm = hookrl.get_policy(name).algorithm
    resolved = space.resolve(algorithm.search_space, {}, algorithm.Config())
    assert len(resolved) > 1 and resolved.keys() == algorithm.search_space.keys()


def test_choices_and_ranges_give_values_of_the_keys_types():
    given = {"lr": "log:1e-4..1e-2", "n_step": "2..3", "model.fcnet_hiddens": [[4], [8, 8]]}
    resolved = space.resolve({"lr": [1.0], "absent": [1]}, given, config_of())
    found = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    drawn = [space.suggest(resolved, found.ask()) for _ in range(200)]
    assert {each["n_step"] for each in drawn} == {2, 3}
    assert {tuple(each["model.fcnet_hiddens"]) for each in drawn} == {(4,), (8, 8)}
    assert 80 < sum(each["lr"] < 1e-3 for each in drawn) < 120  # Half, on a log scale.


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "nothing to tune"),
        ({"gama": "0..1"}, "Did you mean gamma"),
        ({"gamma": "0.9..2"}, "gamma must be at most 1"),
        ({"gamma": 0.9}, "Write a list of choices"),
        ({"lr": "log:0..1"}, "start above 0"),
        ({"extensions.rnd.coef": [1]}, "no config key extensions.rnd.coef"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(given, message):
    with pytest.raises(HookRLError, match=message):
        space.resolve({}, given, config_of())


def test_an_interrupted_trial_keeps_its_keys_and_other_settings_are_refused(tmp_path):
    folder = tmp_path / "what? 100%"
    study.make_folder(folder)
    opened = study.open_study(folder, {"steps": 10}, minimizes=False)
    opened.tell(opened.ask(), 1.0)
    drawn = opened.ask().suggest_float("lr", 0, 1)
    opened = study.open_study(folder, {"steps": 10}, minimizes=False)
    assert study.count_finished(opened) == 1 and (folder / "study.db").is_file()
    assert study.join_trial(folder, 1, 0).suggest_float("lr", 0, 1) == drawn
    with pytest.raises(HookRLError, match="has steps 10, and this command has 20"):
        study.open_study(folder, {"steps": 20}, minimizes=False)
    with pytest.raises(HookRLError, match="is not empty"):
        study.make_folder(tmp_path)


@pytest.mark.parametrize("kind", ["optuna", "other tables", "empty"])
def test_a_users_own_study_is_left_alone(tmp_path, kind):
    if kind == "optuna":
        optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db", study_name="mine")
    else:
        with contextlib.closing(sqlite3.connect(tmp_path / "study.db")) as database:
            database.execute("SELECT 1" if kind == "empty" else "CREATE TABLE patients (name)")
    if kind == "empty":
        study.make_folder(tmp_path)  # A kill may leave one of ours like this.
        (tmp_path / "best.yaml").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(HookRLError, match="hookrl tune did not make"):
        study.make_folder(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def flags_for(tmp_path, *more):
    (tmp_path / "scoring.py").write_text(HOOKS)
    flags = ["tune", "dqn", "CartPole-v1", "--env-kwargs", "max_episode_steps=1", "--steps", 10]
    flags += ["--set", "execution=eager", "--set", "model.fcnet_hiddens=[4]", "--no-preset"]
    flags += ["--set", "num_steps_sampled_before_learning_starts=4", "--eval-episodes", 1]
    flags += ["--hook", f"{tmp_path}/scoring.py:Score", "--metric", "distance", "--minimize"]
    flags += ["--no-default-search", "--final-seeds", 2, "--out", tmp_path / "study", *more]
    return [str(each) for each in flags]


def trials_of(tmp_path, name="study"):
    return study.join_trial(tmp_path / name, 0, 0).study.trials


@pytest.mark.slow
def test_a_study_prunes_resumes_after_a_kill_and_writes_the_best_config(tmp_path, capsys):
    flags = flags_for(tmp_path, "--search", "gamma=0..1", "--trials", 12)
    (tmp_path / "gate").touch()
    process = psutil.Popen(
        [sys.executable, "-m", "hookrl", *flags, "--jobs", "1"], stdout=subprocess.DEVNULL
    )
    while not (tmp_path / "waiting").exists():
        assert process.poll() is None
        time.sleep(0.1)
    workers = process.children()
    process.kill()
    _, alive = psutil.wait_procs([process, *workers], timeout=120)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    (tmp_path / "gate").unlink()

    assert main([*flags, "--jobs", "1", "--json"]) == 0
    found, trials = json.loads(capsys.readouterr().out), trials_of(tmp_path)
    assert main([*flags, "--jobs", "1", "--out", str(tmp_path / "whole")]) == 0
    capsys.readouterr()
    outcomes = [
        [(each.params, each.state, each.value) for each in own]
        for own in (trials, trials_of(tmp_path, "whole"))
    ]
    assert len(trials) == 12 and outcomes[0] == outcomes[1]
    assert trials[2].params == {"gamma": float((tmp_path / "waiting").read_text())}
    assert "PRUNED" in [each.state.name for each in trials]
    gamma = found["config"]["gamma"]
    scores = [each.value for each in trials if each.state.name == "COMPLETE"]
    assert found["scores"] == [abs(gamma - 0.7)] * 2 == [min(scores)] * 2
    assert min(found["seeds"]) > 12
    assert hookrl.load(f"{found['runs']}/seed-{found['seeds'][1]}").config.gamma == gamma

    best = ["--config", str(tmp_path / "study/best.yaml"), "--no-preset", "--json"]
    assert main(["explain", "dqn", "CartPole-v1", *best]) == 0
    config = json.loads(capsys.readouterr().out)["config"]
    assert (config["gamma"]["value"], config["model.fcnet_hiddens"]["value"]) == (gamma, [4])


@pytest.mark.slow
@pytest.mark.parametrize(("n_step", "cause"), [(4, "diverged"), (5, "its process was killed")])
def test_a_trial_that_fails_is_named_and_the_others_go_on(n_step, cause, tmp_path, capsys):
    assert main(flags_for(tmp_path, "--search", f"n_step=[{n_step}]", "--trials", 3)) == 2
    errors = capsys.readouterr().err
    assert errors.count(cause) == 3 and "No trial was completed" in errors
    assert [each.state.name for each in trials_of(tmp_path)] == ["FAIL"] * 3


@pytest.mark.slow
def test_every_trial_plays_the_same_episodes_and_the_winner_new_ones(tmp_path):
    found = hookrl.tune(
        "simple_q",
        Weather,
        out=tmp_path,
        trials=3,
        steps=5,
        search={"lr": "log:1e-4..1e-2"},
        config={**EAGER, **AT_ONCE},
        no_default_search=True,
        final_seeds=2,
    )
    scores = {each.value for each in study.join_trial(tmp_path, 0, 0).study.trials}
    assert scores == {found["trial_score"]} and len(set(found["scores"])) == 1
    assert found["mean"] != found["trial_score"] and 1e-4 <= found["config"]["lr"] <= 1e-2


def test_without_optuna_the_install_command_is_given(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(flags_for(tmp_path)) == 2
    assert "pip install 'hookrl[tune]'" in capsys.readouterr().err
