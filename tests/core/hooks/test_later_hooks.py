"""A plugin from before a hook existed may use its name for something else."""

import pytest

import hookrl
from hookrl import hookimpl, hookspec
from support import EAGER, assert_same_weights, close, make, random_batch, told

LATER = "make_encoder make_source relabel transform_observation make_critic critic_loss soft_value"


def trained(hooks=(), algorithm="sac"):
    policy = make(EAGER, hooks, algorithm=algorithm)
    policy.learn_on_batch(random_batch(policy))
    return policy


def helper(self):
    raise AssertionError("It is no hook.")


@pytest.mark.parametrize("name", LATER.split())
def test_a_plain_helper_of_an_extension_or_a_subclass_only_warns(name):
    members = {name: helper, "on_train_end": hookimpl(lambda self: None)}
    with told(f"Old.{name} has the name of a hook"):
        extended = trained([type("Old", (), members)()])
    parent = hookrl.get_policy("sac").algorithm
    hookrl.register_policy(f"old_{name}", type("Old", (parent,), {name: helper}))
    with told(f"Old.{name} has the name of a hook"):
        subclassed = trained(algorithm=f"old_{name}")
    assert_same_weights(extended, trained())
    assert_same_weights(subclassed, extended)


def test_an_algorithm_keeps_a_hook_of_its_own_whose_name_the_engine_took():
    class Own:
        @hookspec
        def relabel(self, rewards):
            """Return other rewards."""

    class Old(hookrl.get_policy("simple_q").algorithm):
        hookspecs = type("Both", (Own, hookrl.get_policy("simple_q").algorithm.hookspecs), {})

        @hookimpl
        def relabel(self, rewards):
            return rewards + 1

        @hookimpl(specname="stats_fn")
        def more_stats(self, policy):
            return {"two": policy.hook.relabel(rewards=1.0)}

    hookrl.register_policy("old_relabel", Old)
    policy = make(EAGER, algorithm="old_relabel")
    close(policy.learn_on_batch(random_batch(policy))["learner_stats"]["two"], 2)
