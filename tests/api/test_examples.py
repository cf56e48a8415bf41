import re

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import get_policy, hookimpl
from support import ROOT


def test_the_readme_example(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, {})
    output = capsys.readouterr().out
    assert "execution: fused" in output and "50,000/50,000 steps" in output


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
