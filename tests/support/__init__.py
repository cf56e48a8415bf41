"""What several test files share."""

import contextlib
import json
import re
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl.core.parts.build import excusing

ROOT = Path(__file__).parents[2]
BUILT_IN = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
AMONG_AGENTS = ["agent_id", "central_critic", "qmix", "self_play"]
TRACKERS, IMITATING = ["mlflow", "wandb"], ["dagger", "gail"]
# Those that change how one agent learns. The others have test files of their own.
EXTENSIONS = [
    x for x in BUILT_IN["hookrl.extensions"] if x not in AMONG_AGENTS + TRACKERS + IMITATING
]
MODES = ["fused", "stepwise", "eager"]
BOX = spaces.Box(-10, 10, (2,), np.float32)
TWO = spaces.Discrete(2)
SMALL = {"seed": 0, "model.fcnet_hiddens": [8]}
EAGER = {"execution": "eager"}
# For values that are worked by hand.
RAW = {"observation_filter": "NoFilter", "normalize_rewards": False}
AT_ONCE = {"num_steps_sampled_before_learning_starts": 0, "rollout_fragment_length": 1}

# Marks for tests that do on purpose what hookrl warns of.
without_updates = pytest.mark.filterwarnings("ignore:There has been no update yet")
with_toy_losses = pytest.mark.filterwarnings("ignore:.*get no gradient")


def slow(*values):
    """A case of a test that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def reference(name):
    return json.loads((ROOT / "tests/reference" / f"{name}.json").read_text())["cases"]


def make(config=None, hooks=(), obs=BOX, actions=TWO, algorithm="simple_q", env=None, **more):
    if env is not None:
        obs, actions = env.observation_space, env.action_space
    policy_class = hookrl.get_policy(algorithm)
    single_steps = {"n_step": 1} if "n_step" in policy_class.algorithm.Config() else {}
    config = {**SMALL, **single_steps, **(config or {})}
    with excusing(SMALL):
        return policy_class(obs, actions, config, hooks=hooks, **more)


def random_batch(policy, rows=6, seed=0):
    from gymnasium.vector.utils import batch_space

    observations = batch_space(policy.observation_space, rows)
    actions = batch_space(policy.action_space, rows)
    observations.seed(seed)
    actions.seed(seed)
    return {
        "obs": observations.sample(),
        "actions": actions.sample(),
        "rewards": np.random.default_rng(seed).normal(size=rows),
        "new_obs": observations.sample(),
        "terminateds": np.arange(rows) % 3 == 2,
        "truncateds": np.zeros(rows, bool),
    }


def plugin(label="Mine", wrapper=False, **functions):
    """An object whose hooks are the given functions."""
    mark = hookrl.hookimpl(wrapper=wrapper)
    for name, function in functions.items():
        function.__name__ = name
    return type(label, (), {name: staticmethod(mark(f)) for name, f in functions.items()})()


@contextlib.contextmanager
def told(*patterns):
    """Each pattern matches a warning of hookrl's, and each such warning matches a pattern."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(each.message) for each in caught if each.category is hookrl.HookRLWarning]
    for pattern in patterns:
        assert any(re.search(pattern, each) for each in messages), (pattern, messages)
    for message in messages:
        assert any(re.search(pattern, message) for pattern in patterns), message


def refused(pattern):
    return pytest.raises(hookrl.HookRLError, match=pattern)


def toy_loss(model, value):
    """A term of that value, which reaches every weight and moves none."""
    import tensorflow as tf

    return value + 0 * tf.add_n([tf.reduce_sum(weight) for weight in model.trainable_weights])


def constant_outputs(values):
    """A hook that makes the model give `values` whatever it sees, until it is trained."""
    import keras

    def make_model(observation_space):
        bias = keras.initializers.Constant(np.array(values, np.float32))
        head = keras.layers.Dense(len(values), kernel_initializer="zeros", bias_initializer=bias)
        return keras.Sequential([keras.Input(observation_space.shape), head])

    return plugin("Constant", make_model=make_model)


def assert_same_weights(one, other, atol=0.0):
    one, other = (x if isinstance(x, dict) else x.get_weights() for x in (one, other))
    assert list(one) == list(other)
    for name in one:
        np.testing.assert_allclose(one[name], other[name], rtol=0, atol=atol, err_msg=name)


def close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=atol)


class Spy:
    """Keeps some columns of the latest train batch in variables: `spy[name]`."""

    def __init__(self, rows, **shapes):
        self.rows, self.shapes = rows, shapes

    @hookrl.hookimpl
    def setup(self, policy):
        import tensorflow as tf

        self.kept = {n: tf.Variable(tf.zeros([self.rows, *s])) for n, s in self.shapes.items()}
        self.has_seen = tf.Variable(False)
        policy.track("spy", {**self.kept, "has_seen": self.has_seen})

    @hookrl.hookimpl
    def stats_fn(self, train_batch):
        import tensorflow as tf

        for name, variable in self.kept.items():
            # The dummy pass has another number of rows.
            if train_batch[name].shape[0] == self.rows:
                variable.assign(tf.cast(train_batch[name], tf.float32))
                self.has_seen.assign(True)

    def __getitem__(self, name):
        assert self.has_seen, f"No batch had {self.rows} rows, so these are only zeros."
        return self.kept[name].numpy()


class Seen:
    """Keeps some columns of every train batch, in any mode, as the list `batches`."""

    def __init__(self, *names):
        self.names, self.batches = names, []

    def keep(self, columns):
        self.batches.append(columns)
        return len(self.batches)

    @hookrl.hookimpl
    def stats_fn(self, policy, train_batch):
        import tensorflow as tf

        columns = {name: train_batch[name] for name in self.names}
        return {"seen": policy.call_python(self.keep, [columns], tf.TensorSpec([]))}


class Reinforce(hookrl.Algorithm):
    """The least that acts and learns in any action space."""

    Config, source = hookrl.RolloutConfig, hookrl.Rollouts

    @hookrl.hookimpl
    def loss(self, policy, train_batch):
        logp = policy.distribution(train_batch).logp(train_batch["actions"])
        return -train_batch.mean(logp * train_batch["rewards"])


hookrl.register_policy("reinforce", Reinforce)
