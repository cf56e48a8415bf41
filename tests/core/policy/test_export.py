import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl import HookRLError
from hookrl.core.policy import export
from support import ROOT, close, make, plugin

FORMATS = ["saved_model", "onnx", "litert"]
STEPS, ROWS = 10, 100
BOX = spaces.Box(-10, 10, (3,))
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(4), place=spaces.Discrete(5, start=1), x=BOX)
LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 8, "model.framestack": 2}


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
    close(actions, expected[name], atol=1e-4)


def test_an_export_that_disagrees_is_not_written(tmp_path, monkeypatch):
    def always_zero(graph, path):
        path.write_bytes(b"wrong")
        return lambda inputs: {"action": np.zeros(len(inputs["obs"]))}

    monkeypatch.setitem(export.FORMATS, "onnx", always_zero)
    with pytest.raises(HookRLError, match="action differs from the policy's"):
        CASES["dqn"]().export(tmp_path / "policy.onnx", format="onnx")
    assert not list(tmp_path.iterdir())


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
