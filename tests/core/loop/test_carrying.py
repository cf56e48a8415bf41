"""Replay keeps its steps when a policy goes on with other lanes, or after a dataset."""

import functools
import itertools
import types

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hookrl
from hookrl.core.loop.carrying import _Piece, _plan
from support import AT_ONCE, EAGER, Seen, close, make, plugin, slow
from support.agent_envs import SIGHT, THREE, Drifters
from support.envs import Counter
from support.inside import session_of

CONFIG = {**AT_ONCE, **EAGER, "n_step": 2, "gamma": 1, "train_batch_size": 1000}
CONFIG |= {"rollout_fragment_length": 9}
LATER = 1000  # The first episode of the environment that comes second.


def add_hundred(sample_batch):
    sample_batch["rewards"] += 100


def counters(first=0):
    """Three copies, each with episodes of its own."""
    copies = [functools.partial(Counter, (3,), first + each) for each in (0, 100, 200)]
    return gym.vector.SyncVectorEnv(copies, autoreset_mode="SameStep")


def replayed(seen, before=LATER):
    """The (episode, step) of each earlier step that was replayed, with its return and next step."""
    batch = seen.batches[-1]
    rows = np.c_[batch["obs"], batch["rewards"], batch["new_obs"][:, 1]]
    assert (batch["obs"][:, 0] == batch["new_obs"][:, 0]).all()
    return {(a, b): (c, d) for a, b, c, d in rows.tolist() if a < before}


def steps_of(episodes, lengths, bonus=0):
    """What `replayed` must give. Step t pays t + 1, and a return has two steps if it can."""
    return {
        (episode, t): (sum(x + 1 + bonus for x in range(t, end)), end)
        for episode, length in zip(episodes, lengths, strict=True)
        for t in range(length)
        for end in [min(t + 2, length)]
    }


@pytest.mark.parametrize(
    "config",
    [{}, slow({"execution": "fused", "replay_buffer_config.prioritized_replay": True, "lr": 1e-9})],
)
def test_from_one_copy_to_three_with_steps_that_were_not_postprocessed_yet(config):
    seen = Seen("obs", "new_obs", "rewards")
    hooks = [seen, plugin(postprocess_trajectory=add_hundred)]
    policy = make({**CONFIG, **config}, hooks, env=Counter())
    hookrl.train(policy, Counter((3,)), 11)
    hookrl.train(policy, counters(LATER), 27)
    assert replayed(seen) == steps_of(range(4), [3, 3, 3, 2], bonus=100)


@pytest.mark.slow
def test_from_three_copies_to_a_dataset_and_on_to_one():
    seen = Seen("obs", "new_obs", "rewards")
    policy = make(CONFIG, [seen], env=Counter())
    hookrl.train(policy, counters(), 30)
    logged = np.full((2, 2), LATER)
    data = {"obs": logged, "new_obs": logged, "actions": [0, 1], "rewards": [0, 0]}
    hookrl.train(policy, {**data, "terminateds": [True, True]}, 1)
    assert not replayed(seen)
    hookrl.train(policy, Counter((3,), LATER), 9)
    episodes = [first + each for first in (0, 100, 200) for each in range(4)]
    assert replayed(seen) == steps_of(episodes, [3, 3, 3, 1] * 3)


class Pair(Drifters):
    possible_agents = ("a", "b")


@pytest.mark.slow
def test_a_policy_of_many_agents_keeps_its_steps():
    seen = Seen("obs")
    policy = make({**CONFIG, "n_step": 1}, [seen], SIGHT, THREE)
    hookrl.train(policy, Drifters, 60)
    earlier = set(map(tuple, seen.batches[-1]["obs"]))
    hookrl.train(policy, Pair, 60)
    later = {tuple(row) for batch in seen.batches[-3:] for row in batch["obs"]}
    assert len(earlier) > 20 and earlier <= later


@pytest.mark.slow
def test_replay_that_holds_other_agents_steps_is_refused_and_stays():
    class InPairs(hookrl.get_policy("simple_q").algorithm):
        class Config(hookrl.get_policy("simple_q").algorithm.Config):
            num_envs = 2

    hookrl.register_policy("simple_q_in_pairs", InPairs)
    agents = hookrl.describe_agents(Drifters())
    policy = make(CONFIG, ["qmix"], SIGHT, THREE, "simple_q_in_pairs", agents=agents)
    hookrl.train(policy, Drifters, 60)
    session = session_of(policy)
    with pytest.raises(hookrl.HookRLError, match="replay cannot follow"):
        hookrl.train(policy, Drifters(), 60)
    assert session_of(policy) is session


@given(st.lists(st.lists(st.integers(1, 9), max_size=4), max_size=4), st.integers(1, 5))
def test_each_step_gets_one_place_and_no_lane_overflows(lengths_by_lane, lanes):
    pieces = [
        _Piece(lane, end - length, end, True)
        for lane, lengths in enumerate(lengths_by_lane)
        for length, end in zip(lengths, itertools.accumulate(lengths), strict=True)
    ]
    steps = sorted((time, x.lane) for x in pieces for time in range(x.first, x.end))
    store = types.SimpleNamespace(num_envs=lanes, capacity=-(-len(steps) // lanes))
    plan = _plan(pieces, store, needs_starts=False)
    live = plan[..., 5] == 1
    assert sorted(map(tuple, plan[live][:, :2].tolist())) == steps and len(plan) <= store.capacity
    goes_on = live[1:] & (plan[1:, :, 2] > 0)
    close((plan[1:] - plan[:-1])[goes_on][:, :4], np.tile([1, 0, 1, 0], (goes_on.sum(), 1)))
    assert (plan[:-1, :, 4][live[:-1]] == ~goes_on[live[:-1]]).all()
