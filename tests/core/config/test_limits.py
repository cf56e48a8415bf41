"""Absurd sizes are refused before anything is built."""

import subprocess
import sys

import pytest
from gymnasium import spaces

from hookrl import HookRLError
from hookrl.core.config import limits
from support import ROOT, make, plugin


@pytest.mark.parametrize(
    ("key", "value", "limit"),
    [
        ("rollout_fragment_length", 1e12, "100,000,000"),
        ("num_envs", 1e6, "524,288"),
        ("n_step", 1e9, "10,000"),
        ("model.framestack", 1e6, "10,000"),
        ("model.fcnet_hiddens", [1e6, 1e6], "2,147,483,648"),
        ("train_batch_size", 1e12, "100,000,000"),
    ],
)
def test_a_key_past_its_limit_is_refused_before_any_hook_runs(key, value, limit):
    hooks = [plugin(validate_spaces=lambda: pytest.fail("It is being built."))]
    with pytest.raises(HookRLError, match=f"{key} asks for .* the limit is {limit}"):
        make({key: value}, hooks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": spaces.Discrete(10**12)}, "observation_space asks for 1,000,000,000,000 values"),
        ({"actions": spaces.Discrete(10**12)}, "action_space asks for"),
        (
            {"obs": spaces.Discrete(10**9)},
            "on 1,000,000,000 inputs, asks for 8,000,000,000 weights",
        ),
        ({"actions": spaces.Discrete(10**9)}, "asks for 8,000,000,000 weights"),
        ({"actions": spaces.Discrete(10**9), "algorithm": "ppo"}, "8,000,000,000 weights"),
        (
            {"hooks": [plugin(setup=lambda policy: policy.add_view("x", "obs", f"-{10**9}:0"))]},
            "steps in one view",
        ),
    ],
)
def test_a_space_or_a_view_past_its_limit_is_refused(options, message):
    with pytest.raises(HookRLError, match=message):
        make(**options)


def test_the_command_refuses_without_the_wait_for_tensorflow():
    code = (
        "import sys; from hookrl._cli.main import main\n"
        "assert main('train dqn CartPole-v1 --set n_step=1e9'.split()) == 2\n"
        "assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "n_step asks for 1,000,000,000 steps in a return" in done.stderr


def test_the_manual_shows_every_limit():
    page = (ROOT / "docs/limits.md").read_text("utf-8")
    named = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    for limit in [*limits.BY_KEY.values(), *named]:
        assert f"| {limit.what} | {limit.most:,} |" in page
