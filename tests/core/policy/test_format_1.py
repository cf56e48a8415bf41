"""A run that was stored in format 1 keeps opening. Never write `tests/stored/` anew."""

import json
import shutil
import warnings

import numpy as np

import hookrl
from support import ROOT, close

STORED = ROOT / "tests/stored/format_1"


def test_its_policy_acts_as_it_did():
    expected = json.loads((STORED / "expected.json").read_text())
    policy = hookrl.load(STORED / "run")
    assert (policy.global_timestep, policy.config.extensions["rnd"]["features"]) == (300, 4)
    actions, _, extra = policy.compute_actions(expected["obs"], explore=False)
    assert actions.tolist() == expected["actions"] and len(set(expected["actions"])) == 2
    close(extra["q_values"], expected["q_values"])


def test_it_resumes_in_mid_episode_with_its_replay(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        result = hookrl.resume(run, 304)
    # Learning starts after 100 steps, so an empty buffer would have made no update.
    assert result.policy.num_grad_updates == 51 and np.isfinite(result.metrics[-1]["loss"])
