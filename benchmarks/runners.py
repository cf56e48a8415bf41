"""Times runners on a slow environment, and what the learner spends on each of their steps."""

import os
import statistics
import time
from typing import Any

import gymnasium as gym

import hookrl
from hookrl.core.runs.session import slot_of
from hookrl.core.teams.team import roster_of

WAIT, FRAGMENT = 0.005, 128
# Each iteration is one rollout of every runner, learnt from in 4 epochs of minibatches of 128.
CONFIG = {"seed": 0, "num_envs": 1, "rollout_fragment_length": FRAGMENT}
CONFIG |= {"num_epochs": 4, "minibatch_size": 128}


class Waiting(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.wait = WAIT

    def step(self, action: Any) -> Any:
        time.sleep(self.wait)
        return super().step(action)


def measure(runners: int) -> float:
    env, steps = Waiting(), 6 * FRAGMENT * runners
    config = {**CONFIG, "num_env_runners": runners}
    policy = hookrl.get_policy("ppo")(env.observation_space, env.action_space, config)
    started = time.perf_counter()
    hookrl.train(policy, Waiting, 2 * FRAGMENT * runners)
    start = time.perf_counter() - started
    pool, spent = slot_of(roster_of(policy)).session.feed.pool, {"order": 0.0, "fragments": 0.0}

    def timed(name: str, method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments)
            spent[name] += time.perf_counter() - started
            return result

        return call

    pool.order, pool.gather = timed("order", pool.order), timed("fragments", pool.gather)
    seconds = [hookrl.train(policy, Waiting, steps, report_every=steps).seconds for _ in range(3)]
    ms = {name: 1e3 * total / 18 for name, total in spent.items()}
    learning = 1e3 * sum(seconds) / 18 - sum(ms.values())
    rate = steps / statistics.median(seconds)
    print(
        f"{runners} runners: {rate:.0f} steps/s after {start:.0f} s to start. An iteration: "
        f"{ms['order']:.1f} ms to send weights, {ms['fragments']:.1f} ms until all have answered, "
        f"{learning:.1f} ms to store and learn. Transfer and acting: {round_trip(policy):.1f} ms."
    )
    slot_of(roster_of(policy)).session.feed.close()
    return rate


def round_trip(policy: Any) -> float:
    """Weights out and whole fragments back, with steps that don't wait, in milliseconds."""
    feed, times = slot_of(roster_of(policy)).session.feed, []
    feed.training_envs().set_attr("wait", 0.0)
    for _ in range(21):
        started = time.perf_counter()
        feed._order(FRAGMENT)
        feed.pool.gather(feed.pool.count, lambda: False)
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


if __name__ == "__main__":
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    one, four = measure(1), measure(4)
    print(f"four runners against one: {four / one:.2f}×")
