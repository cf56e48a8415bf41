import re
import runpy
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import get_policy, hookimpl
from support import EAGER, ROOT, close, make
from support.distributions import install
from support.envs import Bandit


@pytest.mark.slow
def test_train_evaluate_act_save_and_load_with_a_hook(tmp_path):
    class ShrinkQ:
        @hookimpl
        def extra_loss(self, outputs):
            return 1e-3 * tf.reduce_mean(tf.square(outputs["q_values"]))

    env = gym.make("CartPole-v1")
    SimpleQ = get_policy("simple_q")
    config = {"lr": 1e-3, "seed": 0}
    policy = SimpleQ(env.observation_space, env.action_space, config, hooks=[ShrinkQ()])
    hookrl.train(policy, "CartPole-v1", steps=50_000)
    score = hookrl.evaluate(policy, "CartPole-v1", episodes=20).mean_return
    assert score > 60  # Random actions last about 22 steps.
    action, state, extra = policy.compute_single_action(env.reset()[0], explore=False)
    assert (action, state) == (extra["q_values"].argmax(), [])
    policy.save(tmp_path / "cartpole")
    policy = hookrl.load(tmp_path / "cartpole", hooks=[ShrinkQ()])
    assert hookrl.evaluate(policy, "CartPole-v1", episodes=20).mean_return == score


# The two-step game has its test beside those of qmix.
SCRIPTS = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "two_step_game"]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_each_example_script(script, capsys):
    policy = runpy.run_path(str(script), run_name="__main__")["policy"]
    figure = float(capsys.readouterr().out.rpartition(":")[2])
    if script.stem == "custom_distribution":
        # Its run is too short to beat random actions, so this checks the density of what it drew.
        extra = policy.compute_single_action([1, 0, 0])[2]
        centre, log_scale = extra["action_dist_inputs"]
        distance = abs(extra["policy_actions"][0] - centre) / np.exp(log_scale)
        close(extra["action_logp"], -distance - log_scale - np.log(2))
    else:
        lowest = {"custom_stats": 0, "safety_shield": 100, "self_predictive": 0.9, "marwil": 60}
        assert figure > lowest.get(script.stem, 30)  # Random actions last 22 steps on CartPole.


@pytest.mark.slow
def test_qr_dqn_installs_and_learns_the_quantiles_of_a_return(tmp_path, monkeypatch):
    install(tmp_path / "site", shutil.copytree(ROOT / "examples/qr_dqn", tmp_path / "source"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    rng = np.random.default_rng(0)
    env = Bandit(gym.spaces.Discrete(1), lambda action: rng.uniform(0, 40))
    config = {"num_quantiles": 4, "lr_schedule": [[0, 0.05], [12_000, 0]], "train_batch_size": 128}
    policy = make(config, algorithm="qr_dqn", env=env)
    hookrl.train(policy, env, 12_000)
    close(np.ravel(policy.model(np.array([[0.5]]))["quantiles"]), [5, 15, 25, 35], atol=1)


@pytest.mark.slow
def test_the_inventory_example_goes_from_logs_to_a_server_that_beats_the_rule(tmp_path):
    command = [sys.executable, ROOT / "examples/inventory/run.py", tmp_path / "out"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert float(re.findall(r"the rule earns ([\d.]+)", printed)[0]) > 195
    assert float(re.findall(r"interval from (\S+)", printed)[0]) > 0
    assert "dropped_decisions" in (tmp_path / "out/shop/metrics.csv").read_text()


def test_marwils_returns_and_loss_by_hand():
    hookrl.register_policy("marwil", runpy.run_path(str(ROOT / "examples/marwil.py"))["MARWIL"])
    keys = {
        "gamma": 0.5,
        "beta": 2.0,
        "vf_coeff": 3.0,
        "moving_average_sqd_adv_norm_update_rate": 0.5,
    }
    policy = make({**EAGER, **keys}, algorithm="marwil")
    # So both actions are equally likely, and every value is 0.
    policy.model.set_weights([0 * each for each in policy.model.get_weights()])
    steps = {"obs": np.zeros((2, 2)), "new_obs": np.zeros((2, 2)), "actions": [0, 1]}
    batch = policy.postprocess_trajectory({**steps, "rewards": [1, 4], "terminateds": [0, 1]})
    close(batch["returns"], [3, 4])
    # c is 10, and the mean squared advantage 12.5.
    expected = np.log(2) * (np.exp(0.6) + np.exp(0.8)) / 2 + 3 * 12.5 / 2
    close(policy.learn_on_batch(batch)["learner_stats"]["loss"], expected)
    close(policy.tracked["squared_norm"], (100 + 12.5) / 2)
