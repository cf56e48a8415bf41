"""A run's evaluations: their limit of steps, and the statistics of the environment's wrappers."""

import functools
import math

from gymnasium.wrappers import NormalizeObservation

import hookrl
from hookrl.core.runs import train
from support import AT_ONCE, EAGER, close, make, told
from support.envs import Counter

QUICK = {**AT_ONCE, **EAGER}
ENDLESS = functools.partial(Counter, (10**9,))


def test_a_limit_cuts_each_episode_and_holds_after_a_resume(tmp_path):
    settings = {"eval_every": 2, "eval_episodes": 1, "eval_max_episode_steps": 3}
    with told("after 3 steps, and was cut"):
        first = hookrl.train(make(QUICK, env=Counter()), ENDLESS, 2, out=tmp_path, **settings)
        second = hookrl.resume(tmp_path, steps=4, env=ENDLESS)
    assert [each.metrics[-1]["eval_return_mean"] for each in (first, second)] == [6, 6]


def test_an_endless_episode_gives_no_return_and_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(train, "MAX_EPISODE_STEPS", 4)
    with told("after 4 steps.*eval_max_episode_steps.*left out"):
        result = hookrl.train(make(QUICK, env=Counter()), ENDLESS, 4, eval_every=2, eval_episodes=1)
    assert result.steps == 4 and math.isnan(result.metrics[-1]["eval_return_mean"])


def test_the_statistics_of_a_wrapper_are_saved_with_the_policy(tmp_path):
    def normalised():
        return NormalizeObservation(Counter((2,)))

    policy = make(QUICK, env=normalised())
    hookrl.train(policy, normalised, 2)
    policy.save(tmp_path)
    # Training has seen the steps 0, 1, 2 and 0, whose mean is 3/4 and whose variance is 11/16.
    seen = hookrl.collect(hookrl.load(tmp_path), normalised, 1)["obs"][:, 1]
    close(seen, [(step - 0.75) / math.sqrt(11 / 16) for step in (0, 1)], atol=1e-3)
