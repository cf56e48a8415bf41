import contextlib
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from hookrl.core.policy import export
from support import ROOT, close, make, plugin, refused, slow
from support.run_exports import runner

FORMATS = ["saved_model", "onnx", "litert"]
STEPS, ROWS = 10, 100
BOX = spaces.Box(-10, 10, (3,))
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(4), place=spaces.Discrete(5, start=1), x=BOX)
LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 8, "model.framestack": 2}
PLANNER = {"hiddens": [8], "iterations": 2, "num_samples": 32, "num_bins": 5}


def negated():
    inputs, *rest = yield
    return -inputs, *rest


CASES = {
    "dqn": lambda: make(
        {"observation_filter": "MeanStdFilter", "noisy": True},
        [plugin(wrapper=True, action_distribution_fn=negated)],
        BOX,
        spaces.Discrete(3, start=-1),
        "dqn",
    ),
    "masked": lambda: make({}, ["action_mask"], MASKED, spaces.Discrete(4), "ppo"),
    "recurrent": lambda: make(LSTM, [], BOX, spaces.Discrete(3), "ppo"),
    "sac": lambda: make(
        {}, [], spaces.Box(-1, 1, (3,), np.float64), spaces.Box(2, 10, (2,)), "sac"
    ),
    "simba": lambda: make({"actor_width": 8}, [], BOX, spaces.Box(2, 10, (2,)), "simba"),
    "planner": lambda: make(PLANNER, [], BOX, spaces.Box(-1, 1, (2,)), "tdmpc2"),
    "float64": lambda: make({}, [], BOX, spaces.Box(0.1, 0.3, (2,), np.float64), "td3"),
}


def observations(space, rng):
    if space is not MASKED:
        return rng.uniform(space.low, space.high, (STEPS, ROWS, 3)).astype(space.dtype)
    mask = rng.integers(2, size=(STEPS, ROWS, 4), dtype=np.int8)
    mask[..., 0] |= mask.sum(-1) == 0
    place = rng.integers(1, 6, (STEPS, ROWS))
    return {"action_mask": mask, "place": place, "x": observations(BOX, rng)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root, rng, expected = tmp_path_factory.mktemp("exports"), np.random.default_rng(0), {}
    for name, build in CASES.items():
        policy = build()
        weights = policy.get_weights()
        policy.set_weights({n: w + rng.normal(0, 0.3, w.shape) for n, w in weights.items()})
        for kind in FORMATS:
            specs = policy.export(root / name / f"export.{kind}", format=kind)
        obs, state, expected[name] = observations(policy.observation_space, rng), None, []
        for step in range(STEPS):
            rows = tree.map_structure(lambda x, step=step: x[step], obs)
            actions, state, _ = policy.compute_actions(rows, state, explore=False)
            expected[name].append(actions)
        inputs = {f"obs_{k}": x for k, x in obs.items()} if name == "masked" else {"obs": obs}
        for key in set(specs) - set(inputs):
            inputs[key] = np.zeros([ROWS, *specs[key].shape[1:]], np.float32)
        np.savez(root / name / "inputs.npz", **inputs)
    subprocess.run([sys.executable, ROOT / "tests/support/run_exports.py", root], check=True)
    return root, expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", CASES)
def test_an_export_gives_the_greedy_actions_without_hookrl(name, kind, exported):
    root, expected = exported
    actions = np.load(root / name / f"{kind}.npy")
    assert len(np.unique(actions)) > 1 and actions.dtype == expected[name][0].dtype
    if name == "planner":  # Each of its rounds enlarges the rounding of the one before.
        errors = np.abs(actions - expected[name])
        assert np.quantile(errors, 0.95) < 1e-4
        # A step starts from the last one's plan, so two rows that have parted have no bound.
        agreed_so_far = np.maximum.accumulate(errors.max(-1)) < 1e-4
        assert errors[0].max() < 0.1 and errors[1:][agreed_so_far[:-1]].max() < 0.1
    else:
        close(actions, expected[name], atol=1e-4)


def test_an_export_that_disagrees_is_not_written(tmp_path, monkeypatch):
    def always_zero(graph, path):
        path.write_bytes(b"wrong")
        return lambda inputs: {"action": np.zeros(len(inputs["obs"]))}

    monkeypatch.setitem(export.FORMATS, "onnx", always_zero)
    with pytest.raises(HookRLError, match="action differs from the policy's"):
        CASES["dqn"]().export(tmp_path / "policy.onnx", format="onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("error", "is_written"), [(1e-3, True), (0.3, False)])
def test_an_export_may_differ_by_the_rounding_that_its_policy_enlarges(
    error, is_written, tmp_path, monkeypatch
):
    def action_sampler_fn(obs_batch):
        x = obs_batch[:, :1]
        return tf.sin(tf.where(x > 0.5, 1e4, 1.0) * x), None, None, []

    def rounds_otherwise(graph, path):
        def run(inputs):
            given = graph.concrete(tf.constant(inputs["obs"]))
            return {**given, "action": given["action"] + error * (inputs["obs"][:, :1] > 0.5)}

        path.write_bytes(b"")
        return run

    monkeypatch.setitem(export.FORMATS, "onnx", rounds_otherwise)
    hooks, unit = [plugin(action_sampler_fn=action_sampler_fn)], spaces.Box(-1, 1, (1,))
    with contextlib.nullcontext() if is_written else refused("action differs from the policy's"):
        make({}, hooks, unit, unit, "sac").export(tmp_path / "policy.onnx")
    assert (tmp_path / "policy.onnx").exists() == is_written


def test_refusals(tmp_path, monkeypatch):
    def action_sampler_fn(obs_batch):
        actions = tf.numpy_function(lambda x: np.zeros(len(x), np.int32), [obs_batch], tf.int32)
        return tf.ensure_shape(actions, [None]), None, None, []

    with pytest.raises(HookRLError, match=r"Mine\.action_sampler_fn calls Python"):
        make(hooks=[plugin(action_sampler_fn=action_sampler_fn)]).export(tmp_path / "model")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    for path, kind, message in [
        (tmp_path / "a", "onnx", r"pip install 'hookrl\[onnx\]'"),
        (tmp_path / "a", "onx", "Did you mean onnx"),
        (tmp_path, "saved_model", "exists"),
    ]:
        with pytest.raises(HookRLError, match=message):
            make().export(path, format=kind)


@pytest.mark.parametrize("activation", ["gelu", "silu", "elu", "leaky_relu"])
def test_each_activation_reaches_onnx(tmp_path, activation):
    policy = make(
        {"model.fcnet_activation": activation}, actions=spaces.Box(-9, 9, (1,)), algorithm="bc"
    )
    policy.set_weights(np.random.default_rng(0).normal(size=len(policy.get_weights(flat=True))))
    policy.export(tmp_path / "policy.onnx", format="onnx")
    obs = np.float32([[0.3, -0.2], [-0.1, 0.1]])
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        ["action"], {"obs": obs}
    )
    close(actions, policy.compute_actions(obs, explore=False)[0], atol=1e-4)


def run_export(policy, folder, kind, **inputs):
    policy.export(path := folder / f"export.{kind}", format=kind)
    return {name: np.array(x) for name, x in runner(path)(**inputs).items()}


FORMAT_CASES = ["onnx", slow("saved_model"), slow("litert")]


@pytest.mark.parametrize("kind", FORMAT_CASES)
def test_an_input_that_is_not_finite_gives_valid_false_and_an_action_in_bounds(kind, tmp_path):
    watts = spaces.Box(500, 3000, (1,))
    policy = make({"model.framestack": 2}, [], BOX, watts, "td3")
    obs = np.float32([[1, 2, 3], [1, np.nan, 3], [-np.inf, 2, 3], [3e38, -3e38, 3e38], [1, 2, 3]])
    state = np.zeros([5, 1, 3], np.float32)
    state[4] = np.nan
    policy.set_weights(np.full_like(policy.get_weights(flat=True), 5))
    outputs = run_export(
        policy, tmp_path, kind, obs=obs, state_0=state, state_1=np.ones([5, 1], "f")
    )
    assert outputs["valid"][[0, 1, 2, 4]].tolist() == [True, False, False, False]
    assert all(map(watts.contains, outputs["action"]))
    assert np.isfinite(outputs["state_out_0"]).all()
    close(outputs["action"][0], policy.compute_single_action(obs[0], explore=False)[0])


@pytest.mark.parametrize("kind", FORMAT_CASES)
def test_a_mask_of_several_parts_is_exported_and_an_empty_one_is_invalid(kind, tmp_path):
    seen = spaces.Dict(action_mask=spaces.MultiBinary(7), place=spaces.Discrete(5, start=1))
    policy = make({}, ["action_mask"], seen, spaces.MultiDiscrete([3, 4]), "ppo")
    one_each, none_in_the_second = [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 0, 0, 0, 0]
    masks = np.int8([one_each, none_in_the_second, one_each, one_each])
    given = {"obs_action_mask": masks, "obs_place": np.int64([5, 1, 0, 6])}
    outputs = run_export(policy, tmp_path, kind, **given)
    assert outputs["valid"].tolist() == [True, False, False, False]
    assert outputs["action"][0].tolist() == [2, 1]
    assert all(map(policy.action_space.contains, outputs["action"]))


def test_a_network_that_gives_nan_is_invalid_and_the_ending_names_the_format(tmp_path):
    def action_distribution_fn(obs_batch):
        inputs, *rest = yield
        return inputs + tf.sqrt(obs_batch), *rest

    policy = make(hooks=[plugin(wrapper=True, action_distribution_fn=action_distribution_fn)])
    policy.export(tmp_path / "policy.onnx")
    outputs = runner(tmp_path / "policy.onnx")(obs=np.float32([[-9, 1], [1, 1]]))
    assert outputs["valid"].tolist() == [False, True]


def test_a_team_is_exported_whole_or_not_at_all(tmp_path):
    def action_sampler_fn(obs_batch):
        actions = tf.numpy_function(lambda x: np.zeros(len(x), np.int32), [obs_batch], tf.int32)
        return tf.ensure_shape(actions, [None]), None, None, []

    (tmp_path / "b.onnx").write_text("old")
    with pytest.raises(HookRLError, match=r"b\.onnx exists"):
        hookrl.Team({"a": make(), "b": make()}).export(tmp_path, "onnx")
    team = hookrl.Team(
        {"a": make(), "c": make(hooks=[plugin(action_sampler_fn=action_sampler_fn)])}
    )
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(HookRLError, match="calls Python"):
            team.export(folder, "onnx")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("b.onnx", "old")]


@pytest.mark.parametrize(("dtype", "centre"), [("f4", 0), ("f8", 0), ("f8", 1e6)])
def test_the_check_measures_rounding_by_a_change_that_reaches_the_network(dtype, centre):
    rows = (centre + np.array([-3.0, -0.7, 0.0, 0.7, 3.0, np.nan])).astype(dtype)
    before, after = ((x - centre).astype("f4")[[0, 1, 3, 4]] for x in (rows, export.nudge(rows)))
    assert export.nudge(rows).dtype == dtype
    assert (before != after).all()
    np.testing.assert_allclose(after, before, rtol=5e-7)
