"""What an environment returns is used as it was meant, or is refused."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import hookrl
from hookrl import HookRLError
from support import (
    AT_ONCE,
    EAGER,
    MODES,
    RAW,
    TWO,
    Seen,
    Spy,
    close,
    make,
    plugin,
    random_batch,
    told,
)
from support.envs import Counter

QUICK = {**AT_ONCE, **EAGER}
BYTES = spaces.Box(0, 255, (2,), np.uint8)


class Scripted(gym.Env):
    """Starts at `first`, and then returns the same fields at every step."""

    action_space = TWO

    def __init__(self, space=Counter.observation_space, first=(200, 200), **fields):
        self.observation_space, self.first = space, first
        usual = {"obs": first, "reward": 1.0, "terminated": False, "truncated": False, "info": {}}
        self.result = tuple({**usual, **fields}.values())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.first, {}

    def step(self, action):
        return self.result


def train(env, config=QUICK, hooks=(), steps=3):
    return hookrl.train(make(config, hooks, env=env), env, steps)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_value_that_its_encoding_changes_is_refused_in_every_mode(mode):
    with pytest.raises(HookRLError, match=r"step\(\) has 0.25, which would become 0, .* uint8"):
        train(Scripted(BYTES, obs=[0.25, 0.75]), {**AT_ONCE, "execution": mode})


@pytest.mark.parametrize(
    ("space", "first", "obs", "message"),
    [
        (BYTES, [200, 200], np.array([300, 0]), "has 300, which would become 44"),
        (spaces.Box(0, 9, (1,), np.int64), [0], [2**40 + 1], "which would become 1"),
        (spaces.Discrete(3), 0, 3, r"has 3, outside Discrete\(3\)"),
        (spaces.Discrete(3), 0, 1.5, "has 1.5, outside"),
        (spaces.MultiBinary(1), [0], [0.5], "has 0.5, which would become 0"),
        (
            spaces.Dict(a=spaces.MultiDiscrete([2, 5])),
            {"a": [0, 0]},
            {"a": [4, 4]},
            r"\['a'\] has 4",
        ),
    ],
)
def test_each_kind_of_changed_value_is_refused(space, first, obs, message):
    with pytest.raises(HookRLError, match=message):
        train(Scripted(space, first, obs=obs))


@pytest.mark.parametrize(
    ("space", "obs"),
    [
        (spaces.Box(0, 1, (1,)), np.array([7.1])),
        (spaces.Box(0, 9, (1,), np.uint8), np.array([200.0])),
        (spaces.Box(0, 2**40, (1,), np.int64), [2**30 + 1]),
        (spaces.Discrete(3), 2.0),
    ],
)
def test_an_untidy_value_that_survives_is_used(space, obs):
    seen = Seen("new_obs")
    train(Scripted(space, obs), hooks=[seen])
    close(seen.batches[-1]["new_obs"][0], obs)


def test_an_index_may_just_leave_its_space_at_a_termination():
    three = spaces.Discrete(3)
    assert train(Scripted(three, 2, obs=3, terminated=True)).steps == 3
    for fields in ({"obs": 3, "truncated": True}, {"obs": 7, "terminated": True}):
        with pytest.raises(HookRLError, match="outside Discrete"):
            train(Scripted(three, 2, **fields))


@pytest.mark.slow
def test_the_same_check_holds_in_evaluation_single_actions_and_the_graph():
    class Fractions(hookrl.TensorEnv):
        observation_space, action_space = BYTES, TWO

        def reset(self, count, seed):
            return tf.fill([count, 2], 200.0)

        def step(self, state, actions, seed):
            return state - 0.5, tf.zeros([1]), tf.zeros([1], tf.bool)

    with pytest.raises(HookRLError, match="which would become 0"):
        hookrl.evaluate(make(EAGER, obs=BYTES), Scripted(BYTES, obs=[0.25, 0], terminated=True), 1)
    with pytest.raises(HookRLError, match=r"obs has 0\.25, which"):
        make(EAGER, obs=BYTES).compute_single_action([0.25, 0])
    with pytest.raises(HookRLError, match=r"obs has 0\.25 in row 1"):
        make(EAGER, obs=BYTES).compute_actions([[1, 0], [0.25, 0]])
    with pytest.raises(HookRLError, match="which would become 199"):
        train(Fractions(), AT_ONCE, steps=2)


class Nine(Scripted):
    """Nine steps that pay 1 each, with flags that `wrap` gives."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.t = wrap, 0

    def step(self, action):
        self.t = self.t % 9 + 1
        return self.first, 1.0, self.wrap(self.t == 9), self.wrap(False), {}


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: np.array([[x]]), lambda x: x or None])
def test_a_flag_counts_as_the_one_value_that_it_holds(wrap):
    policy = make(QUICK, env=Scripted())
    for env in (Nine(wrap), SyncVectorEnv([lambda: Nine(wrap)] * 2)):
        assert hookrl.evaluate(policy, env, 2).returns == [9, 9]


def test_fields_that_hold_one_value_are_read():
    env = Scripted(reward=np.array([1.0]), terminated=np.array([True]), truncated=0)
    assert train(env).metrics[-1]["episode_return_mean"] == 1.0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": [1.0, 2.0]}, r"The reward from step\(\) must be one number"),
        ({"reward": {"a": 1}}, r"The reward from step\(\) must be numeric"),
        ({"terminated": np.array([True, False])}, r"terminated from step\(\) must be one bool"),
        ({"truncated": np.zeros(2)}, r"truncated from step\(\) must be one bool"),
        ({"terminated": "False"}, "must be one bool, and is 'False'"),
        ({"terminated": [False, False]}, "must be one bool"),
        ({"terminated": 0.5}, "must be one bool"),
        ({"obs": ["a", "b"]}, r"observation from step\(\) is missing or not numeric"),
    ],
)
def test_an_odd_field_is_an_error_that_names_it(fields, message):
    with pytest.raises(HookRLError, match=message):
        train(Scripted(**fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": "1.5"}, r"reward from step\(\) is text"),
        ({"space": spaces.Dict(a=TWO), "first": {"a": 0, "b": 1}}, "'b', which its space lacks"),
        ({"info": None}, "must be a dict, and is NoneType"),
    ],
)
def test_an_odd_field_that_can_be_used_is_told(fields, message):
    with told(message):
        assert train(Scripted(**fields)).steps == 3


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_a_fraction_in_a_column_that_cannot_hold_it_is_refused(dtype):
    hook = plugin(
        setup=lambda policy: policy.add_info_column("cost", dtype=dtype, default=0),
    )
    policy = make({**QUICK, "num_envs": 2}, [hook, Seen("cost", "new_cost")], env=Counter())
    # gymnasium gives all copies' values the dtype of the first.
    for env in (lambda: Costly(0.5), SyncVectorEnv([lambda: Costly(0), lambda: Costly(0.5)])):
        with pytest.raises(HookRLError, match=r"info\['cost'\] has 0.5, which would become"):
            hookrl.train(policy, env, 2)
    with pytest.raises(HookRLError, match=r"info\['cost'\] has 0.5, which would become"):
        policy.compute_single_action([0, 0], info={"cost": 0.5})
    with pytest.raises(HookRLError, match=r"new_cost has 0\.5 in row 1"):
        policy.learn_on_batch({**random_batch(policy, 2), "cost": [0, 0], "new_cost": [1, 0.5]})


@pytest.mark.parametrize(("dtype", "stored"), [("int32", 7), ("float32", 7), ("bool", 1)])
def test_a_python_int_in_info_fits_a_column_of_any_dtype(dtype, stored):
    class Seven(Counter):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"clock": 7}

        def step(self, action):
            return *super().step(action)[:4], {"clock": 7}

    seen = Seen("clock")
    hook = plugin(setup=lambda policy: policy.add_info_column("clock", dtype=dtype))
    hookrl.train(make(QUICK, [hook, seen], env=Seven()), Seven(), 2)
    assert set(seen.batches[-1]["clock"].tolist()) == {stored}


@pytest.mark.slow
def test_an_image_that_is_far_dimmer_than_declared_is_told_with_its_remedy():
    image = np.full((7, 7, 3), 10, np.uint8)
    env = Scripted(spaces.Box(0, 255, image.shape, np.uint8), image)
    with told(r"has not been above 10.*TransformObservation.*Box\(0, 10, \(7, 7, 3\)"):
        train(env, QUICK | RAW)
    train(env)  # By default it is scaled by what it is.
    true_space = spaces.Box(0, 10, (7, 7, 3), np.uint8)
    train(gym.wrappers.TransformObservation(env, lambda obs: obs, true_space), QUICK | RAW)
    train(Scripted(env.observation_space, image, obs=20 * image), QUICK | RAW)


class Costly(Counter):
    def __init__(self, cost):
        super().__init__((2,))
        self.cost = cost

    def step(self, action):
        return *super().step(action)[:4], {"cost": self.cost}


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_each_copy_of_a_vector_env_keeps_its_own_info(as_list, mode):
    envs = SyncVectorEnv([lambda: Costly(0), lambda: Costly(0.7)], autoreset_mode=mode)
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    spy, column = (
        Spy(32, new_cost=[]),
        plugin(setup=lambda policy: policy.add_info_column("cost", default=-1)),
    )
    hookrl.train(make(QUICK, [spy, column], env=Counter()), envs, 4)
    close(np.unique(spy["new_cost"]), [0, 0.7])


def test_a_reused_buffer_keeps_the_last_observation_under_same_step_autoreset():
    class Reusing(Counter):
        buffer = np.zeros(2, np.float32)

        def observe(self):
            self.buffer[:] = super().observe()
            return self.buffer

    spy = Spy(32, obs=[2], new_obs=[2])
    envs = SyncVectorEnv([Reusing], autoreset_mode=AutoresetMode.SAME_STEP)
    hookrl.train(make(QUICK, [spy], env=Counter()), envs, 4)
    close(spy["new_obs"] - spy["obs"], np.tile([0, 1], (32, 1)))


def test_a_method_describes_the_last_observation_under_same_step_autoreset():
    class Asked(Counter):
        def steps(self):
            return self.t

    column = plugin(setup=lambda policy: policy.add_info_column("asked", method="steps"))
    spy = Spy(32, new_obs=[2], new_asked=[])
    envs = SyncVectorEnv([lambda: Asked((2,), 1)], autoreset_mode=AutoresetMode.SAME_STEP)
    hookrl.train(make(QUICK, [spy, column], env=Counter()), envs, 2)
    assert set(spy["new_asked"]) == {1, 2}
    close(spy["new_asked"], spy["new_obs"][:, 1])


def test_no_update_is_told_once_with_the_steps_that_one_takes():
    policy = make({"num_envs": 2, "rollout_fragment_length": 8, **EAGER}, algorithm="ppo")
    env = lambda: Scripted(policy.observation_space, (1, 1))  # noqa: E731
    with told("There has been no update yet.*after 16 steps"):
        hookrl.train(policy, env, 4)
    hookrl.train(policy, env, 4)


class MaskedByMethod(Counter):
    def action_masks(self):
        return np.array([True, self.t > 0])


@pytest.mark.slow
def test_a_mask_that_would_be_the_next_episodes_is_refused():
    factories = [functools.partial(MaskedByMethod, (2,), 1)]  # Its first episode is truncated.
    with contextlib.closing(AsyncVectorEnv(factories, autoreset_mode="SameStep")) as env:
        policy = make(QUICK, ["action_mask"], env=Counter())
        with pytest.raises(HookRLError, match=r"before its action_masks\(\) can be called"):
            hookrl.train(policy, env, 2)
