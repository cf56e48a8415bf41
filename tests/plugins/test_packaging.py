import ast
import importlib
import re
import sys
import tomllib

import pytest
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from hookrl.core.config.values import zero_from
from hookrl.core.envs.ids import make_env
from support import BOX, BUILT_IN, ROOT, make, without_updates

ALGORITHMS = list(BUILT_IN["hookrl.algorithms"])


@pytest.mark.parametrize("path", sorted((ROOT / "plugins").rglob("*.py")), ids=lambda p: p.name)
def test_plugins_use_only_what_a_third_party_could(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr.endswith("__"), node.attr
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("hookrl.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and re.match(r"hookrl(?!\.plugins)", node.module):
            assert node.module in ("hookrl", "hookrl.ops", "hookrl.distributions")
            public = importlib.import_module(node.module).__all__
            assert {alias.name for alias in node.names} <= set(public)


@pytest.mark.parametrize("name", ["tqc", "crossq", "simba"])
def test_a_variant_of_sac_calls_nothing_of_its_parent(name):
    source = (ROOT / "plugins" / f"{name}.py").read_text()
    imported = re.findall(r"from hookrl.plugins.(?!layers|mixed_actions)\w+ import (.*)", source)
    assert imported == ["SAC, SACConfig"]  # As `get_policy("sac").algorithm` gives them.
    assert "self." not in source.partition("(SAC):")[2]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_presets_are_valid_and_own_keys_are_documented(name):
    algorithm = hookrl.get_policy(name).algorithm
    presets = algorithm.presets.read_text() if algorithm.presets else ""
    for table in tomllib.loads(presets).values():
        assert table["steps"] > 0 and algorithm.Config(table["config"]) != algorithm.Config()
    page = (ROOT / "docs/algorithms" / f"{name}.md").read_text("utf-8")
    assert f"reference/config.md#{name})" in page
    reference = (ROOT / "docs/reference/config.md").read_text("utf-8")
    section = reference.split(f"## {name}\n")[1].split("\n## ")[0]
    inherited = {key for base in algorithm.Config.__bases__ for key in base()}
    for key in set(algorithm.Config()) - inherited:
        assert f"| `{key}" in section


@pytest.mark.parametrize("name", [x for x in ALGORITHMS if hookrl.get_policy(x).algorithm.presets])
def test_no_preset_gives_a_warning(name):
    algorithm = hookrl.get_policy(name).algorithm
    is_discrete = not algorithm.action_spaces or spaces.Discrete in algorithm.action_spaces
    actions = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, (1,))
    for table in tomllib.loads(algorithm.presets.read_text()).values():
        needs_image = "conv_filters" in table["config"].get("model", {})
        obs = spaces.Box(0, 1, (6, 7, 2)) if needs_image else BOX
        policy = make({**table["config"], "execution": "eager"}, (), obs, actions, name)
        schedule = policy.config.lr_schedule
        assert schedule is None or zero_from(schedule) in (None, table["steps"])


@pytest.mark.parametrize(
    ("flags", "preset", "n_step"),
    [
        ([], "CartPole-v1", 5),
        (["--set", "n_step=3"], "CartPole-v1", 3),
        (["--no-preset"], "none", 1),
    ],
)
@without_updates
def test_set_wins_over_the_preset(flags, preset, n_step, tmp_path, capsys):
    flags = [*flags, "--set=execution=eager", "--eval-every=0", f"--out={tmp_path}"]
    assert main(["train", "simple_q", "CartPole-v1", "--steps", "2", *flags]) == 0
    assert f"preset: {preset}" in capsys.readouterr().out
    assert hookrl.load(tmp_path).config.n_step == n_step


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(HookRLError, match=r"pip install 'hookrl\[atari\]'"):
        make_env("ALE/Pong-v5")
    monkeypatch.setitem(sys.modules, "dm_control.suite", None)
    with pytest.raises(HookRLError, match=r"pip install 'hookrl\[control\]'"):
        make_env("dm_control/cheetah-run-v0")
