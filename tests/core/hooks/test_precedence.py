import dataclasses
import types

import pytest
import tensorflow as tf

import hookrl
from hookrl import hookimpl, ops
from support import EAGER, close, make, plugin, random_batch, toy_loss


def stats(*hooks, config=None):
    policy = make(config, hooks)
    return policy.learn_on_batch(random_batch(policy))["learner_stats"]


def worth(value):
    return lambda model: toy_loss(model, value)


def test_the_last_hook_wins_and_none_passes_on():
    hooks = [plugin(loss=worth(1.0)), plugin(loss=worth(2.0)), plugin(loss=lambda: None)]
    assert stats(*hooks)["loss"] == 2


def test_wrappers_see_the_combined_result():
    def tripled():
        return 3 * (yield)

    def with_total():
        merged = yield
        return {**merged, "total": merged["a"] + merged["b"]}

    result = stats(
        plugin(wrapper=True, extra_loss=tripled, stats_fn=with_total),
        plugin(loss=worth(1.0), extra_loss=worth(2.0), stats_fn=lambda: {"a": 1, "b": 1}),
        plugin(extra_loss=worth(5.0), stats_fn=lambda: {"b": 10}),
    )
    assert (result["loss"], result["total"]) == (1 + 3 * (2 + 5), 11)


def test_chained_hooks_run_from_the_last_to_the_first():
    def step(change):
        return plugin(
            prepare_batch=lambda train_batch: train_batch.replace(
                rewards=change(train_batch["rewards"])
            )
        )

    report = plugin(stats_fn=lambda train_batch: {"reward": train_batch["rewards"][0]})
    assert stats(report, step(lambda r: r * 10), step(lambda r: r * 0 + 3))["reward"] == 30


def test_setup_runs_in_the_order_given_and_a_module_is_a_plugin():
    order = []
    module = types.ModuleType("my_hooks")
    module.setup = hookimpl(lambda: order.append("module"))
    make(hooks=[module, plugin(setup=lambda: order.append("object"))])
    assert order == ["module", "object"]


def test_policies_share_no_hooks():
    with_hook = stats(plugin(extra_loss=worth(100.0)))
    close(with_hook["loss"] - stats()["loss"], 100)


def test_each_hook_and_each_update_has_a_seed_of_its_own():
    first = plugin("First", stats_fn=lambda seed: {"a": ops.random_uniform([], seed)})
    second = plugin("Second", stats_fn=lambda seed: {"b": tf.random.stateless_uniform([], seed)})
    third = plugin("Third", stats_fn=lambda seed: {"c": ops.random_uniform([], seed)})
    policy = make(hooks=[first, second, third])
    draws = [policy.learn_on_batch(random_batch(policy))["learner_stats"] for _ in range(2)]
    assert len({each[name] for each in draws for name in "abc"}) == 6
    assert stats(first)["a"] == draws[0]["a"] != stats(first, config={"seed": 1})["a"]


@pytest.mark.parametrize("execution", ["auto", "eager"])
def test_a_hook_can_branch_on_a_tensor(execution):
    class Branching:
        @hookimpl
        def stats_fn(self, policy, train_batch):
            sign = -1.0
            if policy.num_grad_updates > 0:
                sign = train_batch.mean(policy.distribution(train_batch).entropy()) * 0 + 1
            return {"sign": sign}

    policy = make({"execution": execution}, [Branching()])
    signs = [policy.learn_on_batch(random_batch(policy))["learner_stats"]["sign"] for _ in range(2)]
    assert signs == [-1, 1]


def test_an_extension_gets_its_config():
    class Bonus(hookrl.Extension):
        name = "bonus"

        class Config(hookrl.Config):
            a: float = 1.0
            b: float = 1.0

        @hookimpl
        def stats_fn(self):
            return dict(self.config)

    result = stats(Bonus(a=2, b=2), config={"extensions.bonus.b": "3"})
    assert (result["a"], result["b"]) == (2, 3)
    with pytest.raises(hookrl.HookRLError, match=r"no config key extensions\.bonus\.c"):
        make({"extensions.bonus.c": 1}, [Bonus()])
    with pytest.raises(hookrl.HookRLError, match="no extension of that name is in use"):
        make({"extensions.bonus.a": 1})


def test_a_subclass_adds_to_and_wraps_its_parents_hooks_under_other_names():
    class Variant(hookrl.get_policy("simple_q").algorithm):
        @hookrl.hookimpl(specname="stats_fn")
        def more_stats(self):
            return {"mine": 1.0}

        @hookrl.hookimpl(specname="loss", wrapper=True)
        def doubled(self):
            return 2 * (yield)

    hookrl.register_policy("variant", Variant)
    parent, child = (make({"execution": "eager"}, algorithm=n) for n in ("simple_q", "variant"))
    plain, varied = (x.learn_on_batch(random_batch(x))["learner_stats"] for x in (parent, child))
    assert set(varied) == {*plain, "mine"} and varied["loss"] == 2 * plain["loss"]


def test_a_hook_may_be_a_dataclass_which_has_no_hash():
    @dataclasses.dataclass
    class Constant:
        value: float

        @hookrl.hookimpl
        def stats_fn(self):
            return {"mine": self.value}

    policy = make(EAGER, [Constant(3.0)])
    assert policy.learn_on_batch(random_batch(policy))["learner_stats"]["mine"] == 3
