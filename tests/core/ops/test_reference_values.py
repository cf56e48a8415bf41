import numpy as np
import pytest
import tensorflow as tf
import tree

from hookrl import distributions, ops
from support import close, reference

compiled_or_not = pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: tf.function(f, jit_compile=True, autograph=False)],
    ids=["eager", "xla"],
)


def tensors(value):
    if isinstance(value, dict):
        return {key: tf.constant(item) for key, item in value.items()}
    return tf.constant(value)


@compiled_or_not
@pytest.mark.parametrize("case", reference("numerics"), ids=lambda case: case["function"])
def test_numerics(case, wrap):
    function = getattr(ops, case["function"])
    result = wrap(lambda *x: function(*x, **case["kwargs"]))(*map(tensors, case["args"]))
    if case["function"] == "clip_gradients":
        result, norm = result
        close(norm, 7.9121819)
    tree.map_structure(close, result, tensors(case["result"]))


@pytest.mark.parametrize("case", reference("distributions"), ids=lambda case: case["distribution"])
def test_distributions(case):
    more = [case["input_lens"]] if "input_lens" in case else []
    kind = getattr(distributions, case["distribution"])
    dist, other = kind(case["inputs"], *more), kind(case["other_inputs"], *more)
    close(dist.logp(case["actions"]), case["logp"])
    close(dist.entropy(), case["entropy"])
    close(dist.kl(other), case["kl"])


@compiled_or_not
@pytest.mark.parametrize("case", reference("returns"), ids=lambda case: case["function"])
def test_returns(case, wrap):
    rewards, values = np.float32(case["rewards"]), np.float32(case["values"])
    following = np.float32([*case["values"][1:], case["bootstrap_value"]])
    if case["function"] == "gae":
        discounts = np.full_like(rewards, case["gamma"])
        result = wrap(ops.gae)(rewards, discounts, values, following, case["lambda"])
        close(result, [case["advantages"], case["value_targets"]])
    else:
        discounts, log_rhos = np.float32(case["discounts"]), np.float32(case["log_rhos"])
        result = wrap(ops.vtrace)(rewards, discounts, values, following, log_rhos)
        close(result, [case["pg_advantages"], case["vs"]])
