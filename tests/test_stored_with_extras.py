"""Stored data that needs PettingZoo or Optuna, which `make test-subset` does not install."""

import json
import shutil

import numpy as np
import pytest

import hookrl
from hookrl._cli.main import main
from stored import scaled_runs, team_runs
from support import ROOT, close


@pytest.mark.parametrize("name", team_runs.RUNS)
@pytest.mark.slow
def test_a_run_of_many_agents_opens_and_goes_on_as_it_would_have(name, tmp_path):
    folder = ROOT / "tests/stored/format_2_agents" / name
    for best in (False, True):
        opened = hookrl.load(folder / "run", best=best)
        assert np.array_equal(team_runs.weights_of(opened), np.load(folder / "weights.npy"))
    run, env = shutil.copytree(folder / "run", tmp_path / "run"), team_runs.RUNS[name][1]
    resumed = hookrl.resume(run, team_runs.STEPS + team_runs.MORE, env=env).policy
    later = np.load(folder / "later_weights.npy")
    close(team_runs.weights_of(resumed), later, atol=1e-6)
    assert np.abs(later - team_runs.weights_of(opened)).max() > 1e-4


@pytest.mark.parametrize("model", ["built_in_model", "own_model"])
@pytest.mark.slow
def test_policies_that_shared_a_model_each_keep_their_own_filter(model, tmp_path):
    folder = ROOT / "tests/stored/format_2_scaled" / model
    hooks = {"raw": [scaled_runs.OwnModel()] if model == "own_model" else []}
    hookrl.load(folder / "team", hooks).save(tmp_path)
    raw, filtered = expected = np.load(folder / "logits.npy")
    close(scaled_runs.logits_of(hookrl.load(tmp_path, hooks)), expected, atol=1e-6)
    assert np.abs(raw - filtered).max() > 1e-3


@pytest.mark.slow
def test_the_updates_that_a_run_owed_on_scaled_rewards_are_made_as_they_would_have_been(tmp_path):
    folder = ROOT / "tests/stored/format_2_scaled/interrupted"
    run, hooks = shutil.copytree(folder / "run", tmp_path / "run"), [scaled_runs.Interrupter()]
    later = np.load(folder / "later_weights.npy")
    before = np.concatenate(hookrl.load(run, hooks).model.get_weights(), axis=None)
    after = np.concatenate(hookrl.resume(run, hooks=hooks).policy.model.get_weights(), axis=None)
    close(after, later, atol=1.5e-3)  # The scale of the return now moves between updates.
    assert np.abs(before - later).max() > 2e-2


@pytest.mark.slow
def test_new_trials_of_a_study_have_the_defaults_that_its_earlier_ones_had(tmp_path, capsys):
    stored = ROOT / "tests/stored/e542b1c/study"
    study = shutil.copytree(stored / "run", tmp_path / "study")
    command = json.loads((stored / "expected.json").read_text())["given"]["command"]
    assert main([*command, "--trials", "4", "--out", str(study)]) == 0
    assert "lr_decay=0.0" in capsys.readouterr().out
    best = ["--config", str(study / "best.yaml"), "--no-preset", "--json"]
    assert main(["explain", "a2c", "CartPole-v1", *best]) == 0
    now = {key: x["value"] for key, x in json.loads(capsys.readouterr().out)["config"].items()}
    then = json.loads(next(study.glob("trial-1/*/run.json")).read_text())["config"]
    kept = ("observation_filter", "normalize_rewards", "rollout_fragment_length", "lambda_")
    assert [now[key] for key in (*kept, "lr_decay")] == [*(then[key] for key in kept), 0]


def test_a_study_opens_with_its_trials_and_its_winners_scores(tmp_path, capsys):
    study = shutil.copytree(ROOT / "tests/stored/study_1", tmp_path / "study")
    expected = json.loads((study / "expected.json").read_text())
    assert main([*expected["command"].split(), "--out", str(study)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {key: found[key] for key in expected["shows"]} == expected["shows"]
    assert not list(study.glob("trial-*"))  # Nothing had to be trained again.
