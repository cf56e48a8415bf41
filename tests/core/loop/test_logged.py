"""Logs beside an environment: demonstrations, and the dataset that a policy has trained on."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf

import hookrl
import support
from hookrl._cli.main import main
from support import (
    AT_ONCE,
    EAGER,
    MODES,
    RAW,
    Seen,
    assert_same_weights,
    close,
    plugin,
    refused,
    slow,
)
from support.agent_envs import Drifters, policy_for, team_weights
from support.envs import Counter
from support.inside import session_of

make = functools.partial(support.make, obs=Counter.observation_space)

# Observations are negative, as those of `Counter` never are.
LOGS = {
    "obs": -np.float32([[1, 1], [1, 2], [1, 3], [1, 4]]),
    "new_obs": -np.float32([[1, 2], [1, 3], [1, 4], [1, 5]]),
    "actions": np.array([1, 0, 1, 0]),
    "rewards": np.float32([10, 20, 30, 40]),
    "terminateds": np.array([0, 0, 0, 1]),
}
CONFIG = {**AT_ONCE, "train_batch_size": 8, "gamma": 0.5}


def watcher(*names):
    return (seen := Seen(*names)), seen.batches


@pytest.mark.parametrize("mode", [*map(slow, MODES[:2]), "eager"])
def test_each_batch_ends_with_its_share_of_finished_demonstrations(mode):
    hook, batches = watcher("obs", "rewards", "discounts", "from_dataset", "n_steps")
    keys = {"n_step": 3, "dataset_n_step": 2, "demonstration_fraction": 0.25, "execution": mode}
    hookrl.train(make(CONFIG | keys, [hook]), Counter, 12, demonstrations=LOGS)
    for batch in batches:
        assert batch["from_dataset"].tolist() == [False] * 6 + [True] * 2
        assert ((batch["obs"][:, 0] < 0) == batch["from_dataset"]).all()
        places = (-1 - batch["obs"][6:, 1]).astype(int)
        close(batch["rewards"][6:], np.array([10 + 10, 20 + 15, 30 + 20, 40])[places])
        close(batch["discounts"][6:], np.array([0.25, 0.25, 0, 0])[places])
    assert len(batches) == 12 and max(x["n_steps"][:6].max() for x in batches) == 3


def test_a_policy_keeps_its_logs_until_it_is_told_to_drop_them():
    hook, batches = watcher("from_dataset")
    policy = make(CONFIG | EAGER, [hook])
    for env, more in (
        (LOGS, {}),
        (Counter, {}),
        (Counter, {}),
        (Counter, {"demonstrations": False}),
    ):
        hookrl.train(policy, env, 1, **more)
    assert [int(batch["from_dataset"].sum()) for batch in batches] == [8, 4, 4, 0]


def test_each_source_gets_the_priorities_of_its_own_rows():
    def loss(model, train_batch, outputs, policy):
        outputs["td_error"] = train_batch["rewards"] / 100
        return train_batch.mean(
            train_batch["weights"] * policy.distribution(train_batch).inputs[:, 0]
        )

    buffer = {"prioritized_replay": True, "prioritized_replay_alpha": 1.0}
    policy = make(CONFIG | EAGER | RAW | {"replay_buffer_config": buffer}, [plugin(loss=loss)])
    hookrl.train(policy, lambda: Counter((3,)), 12, demonstrations=LOGS)
    group = session_of(policy).groups["main"]
    logged, own = (
        x.source.variables["tree/0"].numpy()[0] for x in (group.logs.experience, group.experience)
    )
    close(logged[:4], [0.1, 0.2, 0.3, 0.4], 1e-4)
    close(own[:6], [0.01, 0.02, 0.03] * 2, 1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"replay_buffer_config.prioritized_replay": True},
        {"model.use_lstm": True, "model.max_seq_len": 2, "n_step": 3, "dataset_n_step": 1},
    ],
)
@pytest.mark.slow
def test_a_resumed_run_has_its_own_copy_of_them(keys, tmp_path):
    whole, half = make(CONFIG | keys), make(CONFIG | keys)
    more = {"demonstrations": LOGS, "eval_every": 0}
    hookrl.train(whole, lambda: Counter((50,)), 20, **more)
    hookrl.train(half, lambda: Counter((50,)), 10, out=tmp_path, **more)
    resumed = hookrl.resume(tmp_path, 20, env=lambda: Counter((50,)), change_env=True).policy
    assert_same_weights(resumed, whole)
    assert len(list(tmp_path.glob("dataset-*.npz"))) == 1


def test_the_rows_of_other_agents_stay_beside_their_own():
    def stats_fn(policy, train_batch):
        for rows in train_batch.other_agents.values():
            is_same = rows["from_dataset"] == train_batch["from_dataset"]
            policy.check(
                is_same & (rows["obs"][:, 3] == train_batch["obs"][:, 3]) | ~rows["valid"], "Apart."
            )
        return {"logged": train_batch.mean(tf.cast(train_batch["from_dataset"], tf.float32))}

    keys = CONFIG | EAGER | {"demonstration_fraction": 0.25}
    policy = policy_for(Drifters, config=keys, hooks=[plugin(stats_fn=stats_fn)])
    logs, before = hookrl.collect(policy, Drifters, 5, explore=True), team_weights(policy)
    assert hookrl.train(policy, Drifters, 4, demonstrations=logs).metrics[-1]["logged"] == 0.25
    assert any((x != before[name]).any() for name, x in team_weights(policy).items())


def test_what_cannot_use_them_is_refused():
    with refused("ppo learns from its own latest steps.*gail"):
        hookrl.train(make(EAGER, algorithm="ppo"), Counter, 1, demonstrations=LOGS)
    with refused("demonstrations go beside an environment"):
        hookrl.train(make(EAGER), LOGS, 1, demonstrations=LOGS)
    with refused("demonstration_fraction is 0"):
        hookrl.train(make(EAGER | {"demonstration_fraction": 0}), Counter, 1, demonstrations=LOGS)


def test_the_command_takes_a_table_with_words(tmp_path, capsys):
    table = tmp_path / "expert.csv"
    table.write_text("a,b,c,d,move,reward,done\n0,0,0,0,left,1,0\n0,0,0,1,RIGHT,1,1\n")
    flags = ["--column=obs=a,b,c,d", "--column=actions=move", "--categories=move=left,right"]
    flags += [f"--set={key}={x}" for key, x in (AT_ONCE | EAGER).items()]
    command = ["train", "dqn", "CartPole-v1", "--steps=2", "--json", "--eval-every=0", *flags]
    assert main([*command, f"--demonstrations={table}", f"--out={tmp_path / 'run'}"]) == 0
    assert json.loads(capsys.readouterr().out)["num_grad_updates"] > 0
    (file,) = tmp_path.glob("run/dataset-*.npz")
    assert np.load(file)["groups/main/tables/steps"]["actions"].tolist() == [0, 1]
