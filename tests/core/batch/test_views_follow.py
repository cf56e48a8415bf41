"""A view shows its column as the hooks and the reward filter leave it."""

import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import HookRLError
from support import AT_ONCE, EAGER, Seen, close, make, plugin, slow
from support.envs import Counter

# The step t of an episode of four has the reward t + 1.
ENV = Counter((4,))
SHIFTS = [-1, 0, 1, 2]
VIEW = plugin("View", setup=lambda policy: policy.add_view("around", "rewards", SHIFTS))


def expected(t, reward_at):
    times = np.asarray(t)[:, None] + SHIFTS
    return np.where((times >= 0) & (times < 4), reward_at(times), 0)


def seen_by_learning(hooks, config=None, names=("around", "t", "rewards")):
    seen = Seen(*names)
    config = {**AT_ONCE, **EAGER, "rollout_fragment_length": 12, **(config or {})}
    policy = make(config, [seen, VIEW, *hooks], env=ENV)
    hookrl.train(policy, Counter((4,)), 12)
    assert len(set(seen.batches[-1]["t"])) == 4
    return seen.batches[-1]


def bonus(hook, label="Bonus", wrapper=False):
    """It depends on the step's other columns, so the view has to come from those steps."""

    def add(batch):
        batch["rewards"] += 100.0 * batch["new_obs"][..., 1]

    def around(train_batch):
        add(train_batch)
        return (yield)

    def on_fragment(sample_batch):
        add(sample_batch)

    def on_rows(train_batch):
        add(train_batch)

    function = on_fragment if hook == "postprocess_trajectory" else on_rows
    return plugin(label, wrapper, **{hook: around if wrapper else function})


@pytest.mark.parametrize("hook", ["postprocess_trajectory", "relabel", "prepare_batch"])
@pytest.mark.parametrize(
    "config", [{}, {"n_step": 2}, *[slow({"execution": x}) for x in ("fused", "stepwise")]]
)
def test_each_step_of_a_view_has_its_own_bonus(hook, config):
    batch = seen_by_learning([bonus(hook)], config)
    close(batch["around"], expected(batch["t"], lambda t: 101 * (t + 1)))


def test_the_changes_of_all_hooks_add_up_in_their_order():
    def prepare_batch(train_batch):
        train_batch["rewards"] *= 2

    hooks = [plugin(prepare_batch=prepare_batch), bonus("prepare_batch"), bonus("relabel", "First")]
    batch = seen_by_learning(hooks)
    close(batch["around"], expected(batch["t"], lambda t: 402 * (t + 1)))


def test_a_view_is_clipped():
    batch, reward_at = seen_by_learning([], {"clip_rewards": True, "gamma": 0}), np.ones_like
    close(batch["around"], expected(batch["t"], reward_at))


def test_a_view_has_the_bonus_of_rnd():
    """The bonus is relative to the mean novelty of a batch, which differs a little by shift."""
    batch = seen_by_learning(["rnd"], {"train_batch_size": 256}, ("around", "t", "rewards", "obs"))
    by_step = dict(zip(map(tuple, batch["obs"]), batch["rewards"], strict=True))
    following = [by_step.get((episode, t + 1), np.nan) for episode, t in batch["obs"]]
    known = ~np.isnan(following)
    assert known.any() and (batch["rewards"] > batch["t"] + 1).all()
    close(batch["around"][:, 1], batch["rewards"])
    close(batch["around"][known, 2], np.array(following)[known], atol=0.02)


def test_a_later_hook_sees_the_change_in_a_fragment_and_in_the_one_before():
    def postprocess_trajectory(sample_batch):
        sample_batch["before"] = sample_batch["around"][..., 0]

    hooks = [plugin(postprocess_trajectory=postprocess_trajectory), bonus("postprocess_trajectory")]
    batch = seen_by_learning(hooks, {"rollout_fragment_length": 3}, ("before", "t"))
    close(batch["before"], 101 * batch["t"])


def test_a_view_that_acting_reads_stays_what_acting_saw():
    hook = plugin(extra_action_out_fn=lambda input_dict: {"saw": input_dict["prev_rewards"]})
    names = ("saw", "prev_rewards", "t")
    batch = seen_by_learning([hook, bonus("prepare_batch")], {"clip_rewards": True}, names)
    close([batch["saw"], batch["prev_rewards"]], [batch["t"]] * 2)


def test_views_of_other_columns_follow_too():
    def relabel(train_batch):
        train_batch["actions"] = train_batch["t"] % 2

    batch = seen_by_learning([plugin(relabel=relabel)], names=("prev_actions", "t"))
    close(batch["prev_actions"], batch["t"] == 2)


def learn_on_an_episode(hook):
    seen, obs = Seen("around"), np.stack([np.zeros(5), np.arange(5)], 1)
    policy = make(EAGER, [seen, VIEW, hook], env=ENV)
    episode = {"obs": obs[:-1], "new_obs": obs[1:], "actions": [0] * 4, "rewards": [1, 2, 3, 4]}
    policy.learn_on_batch(policy.postprocess_trajectory({**episode, "terminateds": [0, 0, 0, 1]}))
    return seen.batches[-1]["around"]


def test_views_follow_in_a_users_batch_or_are_refused():
    def prepare_batch(train_batch):
        train_batch["rewards"] += tf.constant(100.0)

    around = learn_on_an_episode(plugin(prepare_batch=prepare_batch))
    close(around, expected(range(4), lambda t: t + 101))
    around = learn_on_an_episode(bonus("postprocess_trajectory"))
    close(around, expected(range(4), lambda t: 101 * (t + 1)))
    with pytest.raises(HookRLError, match="its view 'around' cannot follow"):
        learn_on_an_episode(bonus("prepare_batch"))


def test_a_view_that_cannot_follow_a_wrapper_is_refused_only_if_it_is_read():
    wrapper = bonus("prepare_batch", wrapper=True)
    with pytest.raises(HookRLError, match=r"Bonus\.prepare_batch changes 'rewards'.*'around'"):
        make(EAGER, [Seen("around"), VIEW, wrapper], env=ENV)
    batch = seen_by_learning([wrapper], names=("rewards", "t"))
    close(batch["rewards"], 101 * (batch["t"] + 1))
