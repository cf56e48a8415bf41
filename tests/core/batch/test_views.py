import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import HookRLError, ViewRequirement, hookimpl
from support import AT_ONCE, Spy, close, make, plugin
from support.envs import Counter


class Viewer:
    """Notes what acting saw, so that learning can compare it with what it sees."""

    names = ("frames", "prev_actions", "old_rewards", "clock", "prev_clock")

    @hookimpl
    def setup(self, policy):
        policy.add_info_column("clock")
        policy.add_view("frames", "obs", "-2:0")
        policy.add_view("old_rewards", "rewards", [-3, -1])
        policy.add_view("prev_clock", "clock", -1)
        policy.add_view("unread", "obs", -50)

    @hookimpl
    def extra_action_out_fn(self, input_dict):
        return {f"saw_{name}": input_dict[name] for name in self.names}

    @hookimpl
    def stats_fn(self, train_batch):
        gaps = [train_batch[name] - train_batch[f"saw_{name}"] for name in self.names]
        return {"gap": sum(tf.reduce_sum(tf.abs(tf.cast(gap, tf.float32))) for gap in gaps)}


@pytest.mark.parametrize("mode", ["fused", "stepwise", "eager"])
@pytest.mark.slow
def test_acting_and_learning_see_the_same_views(mode):
    spy = Spy(32, obs=[2], clock=[], new_clock=[], prev_clock=[])
    config = {**AT_ONCE, "execution": mode, "num_envs": 2, "rollout_fragment_length": 5}
    policy = make(config, [Viewer(), spy], env=Counter())
    assert hookrl.train(policy, Counter, 20).metrics[-1]["gap"] == 0
    t = spy["obs"][:, 1]
    close([spy["clock"], spy["new_clock"]], [t + 0.5, t + 1.5])
    close(spy["prev_clock"], np.where(t > 0, t - 0.5, 0))


def test_views_travel_in_the_state_of_single_actions():
    policy = make(hooks=[Viewer()], env=Counter())
    state, actions = None, []
    for t in range(4):
        action, state, extra = policy.compute_single_action(
            [9, t], state, prev_reward=10 * t, info={"clock": t}
        )
        actions.append(action)
    close(extra["saw_frames"], [[9, 1], [9, 2], [9, 3]])
    close([*extra["saw_old_rewards"], extra["saw_prev_actions"]], [10, 30, actions[2]])
    extra = policy.compute_single_action([9, 0], prev_action=1, info={"clock": 0})[2]
    close([*extra["saw_frames"][0], extra["saw_prev_actions"]], [0, 0, 1])
    with pytest.raises(HookRLError, match=r"reads info\['clock'\]"):
        policy.compute_single_action([9, 0])


def test_only_columns_that_are_read_are_kept():
    always = {"rewards", "terminateds", "truncateds", "eps_id", "t", "num_grad_updates"}
    assert set(make().view_requirements) == always | {"obs", "new_obs", "actions"}
    assert set(make(algorithm="reinforce").view_requirements) == always | {"obs", "actions"}
    requirements = make(hooks=[Viewer()]).view_requirements
    assert requirements["frames"] == ViewRequirement("obs", "-2:0") and "unread" not in requirements


def test_postprocess_trajectory_takes_one_episode():
    def postprocess_trajectory(sample_batch):
        assert sample_batch["rewards"].shape.rank == 2
        return sample_batch.replace(left=tf.cumsum(sample_batch["rewards"], 0, reverse=True))

    def reads(train_batch):
        return {"x": train_batch.mean(train_batch["left"] + train_batch["prev_rewards"])}

    policy = make(hooks=[plugin(postprocess_trajectory=postprocess_trajectory, stats_fn=reads)])
    obs = np.zeros((3, 2))
    episode = {"obs": obs, "new_obs": obs, "actions": [0, 1, 0], "rewards": [1, 2, 4]}
    episode["terminateds"] = [False, False, True]
    with pytest.raises(HookRLError, match=r"no column 'left'.*postprocess_trajectory"):
        policy.learn_on_batch(episode)
    batch = policy.postprocess_trajectory(episode)
    close([batch["left"], batch["prev_rewards"]], [[7, 6, 4], [0, 1, 2]])
    close(policy.learn_on_batch(batch)["learner_stats"]["x"], 20 / 3)


def test_a_missing_info_key_is_named():
    hooks = [plugin(setup=lambda policy: policy.add_info_column("cost"))]
    with pytest.raises(HookRLError, match=r"info\['cost'\], which the environment's reset"):
        hookrl.train(make(hooks=hooks, env=Counter()), Counter(), 1)
