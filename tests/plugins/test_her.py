"""Hindsight replay on a walk whose every position is different, so that goals name their steps."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from support import Seen, close, make, plugin, slow

ROWS, LENGTH, STEPS = 400, 5, 23
PLACE = spaces.Box(-1e3, 1e3, (1,))


class Walk(gym.Env):
    """Step t of episode e leads to 10·e + t + 1. The goal is −1, and pays 1 where it is met."""

    observation_space = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)
    action_space, episode = spaces.Discrete(2), -1

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal)[..., 0] * 1.0

    def observe(self):
        place = 10 * self.episode + self.t
        return {"achieved_goal": np.float32([place]), "desired_goal": np.float32([-1])}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 0.0, False, self.t == LENGTH, {}


class EndsAtGoal(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, desired_goal))  # One row at a time.

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


def replayed(env, config=None, hooks=(), **her):
    """The last batch of a run whose buffer has wrapped, and whose last episode is open."""
    frames = ("frames", "new_frames") if "model.framestack" in (config or {}) else ()
    seen = Seen("obs", "new_obs", "rewards", "discounts", *frames)
    config = {
        "execution": "eager",
        "gamma": 0.5,
        "train_batch_size": ROWS,
        "rollout_fragment_length": STEPS,
        "num_steps_sampled_before_learning_starts": 0,
        "replay_buffer_config.capacity": 11,
        "extensions": {"her": {"relabel_fraction": 1.0, **her}},
        **(config or {}),
    }
    hookrl.train(make(config, ["her", *hooks, seen], env=env, algorithm="dqn"), env, STEPS)
    batch = seen.batches[-1]
    for name in ("obs", "new_obs"):
        batch |= {f"{name}/{key}": column[:, 0] for key, column in batch[name].items()}
    return batch


# The 11 steps that are left start from these places.
STARTS = [22, 23, 24, 30, 31, 32, 33, 34, 40, 41, 42]
LAST = {2: 25, 3: 35, 4: 43}
GOALS = {
    "future": lambda start: range(start + 1, LAST[start // 10] + 1),
    "final": lambda start: [LAST[start // 10]],
    "episode": lambda start: range(max(start // 10 * 10 + 1, 23), LAST[start // 10] + 1),
}


@pytest.mark.parametrize("strategy", GOALS)
def test_goals_are_those_that_the_stored_episode_achieved(strategy):
    batch = replayed(Walk(), strategy=strategy)
    pairs = set(zip(batch["obs/achieved_goal"], batch["obs/desired_goal"], strict=True))
    assert pairs == {(start, goal) for start in STARTS for goal in GOALS[strategy](start)}
    close(batch["new_obs/desired_goal"], batch["obs/desired_goal"])
    close(batch["rewards"], batch["new_obs/achieved_goal"] == batch["obs/desired_goal"])


def test_only_a_share_of_the_steps_gets_another_goal():
    batch = replayed(Walk(), relabel_fraction=0.25)
    is_own = batch["obs/desired_goal"] == -1
    close(is_own.mean(), 0.75, atol=0.07)
    assert not batch["rewards"][is_own].any() and batch["rewards"].any()


@pytest.mark.parametrize("mode", ["eager", slow("fused"), slow("stepwise")])
@pytest.mark.parametrize("env", [Walk, EndsAtGoal])
def test_an_n_step_return_is_that_of_the_new_goal(env, mode):
    batch = replayed(env(), {"n_step": 3, "execution": mode})
    starts, goals = batch["obs/achieved_goal"], batch["obs/desired_goal"]
    steps = np.minimum(3, [LAST[start // 10] - start for start in starts])
    distances = goals - starts
    assert {1, 2, 3, 4} <= set(distances)
    ends = (distances <= steps) & (env is EndsAtGoal)
    steps = np.where(ends, distances, steps)
    close(batch["rewards"], np.where(distances <= steps, 0.5 ** (distances - 1), 0))
    close(batch["discounts"], np.where(ends, 0, 0.5**steps))
    close(batch["new_obs/achieved_goal"], starts + steps)
    close(batch["new_obs/desired_goal"], goals)


def test_every_stacked_frame_of_the_episode_gets_the_new_goal():
    batch = replayed(Walk(), {"model.framestack": 2})
    goals, is_first = batch["obs/desired_goal"], batch["obs/achieved_goal"] % 10 == 0
    close(batch["frames"]["desired_goal"][..., 0], np.transpose([goals * ~is_first, goals]))
    close(batch["new_frames"]["desired_goal"][..., 0], np.transpose([goals, goals]))


class Paid(Walk):
    """Each step takes an effort of `t`, and earns what `compute_reward` says."""

    def step(self, action):
        obs, _, *ends, _ = super().step(action)
        info = {"effort": self.t}
        return obs, self.compute_reward(obs["achieved_goal"], [-1], info), *ends, info


def paid(compute_reward, **more):
    members = {"compute_reward": compute_reward, **more}
    return type("Mine", (Paid,), {name: staticmethod(f) for name, f in members.items()})()


def not_implemented(*arguments):
    raise NotImplementedError


@pytest.mark.parametrize(
    "env",
    [
        paid(lambda achieved, goal, info: -math.dist(achieved, goal)),
        paid(lambda achieved, goal, info: -1 * abs(achieved[0] - goal[0])),
        paid(lambda achieved, goal, info: -abs(achieved - goal)),
        paid(lambda a, goal, info: -abs(a - goal)[..., 0], compute_terminated=not_implemented),
        paid(lambda a, goal, info: -abs(a - goal)[..., 0], compute_terminated=lambda *_: None),
    ],
)
def test_rules_for_one_pair_and_unwritten_ones_are_understood(env):
    batch = replayed(env)
    close(batch["rewards"], batch["new_obs/achieved_goal"] - batch["obs/desired_goal"])
    close(batch["discounts"], 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("read", [lambda x: x["effort"], lambda x: x.get("effort", 0)])
def test_a_reward_that_reads_info_is_right_or_refused(read):
    env = paid(lambda achieved, goal, info: float(achieved[0] == goal[0]) - read(info))
    with pytest.raises(HookRLError, match=r"extensions\.her\.info_keys"):
        replayed(env)
    batch = replayed(type(env)(), info_keys=["effort"])
    places = batch["new_obs/achieved_goal"]
    close(batch["rewards"], (places == batch["obs/desired_goal"]) - places % 10)


def test_a_reward_that_a_wrapper_changes_is_refused():
    with pytest.raises(HookRLError, match="earned 2, and compute_reward gives 0"):
        replayed(gym.wrappers.TransformReward(Walk(), lambda reward: reward + 2))


def test_a_threshold_that_only_rounding_crosses_is_no_mismatch():
    class Close(Walk):
        def compute_reward(self, achieved_goal, desired_goal, info):
            # The last step, which is a hair less than 44 from its goal, has earned 0.
            return -1.0 * (abs(achieved_goal - desired_goal)[..., 0] >= 44)

    assert not replayed(Close())["rewards"].any()


def test_an_end_that_no_goal_explains_stays_and_so_does_an_earlier_hooks_charge():
    class Falls(EndsAtGoal):
        def step(self, action):
            obs, reward, _, ended, info = super().step(action)
            return obs, reward, ended, False, info

    def relabel(train_batch):
        train_batch["rewards"] -= 3.0

    batch = replayed(Falls(), hooks=[plugin(relabel=relabel)], strategy="episode")
    places = batch["new_obs/achieved_goal"]
    is_met = places == batch["obs/desired_goal"]
    close(batch["discounts"] == 0, is_met | (places % 10 == LENGTH))
    close(batch["rewards"], is_met - 3)


def test_what_it_needs_is_named():
    with pytest.raises(HookRLError, match="achieved_goal and desired_goal"):
        make({}, ["her"])
    with pytest.raises(HookRLError, match=r"Put desired_goal in model\.bypass_memory"):
        make({"model.use_lstm": True, "model.bypass_memory": []}, ["her"], env=Walk())
    env = type("Silent", (gym.Env,), {k: v for k, v in vars(Walk).items() if "compute" not in k})()
    with pytest.raises(HookRLError, match="a method compute_reward"):
        hookrl.train(make({"execution": "eager"}, ["her"], env=env), env, 1)
