"""What a release stored keeps opening. Never write `tests/stored/` anew."""

import json
import shutil
import warnings

import numpy as np
import pytest

import hookrl
from stored import later_runs, probe, small_runs
from support import ROOT, close, slow

STORED = ROOT / "tests/stored/format_1"
SLOW = ["recurrent_ppo", "sac", "td3", "normalised_ppo", "recurrent_sac", "mappo_team", "study"]


def folders(*names, slow_ones=()):
    found = sorted(path for name in names for path in (ROOT / "tests/stored" / name).iterdir())
    cases = [slow(path) if path.name in slow_ones else path for path in found]
    return pytest.mark.parametrize("folder", cases, ids=lambda x: f"{x.parent.name}-{x.name}")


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


@folders("b0e1805", "e542b1c", slow_ones=SLOW)
def test_a_released_run_opens_whole(folder):
    assert probe.differences(folder) == []


@folders("b0e1805_defaults")
def test_a_policy_from_before_a_default_changed_acts_as_it_did(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    hookrl.load(folder / "policy").save(tmp_path)  # Saving it again must not change it either.
    policy = hookrl.load(tmp_path)
    for way, explore in (("greedy", False), ("exploring", True)):
        state, actions, inputs = None, [], []
        for obs in policy.observation_space.from_jsonable(expected["observations"]):
            action, state, extra = policy.compute_single_action(obs, state, explore=explore)
            actions.append(action)
            inputs.append(extra["action_dist_inputs"])
        assert actions == expected[way]["actions"]
        close(inputs, expected[way]["action_dist_inputs"])


@folders("b0e1805_small", "format_2")
def test_a_run_goes_on_as_it_would_have_also_once_it_is_saved_anew(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    data = small_runs.RUNS[folder.name][2]
    env = data if callable(data) else None  # A run has its own copy of a dataset.
    hookrl.resume(run, small_runs.STEPS + 1, env=env)
    assert json.loads((run / "run.json").read_text())["format_version"] == 3
    policy = hookrl.resume(run, small_runs.STEPS + small_runs.MORE, env=env).policy
    close(policy.get_weights(flat=True), np.load(folder / "later_weights.npy"), atol=1e-6)


@folders("format_3", slow_ones=set(later_runs.RUNS) - {"demonstrations"})
def test_a_run_with_what_format_3_added_goes_on_as_it_would_have(folder, tmp_path):
    run, env = shutil.copytree(folder / "run", tmp_path / "run"), later_runs.RUNS[folder.name][2]
    policy = hookrl.resume(run, small_runs.STEPS + small_runs.MORE, env=env).policy
    close(later_runs.compared_weights(policy), np.load(folder / "later_weights.npy"), atol=1e-5)


def test_a_live_run_has_its_rewards_and_its_open_episode(tmp_path):
    folder = ROOT / "tests/stored/format_3_live"
    run = shutil.copytree(folder / "run", tmp_path / "run")
    with hookrl.Live(hookrl.load(run), run, reward_timeout=1e12) as live:
        live.report(int((folder / "waiting_id.txt").read_text()), 10)
        live.end("open", [0.6])
    status = [live.status()[name] for name in ("timestep", "episodes", "episode_return_mean")]
    assert status == [4, 2, (3 + 30) / 2]
