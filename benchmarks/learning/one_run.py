"""Trains one seed of one row of the learning table, and measures the final policy."""

import functools
import runpy
import time
from pathlib import Path
from typing import Any

import numpy as np
from environments import PaidIn, make
from tasks import Task

DYNA = Path(__file__).parents[2] / "examples/dyna/hookrl_dyna.py"


def build(task: Task, seed: int) -> Any:
    import hookrl
    from hookrl.core.config.options import merge, nest_dotted
    from hookrl.core.config.presets import find_preset

    policy_class = hookrl.get_policy(task.algorithm)
    preset = find_preset(policy_class.algorithm.presets, task.preset or task.env)
    config = merge(preset.config if preset else {}, nest_dotted({**task.config, "seed": seed}))
    hooks = [runpy.run_path(str(DYNA))["Dyna"]() if x == "dyna" else x for x in task.hooks]
    env = make(task.env)
    return policy_class(env.observation_space, env.action_space, config, hooks=hooks)


@functools.cache
def mostly_random_steps(env: str) -> dict[str, Any]:
    """450 episodes of uniform actions, and 50 of seed 0 of the row of `sac`."""
    import hookrl

    expert = build(Task("sac", env, 20_000), 0)
    hookrl.train(expert, env, 20_000)
    novice = build(Task("sac", env, 0, config={"exploration_config.random_timesteps": 10**9}), 0)
    random = hookrl.collect(novice, env, 450, explore=True, seed=1000)
    good = hookrl.collect(expert, env, 50, seed=2000)
    return {name: np.concatenate([random[name], good[name]]) for name in good}


def run(task: Task, seed: int) -> dict[str, Any]:
    """Train, then play 50 episodes with the final policy."""
    import hookrl

    def played() -> Any:
        return make(task.env) if task.measure == "return" else PaidIn(make(task.env), task.measure)

    lessons = mostly_random_steps(task.env) if task.is_offline else lambda: make(task.env)
    started = time.perf_counter()
    policy = build(task, seed)
    result = hookrl.train(policy, lessons, task.steps)
    assert result.steps == task.steps
    seconds = time.perf_counter() - started
    means = [(row["timestep"], row.get("episode_return_mean", np.nan)) for row in result.metrics]
    # A limit binds the policy that explores, as that is the one whose cost is seen.
    final = hookrl.evaluate(policy, played, episodes=50, explore=task.measure == "cost")
    return {
        "return": round(final.mean_return, 2),
        "seconds": round(seconds, 1),
        "curve": [[step, round(mean, 1)] for step, mean in means if not np.isnan(mean)],
    }
