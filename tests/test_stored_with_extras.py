"""Stored data that needs PettingZoo or Optuna, which `make test-subset` does not install."""

import json
import shutil

import numpy as np
import pytest

import hookrl
from hookrl._cli.main import main
from stored import team_runs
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


def test_a_study_opens_with_its_trials_and_its_winners_scores(tmp_path, capsys):
    study = shutil.copytree(ROOT / "tests/stored/study_1", tmp_path / "study")
    expected = json.loads((study / "expected.json").read_text())
    assert main([*expected["command"].split(), "--out", str(study)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {key: found[key] for key in expected["shows"]} == expected["shows"]
    assert not list(study.glob("trial-*"))  # Nothing had to be trained again.
