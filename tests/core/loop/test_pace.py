"""How many updates one call of a program makes. The clock here is made up, so nothing is timed."""

import types

import pytest

import hookrl
from hookrl.core.loop.program import Program
from hookrl.core.policy.policy import parts_of
from hookrl.core.runs import session
from support import make
from support.envs import Counter


@pytest.mark.slow
@pytest.mark.parametrize(
    ("for_a_call", "for_an_update", "most_updates"),
    [(0.5, 0.125, 36), (0.0, 0.0625, 4), (0.0, 2.0, 1)],
)
def test_a_call_is_short_unless_that_would_waste_the_time(
    for_a_call, for_an_update, most_updates, monkeypatch
):
    # A call aims at 0.25 s, or at ten times its fixed cost: 5 s = 0.5 + 36 × 0.125.
    config = {"execution": "fused", "rollout_fragment_length": 4, "num_epochs": 300}
    policy, now, made = make(config, algorithm="reinforce", env=Counter((2,))), [0.0], []
    updates = parts_of(policy).counters.num_grad_updates

    def run(program, until, max_updates, real=Program.run):
        before = int(updates)
        real(program, until, max_updates)
        made.append(int(updates) - before)
        now[0] += for_a_call + for_an_update * made[-1]

    monkeypatch.setattr(Program, "run", run)
    monkeypatch.setattr(session, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    hookrl.train(policy, Counter((2,)), 4)
    assert sum(made) == 300 and most_updates - 1 <= max(made[5:]) <= most_updates
