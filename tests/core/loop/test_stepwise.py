"""Stepwise execution gives what the fused loop does, with one small call a step."""

import collections

import gymnasium as gym
import pytest
import tensorflow as tf

import hookrl
from hookrl.core.loop import backlog
from hookrl.core.xla.compiling import DirectCall
from support import assert_same_weights, make, plugin

PPO = {"num_envs": 3, "rollout_fragment_length": 10, "observation_filter": "MeanStdFilter"}
DQN = {
    "rollout_fragment_length": 7,
    "num_steps_sampled_before_learning_starts": 20,
    "replay_buffer_config.prioritized_replay": True,
    "n_step": 3,
}


def trained(algorithm, config, execution, steps):
    episodes = []
    hooks = [plugin(on_episode_end=lambda episode: episodes.append(episode))]
    config = {**config, "execution": execution}
    policy = make(config, hooks, algorithm=algorithm, env=gym.make("CartPole-v1"))
    for each in steps:
        hookrl.train(policy, "CartPole-v1", each, report_every=each)
    return policy, episodes


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "config"), [("ppo", PPO), ("simple_q", DQN)])
def test_steps_that_wait_in_parts_give_the_fused_result(algorithm, config, monkeypatch):
    monkeypatch.setattr(backlog, "_MOST_STEPS", 4)
    expected, its_episodes = trained(algorithm, config, "fused", [150])
    policy, episodes = trained(algorithm, config, "stepwise", [33, 117])
    assert_same_weights(policy, expected, atol=1e-5)
    assert episodes == its_episodes and len(episodes) > 2


def test_there_is_one_call_a_step_which_touches_neither_replay_nor_the_optimizer(monkeypatch):
    def counted(call, real=DirectCall.values):
        calls[call] += 1
        return real(call)

    calls = collections.Counter()
    monkeypatch.setattr(DirectCall, "values", counted)
    config = {"rollout_fragment_length": 10, "num_steps_sampled_before_learning_starts": 0}
    policy, _ = trained("simple_q", config, "stepwise", [50])
    (step, steps), (learn, fragments) = calls.most_common()
    # The first action of a fragment needs a call of its own, and one call compiled the learner.
    assert (steps, fragments, policy.num_grad_updates) == (50 + 5, 5 + 1, 5)

    def sizes(call):
        handles = [x for x in call._compiled.run.graph.captured_inputs if x.dtype == tf.resource]
        shapes = [each._handle_data.shape_and_type[0].shape for each in handles]
        return [tf.TensorShape(shape).num_elements() for shape in shapes]

    assert max(sizes(step)) < 10_000 < max(sizes(learn))
    assert sizes(step).count(4 * 8) == 1 and sizes(learn).count(4 * 8) == 4
