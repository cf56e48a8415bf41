"""What the agents of PettingZoo environments store, against plain Python loops."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hookrl
from support import (
    EAGER,
    MODES,
    Seen,
    assert_same_weights,
    make,
    plugin,
    slow,
    told,
    without_updates,
)
from support.agent_envs import Drifters, DriftersInTurn, Twin, policy_for
from support.inside import store_of

COPIES, STEPS = 2, 24
MAPPING = {"a": "pair", "b": "solo", "c": "pair", "d": "last"}
SEATS = {"a": ("pair", 0, 2), "c": ("pair", 1, 2), "b": ("solo", 0, 1), "d": ("last", 0, 1)}
COLUMNS = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "t")


def rule(obs):
    return (obs[..., 0] + obs[..., 2]) % 3


def follows_the_rule():
    def action_sampler_fn(obs_batch):
        return tf.cast(rule(obs_batch), tf.int32), None, None, None

    return plugin(action_sampler_fn=action_sampler_fn)


def parallel_loop(env, seed):
    steps = {agent: [] for agent in env.possible_agents}
    observations, ages = env.reset(seed=seed)[0], {}
    for _ in range(STEPS):
        actions = {agent: int(rule(observations[agent])) for agent in env.agents}
        following, *rest, _ = env.step(actions)
        for agent, action in actions.items():
            reward, terminated, truncated = (part[agent] for part in rest)
            t = ages[agent] = ages.get(agent, -1) + 1
            row = observations[agent], action, reward, following[agent], terminated, truncated, t
            steps[agent].append(row)
        observations = following
        if not env.agents:
            observations, ages = env.reset()[0], {}
    return steps


def turn_loop(env, seed):
    steps, turns = {agent: [] for agent in env.possible_agents}, 0
    while True:
        env.reset(seed=None if turns else seed)
        moves = {}
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            before, action, t = moves.get(agent, (None, None, -1))
            if before is not None:
                steps[agent].append((before, action, reward, obs, terminated, truncated, t))
            if terminated or truncated:
                env.step(None)
            elif turns == STEPS:
                return steps
            else:
                moves[agent], turns = (obs, int(rule(obs)), t + 1), turns + 1
                env.step(moves[agent][1])


def stored(store, lane, first):
    times = tf.range(first, store.count[lane], dtype=tf.int64)
    rows = store.rows(times, tf.zeros_like(times) + lane)
    return [rows.column(name).numpy() for name in COLUMNS]


@without_updates
@pytest.mark.parametrize("mode", ["fused", *map(slow, MODES[1:])])
@pytest.mark.parametrize(
    ("kind", "loop"), [slow(Drifters, parallel_loop), (DriftersInTurn, turn_loop)]
)
@pytest.mark.slow
def test_the_stored_transitions_are_those_of_a_plain_loop(kind, loop, mode):
    config = {
        "execution": mode,
        "num_envs": COPIES,
        "num_steps_sampled_before_learning_starts": 10**6,
    }
    policies = {
        name: policy_for(kind, config=config, hooks=[follows_the_rule()], told=False)
        for name in ("pair", "solo", "last")
    }
    team = hookrl.Team(policies, MAPPING)
    hookrl.train(team, kind, 0)

    # With `end` 1, an agent ends one step after it first appears.
    @settings(max_examples=1 if mode == "eager" else 15)
    @example(join=0.5, end=1.0, never=set())
    @given(
        join=st.floats(0, 1),
        end=st.floats(0.05, 1),
        never=st.sets(st.sampled_from("abcd"), max_size=3),
    )
    def check(join, end, never):
        firsts, seeds = {name: store_of(team, name).count.numpy() for name in policies}, []
        timesteps = {name: policy.global_timestep for name, policy in policies.items()}
        factory = functools.partial(kind, join, end, never, seeds)
        result = hookrl.train(team, factory, COPIES * STEPS, report_every=COPIES * STEPS)
        assert (result.execution, result.steps) == (mode, COPIES * STEPS)
        for copy, seed in enumerate(list(seeds)):
            for agent, expected in loop(kind(join, end, never), seed).items():
                name, place, width = SEATS[agent]
                lane = copy * width + place
                columns = stored(store_of(team, name), lane, firsts[name][lane])
                assert len(columns[0]) == len(expected)
                for column, wanted in zip(columns, zip(*expected, strict=True), strict=False):
                    np.testing.assert_array_equal(column, wanted)
                timesteps[name] += len(expected)
        assert timesteps == {name: policy.global_timestep for name, policy in policies.items()}

    check()


@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        (
            "ppo",
            {"num_envs": 2, "rollout_fragment_length": 32, "observation_filter": "MeanStdFilter"},
        ),
        slow("dqn", {"num_steps_sampled_before_learning_starts": 50, "n_step": 3}),
        slow("a2c", {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 4}),
    ],
)
@pytest.mark.slow
def test_a_twin_with_one_agent_gives_the_weights_of_cartpole(algorithm, config):
    twin = policy_for(Twin, config=config, algorithm=algorithm, told=False)
    plain = make(config, algorithm=algorithm, env=Twin().env)
    untrained = plain.get_weights(flat=True)
    reports = hookrl.train(twin, Twin, 400).metrics, hookrl.train(plain, "CartPole-v1", 400).metrics
    assert_same_weights(twin, plain)
    assert (plain.get_weights(flat=True) != untrained).any()
    for name in ("timestep", "episodes", "episode_return_mean", "num_grad_updates"):
        assert reports[0][-1][name] == reports[1][-1][name]
    assert hookrl.evaluate(twin, Twin).returns == hookrl.evaluate(plain, "CartPole-v1").returns


@without_updates
def test_copies_that_share_one_buffer_each_store_their_own_observations():
    class Sharing(Drifters):
        buffer = np.zeros((4, 4), np.float32)

        def observe(self, agent):
            row = self.buffer[self.possible_agents.index(agent)]
            row[:] = super().observe(agent)
            return row

    seeds = []
    policy = policy_for(Drifters, config={"num_envs": 2, **EAGER})
    hookrl.train(policy, lambda: Sharing(join=1, end=0, seeds=seeds), 6)
    for copy, seed in enumerate(seeds[-2:]):
        rows = store_of(policy).rows(tf.range(3), tf.fill([3], 4 * copy))
        assert rows.column("new_obs").numpy()[:, 1].tolist() == [seed % 10_000] * 3


@without_updates
def test_the_loser_of_tic_tac_toe_gets_minus_one_for_its_last_move():
    env = "pettingzoo:classic/tictactoe-v3"

    def first_free_square(obs_batch):
        return tf.argmax(obs_batch["action_mask"], 1), None, None, None

    hooks = ["action_mask", plugin(action_sampler_fn=first_free_square)]
    policy = policy_for(env, config=EAGER, hooks=hooks, told=False)
    # The first player has the squares 0, 2, 4 and 6, of which the last three are a line.
    last = hookrl.train(policy, env, 7).metrics[-1]
    for lane, actions, rewards in [(0, [0, 2, 4, 6], [0, 0, 0, 1]), (1, [1, 3, 5], [0, 0, -1])]:
        times = tf.range(store_of(policy).count[lane])
        rows = store_of(policy).rows(times, tf.zeros_like(times) + lane)
        assert rows.column("actions").numpy().tolist() == actions
        assert rows.column("rewards").numpy().tolist() == rewards
        assert rows.column("terminateds").numpy().tolist() == [bool(x) for x in rewards]
    assert last["agents/player_2/episode_return_mean"] == -1 and last["episodes"] == 1


@pytest.mark.parametrize("algorithm", ["simple_q", slow("a2c")])
@pytest.mark.slow
def test_an_agent_that_never_appears_gives_no_data_and_no_nan(algorithm):
    def stats_fn(train_batch):  # It would be NaN on a row of zeros.
        return {"ratio": tf.reduce_mean(train_batch["obs"][:, 3] / train_batch["obs"][:, 3])}

    seen = Seen("obs", "valid")
    config = {"num_envs": 2, "rollout_fragment_length": 4, "observation_filter": "NoFilter"}
    if algorithm == "simple_q":
        config["num_steps_sampled_before_learning_starts"] = 0
    trio = policy_for(Drifters, None, config, [seen, plugin(stats_fn=stats_fn)], algorithm)
    absent = policy_for(Drifters, None, config, algorithm=algorithm)
    before = absent.get_weights()
    team = hookrl.Team({"trio": trio, "absent": absent}, lambda x: "absent" if x == "d" else "trio")
    with told("no weight of 'absent'"):
        last = hookrl.train(team, lambda: Drifters(never="ad"), 200, report_every=200).metrics[-1]
    assert last["policies/trio/ratio"] == 1 and last["policies/trio/skipped_updates"] == 0
    assert {x for batch in seen.batches for x in batch["obs"][batch["valid"], 0]} == {1, 2}
    assert algorithm == "a2c" or all(batch["valid"].all() for batch in seen.batches)
    assert absent.global_timestep == 0 and np.isfinite(last["episode_return_mean"])
    assert_same_weights(absent, before)


@pytest.mark.slow
def test_a_fragment_counts_the_turns_of_a_policys_own_agent():
    env, seen = "pettingzoo:classic/tictactoe-v3", Seen("valid")
    config = {"num_envs": 1, "rollout_fragment_length": 5}
    first = policy_for(env, None, config, ["action_mask", seen], "a2c")
    second = policy_for(env, None, config, ["action_mask"], "a2c")
    hookrl.train(hookrl.Team({"player_1": first, "player_2": second}), env, 100)
    assert first.global_timestep > second.global_timestep
    assert 98 <= first.global_timestep + second.global_timestep <= 100
    assert [x.num_grad_updates for x in (first, second)] == [
        x.global_timestep // 5 for x in (first, second)
    ]
    assert all(batch["valid"].tolist() == [True] * 5 for batch in seen.batches)
