"""Each plugin that uses the open parts resumes bit for bit, and exports."""

import functools

import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl.testing._task import Follow, Task, demonstrations
from support import assert_same_weights, close, make

LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 3}
CASES = {
    "tqc": ("tqc", [], "vector", {}),
    "crossq": ("crossq", [], "vector", {"critic_hiddens": [8], "renorm_warmup": 12}),
    "simba": ("simba", [], "vector", {"critic_width": 8, "actor_width": 8}),
    "tdmpc2": ("tdmpc2", [], "vector", {"hiddens": [8], "exploration_config.random_timesteps": 4}),
    "tdmpc2 with her": ("tdmpc2", ["her"], "goal", {"hiddens": [8], "iterations": 1}),
    "iql": ("iql", [], "vector", {}),
    "her": ("td3", ["her"], "goal", {"n_step": 2, "replay_buffer_config.capacity": 16}),
    "droq": (
        "sac",
        ["droq"],
        "vector",
        {"extensions.droq": {"update_multiplier": 2, "dropout": 0.3}},
    ),
    "drq": ("sac", ["drq"], "image", {"model.share_encoder": True}),
    "lagrangian": ("ddpg", ["lagrangian"], "vector", {"extensions.lagrangian.cost_limit": 1}),
    "memory": ("sac", [], "vector", LSTM),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_resume_and_export(case, tmp_path):
    algorithm, hooks, observation_type, config = CASES[case]
    env = functools.partial(Follow, spaces.Box(0, 1, (1,)), observation_type)
    lessons = demonstrations(Task(env().action_space)) if algorithm == "iql" else env
    config = {"num_steps_sampled_before_learning_starts": 8, "train_batch_size": 6, **config}
    whole, halted = (make(config, hooks, algorithm=algorithm, env=env()) for _ in range(2))
    hookrl.train(whole, lessons, 41)
    hookrl.train(halted, lessons, 22, out=tmp_path / "run", eval_every=0)
    hookrl.resume(tmp_path / "run", 41, env=None if algorithm == "iql" else env)
    resumed = hookrl.load(tmp_path / "run")
    assert resumed.num_grad_updates > halted.num_grad_updates > 0
    assert_same_weights(resumed, whole)

    specs = resumed.export(tmp_path / "export")
    obs = env().reset(seed=0)[0]
    inputs = {name: tf.zeros([1, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
    inputs |= {f"obs_{k}": tf.constant([x], specs[f"obs_{k}"].dtype) for k, x in obs.items()}
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"](**inputs)
    # Each round of a planner enlarges the rounding of the one before.
    atol = 1e-3 if algorithm == "tdmpc2" else 1e-5
    close(served["action"][0], whole.compute_single_action(obs, explore=False)[0], atol)
