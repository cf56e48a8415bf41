"""One seed of one row of the learning table: how it is set up, and how its policy is measured."""

import dataclasses
import functools
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from environments import EXAMPLES, PaidIn, make
from gymnasium import spaces
from other_units import Units, in_other_units
from tasks import NARROW, Task

from hookrl._experiments.runs import Run, Setup
from hookrl.core.storage.metrics_file import read_metrics

RUNS = EXAMPLES.parent / "runs/learning"
_started = [0.0]  # The processor time at which this process began its present run.
_FIRST_UNITS = 1000


def units_of(task: Task, seed: int) -> Units | None:
    return Units(_FIRST_UNITS + seed) if task.in_other_units else None


def environment(task: Task, seed: int) -> Any:
    env, units = make(task.env), units_of(task, seed)
    return in_other_units(env, units) if units else env


def build(task: Task, seed: int) -> Any:
    """The row's policy, or its team."""
    import hookrl
    from hookrl.core.config.options import merge, nest_dotted
    from hookrl.core.config.presets import find_preset

    env, algorithm, hooks = environment(task, seed), task.algorithm, list(task.hooks)
    if algorithm == "auto":
        algorithm, config, hooks = hookrl.recommend(environment(task, seed), task.steps)
    else:
        preset = find_preset(hookrl.get_policy(algorithm).algorithm.presets, task.env)
        config = preset.config if preset else {}
    policy_class = hookrl.get_policy(algorithm)
    config = merge(config, nest_dotted({**task.config, "seed": seed}))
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
    """450 episodes of uniform actions, and 50 of a trained `sac` or `ppo`."""
    import hookrl

    teacher = Task("sac", env, 20_000, config=NARROW)
    if isinstance(make(env).action_space, spaces.Discrete):
        teacher = Task("ppo", env, 100_000)
    expert = build(teacher, 0)
    hookrl.train(expert, env, teacher.steps)
    novice = build(Task("sac", env, 0, config={"exploration_config.random_timesteps": 10**9}), 0)
    random = hookrl.collect(novice, env, 450, explore=True, seed=1000)
    good = hookrl.collect(expert, env, 50, seed=2000)
    return {name: np.concatenate([random[name], good[name]]) for name in good}


def logs(task: Task, seed: int) -> dict[str, Any]:
    steps, space = dict(mostly_random_steps(task.env)), make(task.env).observation_space
    if units := units_of(task, seed):
        steps |= {name: units.value(steps[name], space) for name in ("obs", "new_obs")}
        steps["rewards"] = steps["rewards"] * units.reward
    return steps


def score(task: Task, seed: int, policy: Any) -> float:
    import hookrl

    def played() -> Any:
        env = environment(task, seed)
        return PaidIn(env, task.measure) if task.measure in ("success", "cost") else env

    if task.measure in ("wins", "losses"):
        outcomes = hookrl.evaluate(policy, played, task.episodes, against="random").outcomes
        return round(100 * outcomes[task.measure] / task.episodes, 2)
    # A limit binds the policy that explores, as that is the one whose cost is seen.
    result = hookrl.evaluate(policy, played, task.episodes, explore=task.measure == "cost")
    units = units_of(task, seed) if task.measure == "return" else None
    return round(result.mean_return / (units.reward if units else 1), 2)


def folder_of(task: Task) -> Path:
    return RUNS / re.sub(r"\W+", "-", task.name)


def run_of(task: Task, seed: int) -> Run:
    folder = folder_of(task) / f"seed-{seed}"
    scored = functools.partial(measure, task, seed, folder)
    return Run(task.name, seed, folder, functools.partial(set_up, task), scored)


def set_up(task: Task, seed: int) -> Setup:
    """Up to the row's first measurement."""
    lessons = logs(task, seed) if task.is_offline else functools.partial(environment, task, seed)
    _started[:] = [time.process_time()]
    steps = task.steps if task.halfway_target is None else task.steps // 2
    return Setup(build(task, seed), lessons, steps, None, {"eval_every": 0})


def measure(task: Task, seed: int, folder: Path, policy: Any, setup: Setup) -> dict[str, Any]:
    """Play new episodes with the final policy."""
    import hookrl

    rows = [{key: float(x or "nan") for key, x in row.items()} for row in read_metrics(folder)]
    measured: dict[str, Any] = {}
    if task.algorithm == "auto":
        algorithm, _, hooks = hookrl.recommend(environment(task, seed), task.steps)
        measured["chosen"] = " + ".join([algorithm, *hooks])
    if task.halfway_target is not None:
        measured["halfway"] = score(task, seed, policy)
        rows += hookrl.train(policy, setup.data, setup.steps).metrics
    assert rows[-1]["timestep"] == task.steps
    steps, rates = np.transpose([(row["timestep"], row["steps_per_second"]) for row in rows])
    means = [(int(row["timestep"]), row["episode_return_mean"]) for row in rows]
    # The first misses what a resumed run did before, and the second misses compiling.
    times = time.process_time() - _started[0], np.nansum(np.diff(steps, prepend=0) / rates)
    measured |= {"return": score(task, seed, policy), "seconds": round(max(times), 1)}
    for note, keys in task.replayed_with.items():
        other = build(dataclasses.replace(task, config=task.config | keys), seed)
        other.set_weights(policy.get_weights())
        measured[note] = score(task, seed, other)
    curve = [
        [step, round(mean, 2)] for step, mean in means if task.has_curve and not np.isnan(mean)
    ]
    return {"row": {**measured, "curve": curve}}
