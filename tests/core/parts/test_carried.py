"""What acting hooks carry from step to step, and views of what the engine derives."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from support import AT_ONCE, BOX, EAGER, MODES, TWO, close, make, plugin, refused, told
from support.inside import store_of
from support.varying import Anything


class Planner:
    """Counts on from 5 in a state, and from 0 through a view of its own output."""

    @hookrl.hookimpl
    def setup(self, policy):
        policy.add_state("count", [5, 0])
        policy.add_view("prev_plan", "plan", -1)

    @hookrl.hookimpl
    def action_sampler_fn(self, policy, input_dict, outputs):
        outputs["count"] = input_dict["count"] + [1, 0]
        dist = policy.distribution(input_dict)
        return input_dict["count"][:, 0] % 2, None, dist.inputs, []

    @hookrl.hookimpl
    def extra_action_out_fn(self, input_dict):
        return {"plan": input_dict["prev_plan"] + 1}


def test_a_state_and_a_view_of_an_output_go_from_step_to_step():
    policy, state, seen = make(EAGER, [Planner()]), None, []
    for _ in range(3):
        action, state, extra = policy.compute_single_action([0, 0], state)
        seen.append((action, extra["plan"]))
    assert seen == [(1, 1), (0, 2), (1, 3)]
    assert state[-1].tolist() == [8, 0]


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_view_of_an_output_may_be_read_with_get(shape):
    def extra_action_out_fn(input_dict):
        ones = tf.ones([tf.shape(input_dict["obs"])[0], *shape])
        return {"plan": input_dict.get("prev_plan", 0.0) + ones}

    setup = lambda policy: policy.add_view("prev_plan", "plan", -1)  # noqa: E731
    policy = make(EAGER, [plugin(setup=setup, extra_action_out_fn=extra_action_out_fn)])
    state = None
    for step in (1, 2, 3):
        _, state, extra = policy.compute_single_action([0, 0], state)
        np.testing.assert_array_equal(extra["plan"], np.full(shape, step, np.float32), strict=True)


class Noting(Anything):
    def __init__(self, actions):
        super().__init__(BOX, TWO)
        self.actions = actions

    def step(self, action):
        self.actions.append(action)
        obs, reward, _, _, info = super().step(action)
        return obs, reward, self.t == 3, False, info


@pytest.mark.parametrize("execution", MODES)
def test_a_state_starts_anew_with_each_episode_and_is_not_stored(execution):
    policy, actions = make({**AT_ONCE, "execution": execution}, [Planner()]), []
    hookrl.train(policy, Noting(actions), 7)
    assert actions == [1, 0, 1, 1, 0, 1, 1]
    assert not {"count", "plan"} & set(store_of(policy).specs)


@pytest.mark.slow
def test_a_state_is_resumed_and_exported(tmp_path):
    actions, folder = [], tmp_path / "run"
    env = functools.partial(Noting, actions)
    hookrl.train(make(AT_ONCE, [Planner()]), env, 4, out=folder, eval_every=0)
    actions.clear()
    policy = hookrl.resume(folder, 6, env=env, hooks=[Planner()]).policy
    assert actions == [1, 0, 1]  # The open episode's step is repeated, and two more follow.
    specs = policy.export(tmp_path / "export")
    run = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    inputs, chosen = {n: tf.zeros([1, *x.shape[1:]], x.dtype) for n, x in specs.items()}, []
    for _ in range(3):
        outputs = run(**inputs)
        inputs |= {f"state_{i}": outputs[f"state_out_{i}"] for i in range(2)}
        chosen.append(int(outputs["action"][0]))
    assert chosen == [1, 0, 1]


def test_a_state_keeps_its_shape():
    def extra_action_out_fn(input_dict):
        return {"plan": input_dict["obs"]}

    setup = lambda policy: policy.add_state("plan", 0.0)  # noqa: E731
    with refused(r"The state 'plan' is float32 of the shape \(\) in each row"):
        make(hooks=[plugin(setup=setup, extra_action_out_fn=extra_action_out_fn)])


def test_discounts_have_views():
    def stats_fn(train_batch):
        # Of the three steps of an episode, the last has the discount 0, and none lies beyond it.
        expected = tf.gather([[0.5, 0.5], [0.5, 0.0], [0.0, 0.0]], train_batch["t"])
        return {"gap": tf.reduce_max(tf.abs(train_batch["ahead"] - expected))}

    hooks = plugin(
        setup=lambda policy: policy.add_view("ahead", "discounts", "0:1"), stats_fn=stats_fn
    )
    config = {**EAGER, "gamma": 0.5, "n_step": 2, "num_steps_sampled_before_learning_starts": 8}
    policy = make(config, [hooks])
    assert hookrl.train(policy, Noting([]), 12, report_every=12).metrics[-1]["gap"] == 0
    steps = {"obs": np.zeros((3, 2)), "rewards": [0] * 3, "terminateds": [False, False, True]}
    close(policy.postprocess_trajectory(steps)["ahead"], [[0.5, 0.5], [0.5, 0], [0, 0]])


def test_a_loss_may_ignore_weights_that_are_all_one():
    def loss(policy, train_batch, outputs):
        outputs["td_error"] = policy.distribution(train_batch).score(train_batch["actions"])
        return train_batch.mean(outputs["td_error"] ** 2)

    replay = {"prioritized_replay": True, "prioritized_replay_beta": 0}
    with told():
        make({"replay_buffer_config": replay}, [plugin(loss=loss)])


@pytest.mark.parametrize(
    ("tau", "expected"), [(None, [0, 0, 3, 3, 3, 6]), (0.5, [0, 0, 1.5, 1.5, 1.5, 3.75])]
)
def test_a_target_is_copied_every_so_many_updates(tau, expected):
    def setup(policy):
        models = [
            keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, trainable=False)])
            for _ in "ab"
        ]
        policy.track("counter", models[0])
        policy.track("copy", models[1], target_of=models[0], every=3, tau=tau)

    def prepare_batch(policy):
        policy.tracked["counter"].weights[1].assign_add([1.0])

    policy, found = make(hooks=[plugin(setup=setup, prepare_batch=prepare_batch)]), []
    steps = {
        "obs": [[0, 0]],
        "new_obs": [[0, 0]],
        "actions": [0],
        "rewards": [0],
        "terminateds": [1],
    }
    for _ in expected:
        policy.learn_on_batch(steps)
        found.append(policy.tracked["copy"].weights[1].numpy().item())
    assert found == expected
