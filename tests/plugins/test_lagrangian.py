import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from support import AT_ONCE, EAGER, RAW, Seen, close, make
from support.envs import Bandit, Counter


def test_the_multiplier_by_hand_and_what_replay_is_charged():
    # Steps pay 1 and 2, and cost 1.5 and 2.5: twice the limit.
    keys = {"key": "clock", "cost_limit": 2, "integral_gain": 0.1, "proportional_gain": 0.5}
    env, seen = Counter((2,)), Seen("rewards", "t")
    config = {**AT_ONCE, **EAGER, "extensions": {"lagrangian": keys}}
    result = hookrl.train(make(config | RAW, ["lagrangian", seen], env=env), env, 6, report_every=1)
    # The integral rises by 0.1 with each episode, and the gain adds 0.5.
    close([row["cost_multiplier"] for row in result.metrics], [0, 0.6, 0.6, 0.7, 0.7, 0.8])
    close(result.metrics[-1]["episode_cost"], 4)
    assert result.metrics[-1]["episode_return_mean"] == 3
    batch = seen.batches[-1]
    close(batch["rewards"], np.where(batch["t"] == 0, 1 - 0.8 * 1.5, 2 - 0.8 * 2.5))


def test_under_the_limit_nothing_is_charged():
    env, seen = Counter((2,)), Seen("rewards", "t")
    config = {**AT_ONCE, **EAGER, "extensions": {"lagrangian": {"key": "clock", "cost_limit": 5}}}
    hookrl.train(make(config | RAW, ["lagrangian", seen], env=env), env, 4)
    close(seen.batches[-1]["rewards"], seen.batches[-1]["t"] + 1)


class Throttle(Bandit):
    """Pays the square root of what it costs, so the best action is the limit."""

    def __init__(self):
        super().__init__(spaces.Box(0, 1, (1,)), lambda action: np.sqrt(action[0]))

    def step(self, action):
        return *super().step(action)[:4], {"cost": action[0]}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("sac", 8000), ("ppo", 100_000)])
def test_it_ends_at_the_limit(algorithm, steps):
    keys = {"cost_limit": 0.3, "integral_gain": 0.002, "cost_window": 100}
    config = {"lr": 3e-3, "model.fcnet_hiddens": [32], "extensions": {"lagrangian": keys}}
    config |= {"rollout_fragment_length": 32} if algorithm == "ppo" else {}
    policy, env = make(config, ["lagrangian"], algorithm=algorithm, env=Throttle()), Throttle()
    hookrl.train(policy, Throttle, steps)
    hookrl.evaluate(policy, env, 500, explore=True)
    close(np.mean(env.actions), 0.3, atol=0.03)


class Costly(Bandit):
    """Episodes of one step, of which number n costs `cost_of(n)`."""

    def __init__(self, cost_of):
        super().__init__(spaces.Discrete(2), lambda action: 0.0)
        self.cost_of = cost_of

    def step(self, action):
        return *super().step(action)[:4], {"cost": self.cost_of(len(self.actions))}


def multipliers(cost_of, limit, steps):
    """λ after each hundred episodes."""
    config = {**AT_ONCE, "extensions": {"lagrangian": {"cost_limit": limit}}}
    policy = make(config | RAW, ["lagrangian"], env=(env := Costly(cost_of)))
    found = []
    for _ in range(steps // 100):
        hookrl.train(policy, env, 100)
        found.append(float(policy.tracked["lagrangian"]["multiplier"]))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e-3, 1e3])
def test_it_falls_soon_after_costs_far_above_the_limit_have_stopped(unit):
    found = multipliers(lambda n: 200 * unit * (n <= 100), 0.5 * unit, 300)
    # Each of a hundred episodes adds 0.02 × 399, and the proportional term is 0.5 × 399.
    close(found[0], 997.5, atol=0.1)
    assert found[1] < 1 and found[2] == 0


@pytest.mark.slow
def test_a_rare_cost_counts_in_full():
    found = multipliers(lambda n: 2.0 * (n % 100 == 1), 0.01, 1000)
    # The mean is twice the limit, so a hundred episodes add 100 × 0.02.
    close(np.diff(found)[2:], 2, atol=0.01)


def test_weights_without_what_is_optional_are_taken():
    policy = make(EAGER, ["lagrangian"])
    weights = {n: x + 1 for n, x in policy.get_weights().items() if "calm" not in n}
    policy.set_weights(weights)
    assert (policy.tracked["lagrangian"]["cost"], policy.tracked["lagrangian/calm"]) == (1, 0)


@pytest.mark.slow
def test_on_a_dataset_it_limits_the_cost_of_the_policy_and_not_that_of_the_logs(tmp_path):
    # The logs take any throttle alike, and so cost 0.5. The best reward would cost 1.
    actions = np.random.default_rng(0).random((2000, 1), np.float32)
    logs = dict.fromkeys(("obs", "new_obs"), np.zeros((2000, 1))) | {"actions": actions}
    logs |= {"rewards": np.sqrt(actions[:, 0]), "terminateds": np.ones(2000, bool)}
    logs |= {"cost": np.zeros(2000), "new_cost": actions[:, 0]}
    keys = {"extensions.lagrangian.cost_limit": 0.7, "model.fcnet_hiddens": [32, 32]}
    policy = make(keys, ["lagrangian"], algorithm="td3", env=Throttle())
    stats = hookrl.train(policy, logs, 6000, out=tmp_path).metrics[-1]
    close(policy.compute_single_action([0.0], explore=False)[0], [0.7], 0.1)
    close(stats["episode_cost"], 0.7, 0.1)
    titles = [axes.get_title() for axes in hookrl.plot(tmp_path, health=True).axes]
    assert {"cost of an episode", "λ of the cost"} <= set(titles)
