import json
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from hookrl.core.datasets.files import open_dataset
from hookrl.testing._task import Follow
from support import (
    ROOT,
    Spy,
    assert_same_weights,
    close,
    constant_outputs,
    make,
    plugin,
    without_updates,
)
from support.envs import Counter
from support.inside import dataset_columns, store_of


def logged(**changes):
    """Three episodes: one terminates, one times out, and one just stops. `None` drops a column."""
    obs = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [2, 0], [2, 1]], float)
    columns = {
        "observations": obs,
        "actions": np.array([0, 1, 1, 0, 1, 1]),
        "rewards": np.array([1.0, 2, 4, 8, 16, 32]),
        "next_obs": obs + np.array([0, 1]),
        "terminals": np.array([0, 1, 0, 0, 0, 0], np.float32),
        "timeouts": np.array([0, 0, 0, 1, 0, 0], bool),
    }
    return {name: x for name, x in {**columns, **changes}.items() if x is not None}


def with_row(name, row, value):
    column = logged()[name].astype(float)
    column[row] = value
    return logged(**{name: column})


@pytest.fixture(scope="module")
def dqn():
    return make({"execution": "eager"}, algorithm="dqn")


@pytest.mark.parametrize(
    "dataset",
    [
        logged(),
        logged(timeouts=None),  # Then the jump in the observations ends the episode.
        logged(terminals=None, dones=[0, 1, 0, 1, 0, 0]),
        logged(next_obs=None, next_observations=logged()["next_obs"].tolist()),
        {name: x[:, None] if x.ndim == 1 else x for name, x in logged().items()},
        logged(notes=["unread", "and uneven"]),
    ],
)
def test_spellings_and_shapes(dataset, dqn):
    columns = dataset_columns(dqn, open_dataset(dataset))
    assert columns["t"].tolist() == [0, 1] * 3 and columns["eps_id"].tolist() == [0, 0, 1, 1, 2, 2]
    assert np.flatnonzero(columns["terminateds"]).tolist() == [1]
    assert np.flatnonzero(columns["truncateds"]).tolist() == [3, 5]
    assert columns["actions"].tolist() == [0, 1, 1, 0, 1, 1] and columns["new_obs"][5, 1] == 2


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (logged(rewards=None), "no column rewards"),
        (logged(next_obs=None), r"no column new_obs \(or next_obs"),
        (logged(terminals=None), r"no column terminateds \(or terminals"),
        (logged(obs=logged()["observations"]), "both obs and observations"),
        (logged(rewards=np.ones(5)), "rewards has 5 rows, and observations has 6"),
        (logged(timeouts=np.zeros(7)), "timeouts has 7 rows"),
        (with_row("observations", 3, np.nan), "observations has NaN or infinity in row 3"),
        (with_row("rewards", 4, np.inf), "rewards has NaN or infinity in row 4"),
        (with_row("rewards", 4, 1e39), "rewards, as float32, has NaN or infinity in row 4"),
        (with_row("terminals", 2, np.nan), "terminals is nan in row 2"),
        (with_row("actions", 5, 2), r"actions is 2.0 in row 5, which is outside Discrete\(2\)"),
        (logged(next_obs=np.zeros((6, 3))), r"next_obs has shape \(6, 3\)"),
        ({name: x[:0] for name, x in logged().items()}, "is empty"),
        ("missing.npz", "Cannot read the dataset missing.npz"),
        (ROOT / "README.md", "is no .npz file of columns"),
        (ROOT / "docs", "no Minari folder"),
    ],
)
def test_a_mistake_names_the_column_and_the_row(dataset, message, dqn):
    with pytest.raises(HookRLError, match=message):
        hookrl.train(dqn, dataset, 1)
    assert dqn.num_grad_updates == 0


def test_n_step_returns_stay_in_their_episodes_and_steps_count_updates():
    spy = Spy(64, obs=(2,), rewards=(), discounts=())
    double = plugin(
        postprocess_trajectory=lambda sample_batch: sample_batch.replace(
            rewards=2 * sample_batch["rewards"]
        )
    )
    config = {"n_step": 3, "gamma": 0.5, "train_batch_size": 64, "target_network_update_freq": 5}
    config["replay_buffer_config"] = {
        "capacity": 2,
        "prioritized_replay": True,
        "prioritized_replay_alpha": 0,
    }
    policy = make(config, [spy, double])
    result = hookrl.train(policy, logged(), 5)
    assert (result.steps, policy.num_grad_updates, result.execution) == (5, 5, "fused")
    assert result.metrics[-1]["episodes"] == 0
    close(policy.target_model.get_weights()[0], policy.model.get_weights()[0], atol=0)
    rows = zip(map(tuple, spy["obs"]), spy["rewards"] / 2, spy["discounts"], strict=True)
    assert set(rows) == {
        ((0, 0), 1 + 2 / 2, 0),
        ((0, 1), 2, 0),
        ((1, 0), 4 + 8 / 2, 0.25),
        ((1, 1), 8, 0.5),
        ((2, 0), 16 + 32 / 2, 0.25),
        ((2, 1), 32, 0.5),
    }
    assert hookrl.train(policy, logged(), 1).compile_seconds == 0


def test_every_row_of_a_long_dataset_is_stored_once():
    rows, policy = 4096 + 7, make(algorithm="bc")
    obs = np.arange(2.0 * rows).reshape(rows, 2)
    hookrl.train(policy, {"obs": obs, "actions": np.zeros(rows, int)}, 0)
    times = tf.range(rows, dtype=tf.int64)
    close(store_of(policy).rows(times, 0 * times).column("obs"), obs)


def test_the_loss_of_bc_and_what_each_algorithm_refuses():
    policy = make({"execution": "eager"}, [constant_outputs([0, np.log(3)])], algorithm="bc")
    stats = policy.learn_on_batch({"obs": np.zeros((2, 2)), "actions": [0, 1]})["learner_stats"]
    close(stats["loss"], -(np.log(1 / 4) + np.log(3 / 4)) / 2)
    with pytest.raises(HookRLError, match="bc learns from logged steps"):
        hookrl.train(policy, Counter(), 1)
    with pytest.raises(HookRLError, match="reinforce learns from its own latest steps"):
        hookrl.train(make(algorithm="reinforce"), logged(), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        ("sac", {"lr": 3e-3, "initial_alpha": 0.1, "extensions.cql.coef": 0.1}),
        ("td3", {}),
        ("dqn", {"model.use_lstm": True, "model.max_seq_len": 4}),
    ],
)
@without_updates
def test_offline_with_cql_and_then_online(algorithm, config):
    env = Follow(spaces.Discrete(2) if algorithm == "dqn" else spaces.Box(2, 10, (1,)))
    policy = make({"lr": 2e-3, "gamma": 0.5, **config}, ["cql"], algorithm=algorithm, env=env)
    random = make({"exploration_config.type": "Random"}, algorithm="reinforce", env=env)
    hookrl.train(policy, hookrl.collect(random, env, 100, explore=True), 1500)
    assert hookrl.evaluate(policy, env, 10).mean_return > 3  # The data earns 2, and the best 4.
    assert hookrl.train(policy, env, 4).metrics[-1]["episodes"] == 1


def test_collect_records_whole_episodes_with_their_true_last_observations():
    policy = make({"execution": "eager"}, env=Counter())
    with pytest.warns(RuntimeWarning, match="was cut"):
        data = hookrl.collect(policy, env := Counter(), 3, max_episode_steps=4)
    assert data["obs"].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], *([2, t] for t in range(4))]
    assert (data["new_obs"] - data["obs"]).tolist() == [[0, 1]] * 8
    assert data["rewards"].tolist() == [1, 2, 3, 1, 1, 2, 3, 4]
    assert data["actions"].tolist() == env.actions and policy.global_timestep == 0
    ends = [np.flatnonzero(data[name]).tolist() for name in ("terminateds", "truncateds")]
    assert ends == [[2], [3, 7]]


@pytest.mark.parametrize("name", ["data.npz", "nested/my data"])
@pytest.mark.parametrize(
    "space",
    [spaces.MultiDiscrete([2, 3]), spaces.Tuple([spaces.Discrete(2), spaces.Box(2, 10, (1,))])],
)
def test_files_hold_nested_columns_and_masks(name, space, tmp_path):
    env, hooks = Follow(space), ["action_mask"] * isinstance(space, spaces.MultiDiscrete)
    policy = make({"execution": "eager"}, hooks, algorithm="bc", env=env)
    data = hookrl.collect(policy, env, 2, out=tmp_path / name, explore=True)
    opened = open_dataset(tmp_path / name)
    assert (opened.observation_space, opened.action_space) == (env.observation_space, space)
    assert ("new_action_mask" in opened.columns) == bool(hooks)
    from_memory, from_file = (dataset_columns(policy, x) for x in (open_dataset(data), opened))
    tree.map_structure(np.testing.assert_array_equal, from_memory, from_file)
    with pytest.raises(HookRLError, match="exists already"):
        hookrl.collect(policy, env, 1, out=tmp_path / name)


def test_a_stored_dataset_keeps_opening_and_a_later_format_is_refused(tmp_path):
    dataset = open_dataset(ROOT / "tests/stored/dataset_1.npz")
    assert dataset.env == {"id": "CartPole-v1", "keywords": {}}
    assert dataset.action_space == spaces.Discrete(2) and dataset.columns["terminateds"].sum() == 2
    assert dataset.columns["rewards"].sum() == len(dataset.columns["obs"])
    np.savez(tmp_path / "later.npz", **{"hookrl.json": json.dumps({"format_version": 3})})
    with pytest.raises(HookRLError, match="format version 3"):
        open_dataset(tmp_path / "later.npz")


def test_a_missing_minari_gives_the_install_command(dqn, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(HookRLError, match=r"hookrl\[minari\]"):
        hookrl.collect(dqn, Counter(), 1, out=tmp_path / "data")


@pytest.mark.filterwarnings("default:Without ENV")
@pytest.mark.slow
def test_a_run_on_a_dataset_resumes_exactly(tmp_path, capsys):
    np.savez(file := tmp_path / "data.npz", **logged())
    settings = ["--set=observation_filter=MeanStdFilter", "--seed=0", f"--dataset={file}"]
    for name, steps in (("whole", 40), ("cut", 15)):
        assert (
            main(["train", "dqn", f"--steps={steps}", f"--out={tmp_path / name}", *settings]) == 0
        )
    assert "the spaces are taken to be Box(-inf, inf, (2,)" in capsys.readouterr().err
    with pytest.raises(HookRLError, match="trained on another dataset"):
        hookrl.resume(tmp_path / "cut", 40, env=with_row("rewards", 0, 9))
    assert main(["resume", str(tmp_path / "cut"), "--steps=40"]) == 0
    assert_same_weights(hookrl.load(tmp_path / "whole"), hookrl.load(tmp_path / "cut"))


@pytest.mark.slow
def test_bc_and_cql_reach_the_recorded_policys_return(tmp_path, capsys, monkeypatch):
    def run(command):
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    run("train ppo CartPole-v1 --seed 0 --out teacher")
    recorded = run("collect teacher --episodes 20 --explore --out minari/cartpole-v0")
    dataset = minari.load_dataset("cartpole-v0")
    assert np.mean([episode.rewards.sum() for episode in dataset]) == recorded["mean_return"] > 400
    assert dataset.recover_environment().spec.id == gym.spec("CartPole-v1").id
    for name, hook in (("bc", ""), ("dqn", "--hook cql")):
        run(f"train {name} {hook} --dataset cartpole-v0 --steps 20000 --seed 0 --out {name}")
        assert run(f"eval {name} --episodes 20")["mean_return"] >= 0.9 * recorded["mean_return"]
    assert hookrl.train(hookrl.load("bc"), dataset, 3).steps == 3
