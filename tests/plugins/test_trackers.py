"""MLflow with a local store, and Weights & Biases offline. conftest.py turns telemetry off."""

import gc
import json
import sys

import gymnasium as gym
import numpy as np
import pytest

import hookrl
from support import AT_ONCE, EAGER, make, plugin

CARTPOLE = "CartPole-v1"
SETTINGS = {"report_every": 2, "eval_every": 0}


def policy_with(tracker, keys, *hooks):
    config = {**EAGER, **AT_ONCE, "extensions": {tracker: keys}}
    return make(config, [*hooks, tracker], env=gym.make(CARTPOLE))


def adding():
    return plugin(on_train_result=lambda result: {"my (own)": np.float32(result["timestep"] / 2)})


@pytest.mark.slow
def test_mlflow_gets_the_config_and_each_report_and_a_resumed_run_goes_on_there(
    tmp_path, monkeypatch
):
    import mlflow

    monkeypatch.chdir(tmp_path)
    keys = {"tracking_uri": f"sqlite:///{tmp_path}/store.db", "run_name": "first"}
    rows = hookrl.train(
        policy_with("mlflow", keys, adding()), CARTPOLE, 4, out="run", **SETTINGS
    ).metrics
    rows += hookrl.resume("run", 6, hooks=[adding()], config={"lr": 0.5}).metrics
    client = mlflow.MlflowClient(keys["tracking_uri"])
    experiments = [client.get_experiment_by_name("hookrl").experiment_id]
    (run,) = client.search_runs(experiments)
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert (run.data.params["lr"], run.data.tags["lr"]) == ("0.001", "0.5")

    def history(name):
        return sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, name))

    assert history("loss") == [(row["timestep"], row["loss"]) for row in rows]
    assert history("my _own_") == [(2, 1), (4, 2), (6, 3)]

    broken = policy_with("mlflow", keys, plugin(on_train_result=lambda: 1 / 0))
    broken.warm_start(hookrl.load("run"))  # That must not bring the other's run along.
    with pytest.raises(ZeroDivisionError):
        hookrl.train(broken, CARTPOLE, 2)
    del broken
    gc.collect()
    assert sorted(x.info.status for x in client.search_runs(experiments)) == ["FAILED", "FINISHED"]

    elsewhere = {"extensions.mlflow.tracking_uri": f"sqlite:///{tmp_path}/other.db"}
    hookrl.train(hookrl.load("run", config=elsewhere), CARTPOLE, 2)
    assert len(mlflow.MlflowClient(*elsewhere.values()).search_runs(experiments)) == 1


@pytest.mark.slow
def test_wandb_gets_the_config_and_each_report(tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    runs, real = [], wandb.init

    def init(**keywords):
        run = real(**keywords)
        runs.append((run.id, run.project, run.config["model.fcnet_hiddens"], run.offline))
        return run

    monkeypatch.setattr(wandb, "init", init)
    policy = policy_with("wandb", {"project": "mine"}, adding())
    try:
        rows = [hookrl.train(policy, CARTPOLE, 4, **SETTINGS).metrics for _ in range(2)]
    finally:
        wandb.teardown()
    assert runs == [(runs[0][0], "mine", [8], True)] * 2
    written = b"".join(path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert b"my (own)" in written
    for row in rows[0] + rows[1]:
        assert json.dumps(row["loss"]).encode() in written


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_only_training_needs_the_package(name, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, name, None)
    policy_with(name, {}).save(tmp_path)
    with pytest.raises(hookrl.HookRLError, match=rf"pip install 'hookrl\[{name}\]'"):
        hookrl.train(hookrl.load(tmp_path), CARTPOLE, 2)
