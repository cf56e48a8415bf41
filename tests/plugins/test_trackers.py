"""MLflow with a local store, and Weights & Biases offline. conftest.py turns telemetry off."""

import gc
import json
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest

import hookrl
from hookrl._cli.main import main
from hookrl.plugins.trackers import WandB
from support import AT_ONCE, EAGER, assert_same_weights, make, plugin, told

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
    rows += hookrl.resume("run", 6, hooks=[adding(), "mlflow"], config={"lr": 0.5}).metrics
    with told(r"logged to mlflow with .*store\.db.*--hook mlflow"):
        theirs = shutil.copytree("run", "theirs")
        assert hookrl.resume(theirs, 8, hooks=[adding()]).steps == 2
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
    other = hookrl.load("run", ["mlflow"])
    broken.warm_start(other)  # Neither of these may bring the other's run along.
    broken.set_weights(other.get_weights())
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
    monkeypatch.setattr(sys, "argv", ["hookrl", "--env-kwargs", "api_key=planted"])
    runs, real = [], wandb.init

    def init(**keywords):
        run = real(**keywords)
        runs.append((run.id, run.project, run.config["model.fcnet_hiddens"], run.offline))
        return run

    monkeypatch.setattr(wandb, "init", init)
    policy, copy, named = (policy_with("wandb", {"project": "mine"}, adding()) for _ in range(3))
    long_id = "a-run-whose-id-has-more-than-32-characters"
    try:
        rows = [hookrl.train(policy, CARTPOLE, 4, **SETTINGS).metrics for _ in range(2)]
        copy.set_weights(policy.get_weights())
        hookrl.train(copy, CARTPOLE, 2)
        with monkeypatch.context() as patch:
            patch.setenv("WANDB_RUN_ID", long_id)
            hookrl.train(named, CARTPOLE, 2)
        hookrl.train(named, CARTPOLE, 2)
    finally:
        wandb.teardown()
    assert runs[:2] == [(runs[0][0], "mine", [8], True)] * 2
    assert runs[2][0] not in (runs[0][0], long_id) and runs[3][0] == runs[4][0] == long_id
    written = b"".join(path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert b"my (own)" in written and b"planted" not in written
    for row in rows[0] + rows[1]:
        assert json.dumps(row["loss"]).encode() in written


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_only_training_needs_the_package(name, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, name, None)
    policy_with(name, {}).save(tmp_path)
    with pytest.raises(hookrl.HookRLError, match=rf"pip install 'hookrl\[{name}\]'"):
        hookrl.train(hookrl.load(tmp_path, [name]), CARTPOLE, 2)


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_saved_policy_logs_nowhere_unless_its_tracker_is_named_again(name, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, name, None)  # Any use of it would fail.
    policy = policy_with(name, {"run_name": "theirs"})
    policy.save(tmp_path)
    loaded = hookrl.load(tmp_path)
    assert_same_weights(loaded, policy)
    assert hookrl.train(loaded, CARTPOLE, 2).steps == 2 and not loaded.config.extensions


@pytest.mark.slow
def test_mlflows_own_variables_choose_the_experiment_and_the_run(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    client = mlflow.MlflowClient()

    def runs_after(keys, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"MLFLOW_{name}", value)
            hookrl.train(policy_with("mlflow", keys), CARTPOLE, 1)
        found = {x.name: client.search_runs([x.experiment_id]) for x in client.search_experiments()}
        return {name: len(runs) for name, runs in found.items() if runs}

    assert runs_after({}, EXPERIMENT_NAME="mine") == {"mine": 1}
    number = client.get_experiment_by_name("mine").experiment_id
    assert runs_after({}, EXPERIMENT_ID=number) == {"mine": 2}
    assert runs_after({"experiment": "key"}, EXPERIMENT_NAME="mine") == {"mine": 2, "key": 1}
    made = client.create_run(number).info.run_id
    assert runs_after({}, RUN_ID=made) == {"mine": 3, "key": 1}
    assert client.get_run(made).data.params["lr"] == "0.001"
    with pytest.raises(hookrl.HookRLError, match="Unset one"):
        runs_after({}, EXPERIMENT_NAME="key", EXPERIMENT_ID=number)


@pytest.mark.slow
def test_seeds_that_start_together_share_a_new_store(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    flags = ["--set", "execution=eager", "--steps", "2", "--seeds", "0-1", "--hook", "mlflow"]
    flags += ["--set", "extensions.mlflow.tracking_uri=sqlite:///new.db"]
    assert main(["train", "simple_q", CARTPOLE, *flags]) == 0
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/new.db")
    runs = client.search_runs([client.get_experiment_by_name("hookrl").experiment_id])
    assert sorted((x.data.params["seed"], x.info.status) for x in runs) == [
        ("0", "FINISHED"),
        ("1", "FINISHED"),
    ]


def test_a_resumed_run_goes_on_without_its_tracker_and_can_get_one_again(monkeypatch, tmp_path):
    started = []
    monkeypatch.setattr(WandB, "start", lambda *given: started.append(given[2]) or "id")
    monkeypatch.setattr(WandB, "log", lambda *given: None)
    monkeypatch.setattr(WandB, "closer", lambda self: bool)
    monkeypatch.setitem(sys.modules, "wandb", sys)
    hookrl.train(policy_with("wandb", {}), CARTPOLE, 2, out=tmp_path, **SETTINGS)
    hookrl.resume(tmp_path, 4, hooks=["wandb"])
    with told("logged to wandb"):
        assert hookrl.resume(tmp_path, 6).steps == 2
    assert started == [None, "id"]
    assert hookrl.resume(tmp_path, 8, hooks=["wandb"]).steps == 2 and len(started) == 3
