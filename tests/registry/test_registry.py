import json
import subprocess
import sys

import pytest

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from support.distributions import offer


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_case_hyphens_and_underscores_do_not_matter():
    policy_class = hookrl.get_policy("simple_q")
    assert issubclass(policy_class, hookrl.Policy)
    assert {hookrl.get_policy(n) for n in ("SimpleQ", "simple-q", "hookrl:simple_q")} == {
        policy_class
    }


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(HookRLError, match="Did you mean simple_q"):
        hookrl.get_policy("simpel_q")


def test_a_broken_plugin_breaks_only_itself(site, capsys):
    offer(site, "shaky-algo", "shaky", "raise RuntimeError('no luck')")
    assert "shaky" in hookrl.list_policies()
    assert hookrl.get_policy("simple_q").algorithm.__name__ == "SimpleQ"
    with pytest.raises(
        HookRLError, match=r"shaky of shaky-algo 1\.2 is broken: RuntimeError: no luck"
    ):
        hookrl.get_policy("shaky")
    assert main(["list", "--check", "--json"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert rows["simple_q"]["status"] == "ok"
    assert rows["shaky"]["distribution"] == "shaky-algo" and "no luck" in rows["shaky"]["status"]


def test_two_distributions_with_one_name(site):
    offer(site, "left-algo", "twin")
    offer(site, "right-algo", "Twin")
    with pytest.raises(HookRLError, match="right-algo:Twin or left-algo:twin"):
        hookrl.get_policy("twin")
    assert hookrl.get_policy("left_algo:twin").algorithm.__module__ == "left_algo"
    assert "right_algo" not in sys.modules


def test_a_plugin_for_later_hooks_asks_for_a_newer_hookrl(site):
    source = "import hookrl\nclass Mine(hookrl.Algorithm):\n    hook_api_version = 99"
    offer(site, "future-algo", "future", source)
    with pytest.raises(HookRLError, match=r"needs a newer hookrl.*version 99"):
        hookrl.get_policy("future")


def test_register_policy():
    base = hookrl.get_policy("simple_q").algorithm
    for _ in range(2):
        variant = type("Variant", (base,), {})
        hookrl.register_policy("my_variant", variant)
        assert hookrl.get_policy("MyVariant").algorithm is variant
    assert "my_variant" in hookrl.list_policies()
    with pytest.raises(HookRLError, match="taken by hookrl:simple_q"):
        hookrl.register_policy("SimpleQ", variant)
    with pytest.raises(HookRLError, match=r"not a subclass of hookrl\.Algorithm"):
        hookrl.register_policy("other", object)


def test_importing_listing_and_help_leave_tensorflow_alone():
    script = """
import contextlib, sys, hookrl
from hookrl._cli.main import main
assert "simple_q" in hookrl.list_policies() and hookrl.hookimpl and main(["list"]) == 0
with contextlib.suppress(SystemExit):
    main(["--help"])
print("tensorflow" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "simple_q" in output and "COMMAND" in output and output.endswith("False\n")


def test_the_usual_slips_in_writing_an_algorithm_are_named():
    policy_class = hookrl.get_policy("simple_q")
    with pytest.raises(HookRLError, match=r"Subclass get_policy\(name\).algorithm"):
        hookrl.register_policy("mine", policy_class)
    keys = policy_class.algorithm.Config
    with pytest.raises(HookRLError, match="learning_rate, write lr"):
        type("Keys", (keys,), {"learning_rate": 1e-4})
    for base in (policy_class.algorithm, hookrl.Extension):
        with pytest.raises(hookrl.HookRLError, match=r"config has no effect.*Write Config ="):
            type("Mine", (base,), {"config": type("Keys", (keys,), {})})
