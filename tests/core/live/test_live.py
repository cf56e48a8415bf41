import concurrent.futures
import functools
import shutil
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import hookrl
import support
from hookrl.core.live import desk, feed
from support import (
    AT_ONCE,
    EAGER,
    MODES,
    assert_same_weights,
    plugin,
    random_batch,
    refused,
    slow,
    told,
)
from support.envs import Counter, Recall
from support.inside import session_of, store_of

make = functools.partial(support.make, obs=Counter.observation_space)


def stored(policy):
    return next(store_of(policy).tables()["steps"].chunks(10**6))


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def episode(live, number, length, reports=True):
    """Observes (number, t), and pays 10 · number + t, after the end and backwards."""
    decisions = [live.act([number, t], episode=number) for t in range(length)]
    live.end(number, [number, length], truncated=number % 2 == 1)
    for t in reversed(range(length if reports else 0)):
        live.report(decisions[t].id, 10 * number + t)
    return decisions


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_late_rewards_from_many_threads_reach_their_own_steps(mode):
    ended = []
    hook = plugin(on_episode_end=lambda episode: ended.append(episode.episode_return))
    policy = make(AT_ONCE | {"execution": mode}, [hook])
    with hookrl.Live(policy) as live, concurrent.futures.ThreadPoolExecutor(4) as pool:
        played = list(pool.map(lambda number: episode(live, number, 3), range(6)))
    steps = stored(policy)
    numbers, t = steps["obs"].astype(int).T
    assert sorted(zip(numbers, t, strict=True)) == [(n, t) for n in range(6) for t in range(3)]
    assert (steps["rewards"] == 10 * numbers + t).all()
    assert (steps["new_obs"] == steps["obs"] + [0, 1]).all()
    assert steps["actions"].tolist() == [
        played[n][t].action for n, t in zip(numbers, t, strict=True)
    ]
    assert (steps["terminateds"] == ((t == 2) & (numbers % 2 == 0))).all()
    goes_on = (steps["new_obs"][:-1] == steps["obs"][1:]).all(1)
    assert (goes_on == (steps["t"][1:] > 0)).all()
    assert (goes_on != (steps["terminateds"] | steps["truncateds"])[:-1]).all()
    assert sorted(ended) == [30 * n + 3 for n in range(6)]
    assert policy.global_timestep == policy.num_grad_updates == 18


def test_a_wrong_call_is_named_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(desk, "MOST_EPISODES", 1)
    policy = make(AT_ONCE | EAGER)
    with hookrl.Live(policy) as live:
        first = live.act([0, 0], "a")
        live.report(first.id, 1)
        for message, call, *arguments in [
            ("has its reward already", live.report, first.id, 2),
            ("There is no decision 1", live.report, 1, 2),
            ("id is a whole number", live.report, "0", 2),
            ("one finite number", live.report, 0, float("nan")),
            ("one finite number", live.report, 0, "2"),
            ("has shape", live.act, [0, 0, 0], "a"),
            ("NaN", live.act, [0, float("nan")], "a"),
            ("1 episodes are open", live.act, [0, 0], "b"),
            ("at most 200 characters", live.act, [0, 0], "a" * 201),
            ("No episode 'b' is open", live.end, "b", [0, 0]),
            ("not numeric", live.end, "a", "hot"),
            ("true or false", live.end, "a", [0, 0], "False"),
            ("learning in a Live", hookrl.evaluate, policy, Counter),
            ("already being trained", hookrl.train, policy, Counter, 1),
        ]:
            with refused(message):
                call(*arguments)
        live.end("a", [0, 1])
        assert live.status()["decisions"] == 1
    assert stored(policy)[["rewards", "terminateds"]].tolist() == [(1, True)]
    with refused("This Live is closed"):
        live.act([0, 0])


def test_a_reward_that_never_comes_is_dropped_and_counted(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(desk, "time", type("Clock", (), {"time": lambda: now[0]}))
    policy = make(AT_ONCE | EAGER)
    with hookrl.Live(policy, reward_timeout=60) as live:
        first, lost, last = episode(live, 0, 3, reports=False)
        live.report(first.id, 0)
        live.report(last.id, 2)
        live.act([1, 0], "abandoned")
        now[0] = 61
        with refused("was dropped"):
            live.report(lost.id, 1)
    assert stored(policy)[["rewards", "truncateds"]].tolist() == [(0, True), (2, False)]
    assert [live.status()[x] for x in ("dropped_decisions", "open_episodes", "episodes")] == [
        2,
        0,
        0,
    ]


@pytest.mark.slow
def test_it_acts_during_an_update_and_then_with_the_new_weights():
    is_updating, may_go_on = threading.Event(), threading.Event()

    def stall():
        is_updating.set()
        assert may_go_on.wait(60)
        return 0.0

    def after_update(policy):
        policy.tracked["choice"].assign(1 + policy.call_python(stall, [], tf.TensorSpec([])))

    hook = plugin(
        setup=lambda policy: policy.track("choice", tf.Variable(0.0, trainable=False)) and None,
        action_sampler_fn=lambda policy: (
            tf.cast(policy.tracked["choice"], tf.int32)[None],
            None,
            None,
            None,
        ),
        after_update=after_update,
    )
    with hookrl.Live(make(AT_ONCE, [hook])) as live:
        episode(live, 0, 1)
        assert is_updating.wait(60)
        assert live.act([0, 0], "meanwhile").action == 0
        may_go_on.set()
        wait_for(lambda: live.status()["num_grad_updates"] == 1)
        assert live.act([0, 0], "afterwards").action == 1


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"model.framestack": 2, "num_envs": 2}])
def test_a_folder_as_a_kill_leaves_it_has_every_call(keys, tmp_path):
    with hookrl.Live(make(AT_ONCE | keys), tmp_path / "run", checkpoint_seconds=0) as live:
        episode(live, 0, 3)
        early = live.act([1, 0], episode=1)
        wait_for(lambda: (tmp_path / "run/checkpoints/000001").exists())
        wait_for(lambda: live.status()["timestep"] == 3)
        time.sleep(0.5)
        late = live.act([1, 1], episode=1)
        live.report(late.id, 11)
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    policy = make(AT_ONCE | keys)  # As when the same program starts again.
    with hookrl.Live(policy, tmp_path / "killed") as live:
        with refused("has its reward already"):
            live.report(late.id, 0)
        live.report(early.id, 10)
        live.end(1, [1, 2])
    steps, counts = stored(policy), store_of(policy).count.numpy()
    is_real = (np.arange(len(steps) // len(counts))[:, None] < counts).ravel()
    assert sorted(steps["rewards"][is_real]) == [0, 1, 2, 10, 11]
    assert [live.status()[x] for x in ("episodes", "episode_return_mean")] == [2, (3 + 21) / 2]
    assert_same_weights(hookrl.load(tmp_path / "killed"), policy)
    with refused("hookrl serve .*killed --learn"):
        hookrl.resume(tmp_path / "killed")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["a checkpoint", "a dataset", "an environment"])
def test_it_goes_on_in_a_policys_own_folder_with_what_that_has(source, tmp_path):
    first = make(AT_ONCE | EAGER)
    lessons = random_batch(first) if source == "a dataset" else Counter
    if source == "a checkpoint":
        hookrl.train(first, lessons, 4)
        first.save(tmp_path)
    else:
        hookrl.train(first, lessons, 4, out=tmp_path, eval_every=0)
    with refused("holds another policy"):
        hookrl.Live(make(AT_ONCE | EAGER), tmp_path)
    for steps in (2, 4):
        with hookrl.Live(policy := hookrl.load(tmp_path), tmp_path) as live:
            episode(live, 0, 2)
        assert len(stored(policy)) == steps + 4 * (source == "an environment")
        assert (session_of(policy).logged is not None) == (source == "a dataset")
    assert hookrl.load(tmp_path).num_grad_updates == 8
    assert_same_weights(hookrl.load(tmp_path / "before-live"), first)
    assert hookrl.plot(tmp_path, "loss").axes[0].get_title() == "a live system"


@pytest.mark.slow
def test_a_learner_that_is_far_behind_stores_steps_without_updates(monkeypatch):
    monkeypatch.setattr(feed, "_MOST_STEPS_BEHIND", 10)
    policy = make(AT_ONCE)
    with hookrl.Live(policy) as live:
        decisions = episode(live, 0, 300, reports=False)
        with live._desk.lock:
            for each in decisions:
                live._desk.ledger.report(each.id, 0.0)
    skipped = live.status()["steps_without_updates"]
    assert len(stored(policy)) == 300 == skipped + policy.num_grad_updates and skipped > 100


@pytest.mark.slow
def test_a_failure_of_learning_is_told_and_acting_goes_on():
    hook = plugin(after_update=lambda policy: policy.check(policy.global_timestep < 1, "Enough."))
    live = hookrl.Live(make(AT_ONCE, [hook]))
    with told("Learning has stopped.*Enough"):
        episode(live, 0, 1)
        wait_for(lambda: "error" in live.status())
        assert live.act([0, 0]).id == 1
        with refused("Enough"):
            live.close()


def test_without_learning_it_is_greedy_and_remembers_each_episode():
    policy = make(
        {"model.use_lstm": True, "model.lstm_cell_size": 4},
        actions=gym.spaces.Box(-1, 1),
        algorithm="ppo",
    )
    states, observations = [None, None], np.random.default_rng(0).random((6, 2))
    with hookrl.Live(policy, learn=False) as live:
        for t, obs in enumerate(observations):
            action, states[t % 2], _ = policy.compute_single_action(
                obs, states[t % 2], explore=False
            )
            np.testing.assert_allclose(live.act(obs, t % 2).action, action, atol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "keys"),
    [
        slow("dqn", {"model.framestack": 4}),
        slow(
            "ppo", {"model.use_lstm": True, "model.max_seq_len": 4, "rollout_fragment_length": 32}
        ),
    ],
)
def test_a_policy_with_memory_learns_from_episodes_that_take_turns(algorithm, keys):
    envs, env = [Recall() for _ in range(8)], Recall()
    policy = hookrl.get_policy(algorithm)(
        env.observation_space, env.action_space, {"seed": 0, **keys}
    )
    with hookrl.Live(policy) as live:
        for number in range(300):
            seen = [env.reset(seed=8 * number + i)[0] for i, env in enumerate(envs)]
            for i, env in list(enumerate(envs)) * 4:
                decision = live.act(seen[i], i)
                seen[i], reward, ended, *_ = env.step(decision.action)
                live.report(decision.id, reward)
                if ended:
                    live.end(i, seen[i])
            wait_for(lambda number=number: live.status()["timestep"] > 32 * number - 500)
    assert hookrl.evaluate(policy, Recall, 20).mean_return == 1
