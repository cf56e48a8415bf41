"""Trains one seed of one row of the learning table, and measures the final policy."""

import functools
import runpy
import time
from typing import Any

import numpy as np
from environments import EXAMPLES, PaidIn, make
from tasks import Task

DYNA = EXAMPLES / "dyna/hookrl_dyna.py"


def build(task: Task, seed: int) -> Any:
    """The row's policy, or its team."""
    import hookrl
    from hookrl.core.config.options import merge, nest_dotted
    from hookrl.core.config.presets import find_preset

    policy_class = hookrl.get_policy(task.algorithm)
    preset = find_preset(policy_class.algorithm.presets, task.preset or task.env)
    config = merge(preset.config if preset else {}, nest_dotted({**task.config, "seed": seed}))
    hooks = [runpy.run_path(str(DYNA))["Dyna"]() if x == "dyna" else x for x in task.hooks]
    env = make(task.env)
    if not hasattr(env, "possible_agents"):
        return policy_class(env.observation_space, env.action_space, config, hooks=hooks)
    agents = hookrl.describe_agents(env)

    def policy_for(agent: str) -> Any:
        spaces = env.observation_space(agent), env.action_space(agent)
        own = {**config, "seed": seed + 1000 * agents.ids.index(agent)}
        return policy_class(*spaces, own, hooks=hooks, agents=agents)

    if not task.learners:
        return policy_for(agents.ids[0])
    policies = {agent: policy_for(agent) for agent in agents.ids}
    return hookrl.Team(policies, policies_to_train=task.learners)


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


def score(task: Task, policy: Any) -> float:
    import hookrl

    def played() -> Any:
        env = make(task.env)
        return PaidIn(env, task.measure) if task.measure in ("success", "cost") else env

    if task.measure in ("wins", "losses"):
        outcomes = hookrl.evaluate(policy, played, task.episodes, against="random").outcomes
        return round(100 * outcomes[task.measure] / task.episodes, 2)
    # A limit binds the policy that explores, as that is the one whose cost is seen.
    result = hookrl.evaluate(policy, played, task.episodes, explore=task.measure == "cost")
    return round(result.mean_return, 2)


def run(task: Task, seed: int) -> dict[str, Any]:
    """Train, and then play new episodes with the final policy."""
    import hookrl

    lessons = mostly_random_steps(task.env) if task.is_offline else lambda: make(task.env)
    started = time.perf_counter()
    policy = build(task, seed)
    stages = {"return": task.steps}
    if task.halfway_target is not None:
        stages = {"halfway": task.steps // 2, "return": task.steps // 2}
    measured, rows, seconds = {}, [], 0.0
    for name, steps in stages.items():
        rows += hookrl.train(policy, lessons, steps).metrics
        seconds += time.perf_counter() - started
        measured[name] = score(task, policy)
        started = time.perf_counter()
    assert rows[-1]["timestep"] == task.steps
    means = [(row["timestep"], row.get("episode_return_mean", np.nan)) for row in rows]
    curve = [[step, round(mean, 2)] for step, mean in means if not np.isnan(mean)]
    return {**measured, "seconds": round(seconds, 1), "curve": curve}
