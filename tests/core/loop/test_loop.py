"""A loop from the few things that it uses, with no policy, no hooks and no environment."""

import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl.core.batch.derived import RewardClipper
from hookrl.core.batch.schema import FLOAT, INT, Schema
from hookrl.core.loop.experience import Experience
from hookrl.core.loop.feeds import Feed
from hookrl.core.loop.group import Group, StatSums, TargetUpdates
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Program, Workload
from hookrl.core.loop.schedule import COLLECT, Clock, Step
from hookrl.core.ops.nests import zeros
from hookrl.core.parts.learner import Update
from hookrl.core.parts.state import Counters, RandomStreams
from hookrl.core.parts.targets import Targets
from hookrl.core.xla.faults import Faults
from support import MODES


class Summing:
    """Stands in for a learner. It adds up the rewards that it is given."""

    postprocesses = relabels = False

    def __init__(self, counters):
        self.counters, self.total = counters, tf.Variable(0.0)

    def observe(self, batch):
        pass

    def move_statistics(self, left):
        pass

    def update(self, batch, own_batches, left, needs_stats):
        self.total.assign_add(tf.reduce_sum(batch["rewards"]))
        self.counters.num_grad_updates.assign_add(1)
        return Update([], {}, {}, {}, skipped=tf.constant(0.0), rows=0)


class Counting(Feed):
    """Pays each lane of each group the number of the step."""

    def __init__(self, loop):
        super().__init__(loop.clock)
        self.loop, self.steps = loop, tf.Variable(0)

    def piece(self, compiled):
        @compiled
        def collect():
            number = self.steps.assign_add(1)
            return self.loop.record([step_of(group, number) for group in self.loop.groups])

        return collect


def step_of(group, number):
    columns = zeros(group.experience.schema.stored_specs(), group.num_lanes)
    columns["rewards"] += tf.cast(number, tf.float32)
    return Step(columns, tf.ones([group.num_lanes], tf.bool))


def summing_group(lanes, fragment_length, epochs, faults):
    config = hookrl.RolloutConfig(rollout_fragment_length=fragment_length, num_epochs=epochs)
    clipper = RewardClipper(Schema(FLOAT, INT))
    experience = Experience(hookrl.Rollouts(config, lanes, 1), clipper, None, 1.0, fragment_length)
    counters = Counters()
    learner, targets = Summing(counters), TargetUpdates(Targets(), counters, config)
    return Group(experience, learner, targets, counters, RandomStreams(), faults, []), learner


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_each_group_learns_from_its_own_lanes_at_its_own_pace(mode):
    faults = Faults()
    first, first_learner = summing_group(lanes=1, fragment_length=2, epochs=1, faults=faults)
    second, second_learner = summing_group(lanes=3, fragment_length=5, epochs=2, faults=faults)
    loop = Loop(Clock(first.counters.timestep, [faults]), [first, second])
    program = Program(loop, Counting(loop), Workload(mode))

    program.run(until=11, max_updates=3)
    # The first group has learnt after the steps 2 and 4, and the second once after step 5.
    assert (first_learner.total, second_learner.total) == (1 + 2 + 3 + 4, 3 * 15)
    assert first.phase == COLLECT and not loop.between_steps

    program.run(until=11, max_updates=100)
    assert (first_learner.total, second_learner.total) == (55, 2 * 3 * 55)
    assert [int(group.counters.timestep) for group in loop.groups] == [11, 33]
    assert loop.between_steps and program.mode == mode


def test_a_failed_check_halts_the_schedule():
    faults = Faults()
    group, learner = summing_group(lanes=1, fragment_length=1, epochs=1, faults=faults)
    loop = Loop(Clock(group.counters.timestep, [faults]), [group])
    feed = Counting(loop)
    faults.check(False, "It is broken.")
    Program(loop, feed, Workload("eager")).run(until=5, max_updates=5)
    assert (feed.steps, learner.total) == (0, 0)
    with pytest.raises(hookrl.HookRLError, match="At step 1: It is broken"):
        feed.raise_fault()


def test_sums_of_stats_come_back_by_name():
    saved, restored = StatSums(["a", "b"]), StatSums(["b", "new", "a"])
    for a, b in [(1.0, 10.0), (3.0, 30.0)]:
        saved.add(Update([], {"a": a, "b": b}, {}, {}, skipped=tf.constant(0.0), rows=0))
    restored.restore(saved.values())
    means = restored.take()
    assert (means["a"], means["b"]) == (2, 20) and np.isnan(means["new"])
