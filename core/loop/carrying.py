"""Carries a policy's replay over to a group with other lanes, episode by episode."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import HookRLError
from hookrl.core.batch.schema import CLOCK
from hookrl.core.loop.group import BEGIN, Group
from hookrl.core.replay.sources import Rollouts
from hookrl.core.replay.store import Store
from hookrl.core.xla.compiling import Compiled
from hookrl.core.xla.control_flow import repeat


class _Piece(NamedTuple):
    """The steps of one episode that a lane has, from the time `first` up to `end`."""

    lane: int
    first: int
    end: int
    is_start: bool


def replays(group: Group) -> bool:
    """Whether it learns from steps of earlier iterations."""
    return not all(isinstance(source, Rollouts) for source in group.experience.sources)


def check_carrying(new: Group) -> None:
    if CLOCK in new.store.specs:
        raise HookRLError(
            "The number of copies or their agents have changed, and replay cannot follow, as hooks "
            "read other agents' steps from it. Pass the same kind of env as before. To start with "
            "empty replay instead, save the policy and load it again."
        )


def carry_replay(old: Group, new: Group) -> None:
    """`new` has no steps yet. The scale of the return has seen these already."""
    if int(old.phase) <= BEGIN and np.any(old.store.fresh_steps()):
        old.finish_fragment_now()
    schema = new.experience.schema
    # An episode whose start is gone counts its steps anew, unless a hook would be misled by that.
    needs_starts = "t" in schema.learning_reads and "state_in" not in schema.decided
    plan = _plan(list(_pieces(old.store)), new.store, needs_starts)
    lanes = tf.range(new.num_lanes, dtype=tf.int64)

    def copy_step(place: tf.Tensor) -> None:
        times, old_lanes, t, episodes, is_last, live = tf.unstack(place, axis=1)
        rows, live = old.store.rows(times, old_lanes), live > 0
        step = {name: rows.column(name) for name in new.store.specs}
        step |= {"t": tf.cast(t, tf.int32), "eps_id": tf.cast(episodes, tf.int32)}
        step["truncateds"] |= (is_last > 0) & ~step["terminateds"]
        postprocessed = {name: rows.postprocessed(name) for name in schema.postprocessed}
        new.store.add_postprocessed(new.store.count.read_value(), lanes, postprocessed, live)
        new.experience.add(step, live)

    def copy(places: tf.Tensor) -> None:
        def copy_one(time: tf.Tensor) -> tf.Tensor:
            copy_step(places[time])
            return time + 1

        repeat(lambda time: time < len(plan), copy_one, 0)
        new.store.end_fragment()

    if len(plan):
        Compiled(copy, eager=False, jit=True)(tf.constant(plan))


def _pieces(store: Store) -> Iterator[_Piece]:
    spans = zip(store.span().first.numpy().tolist(), store.count.numpy().tolist(), strict=True)
    for lane, (oldest, end) in enumerate(spans):
        t = store.steps_into_episodes(lane, oldest, end)
        starts = [0, *(np.flatnonzero(t[1:] == 0) + 1).tolist()] if len(t) else []
        for first, stop in zip(starts, [*starts[1:], len(t)], strict=False):
            yield _Piece(lane, oldest + first, oldest + stop, t[first] == 0)


def _plan(pieces: list[_Piece], store: Store, needs_starts: bool) -> Any:
    """For each time and lane of `store`, what `copy_step` takes.

    The oldest episodes come first, each in the emptiest lane. One that doesn't fit is divided.
    """
    ends = {piece.lane: piece.end for piece in pieces}
    pieces = sorted(pieces, key=lambda piece: piece.first - ends[piece.lane])
    filled, placed = [(0, lane) for lane in range(store.num_envs)], []
    for piece in pieces:
        first = piece.first if piece.is_start or not needs_starts else piece.end
        while first < piece.end:
            time, lane = filled[0]
            length, room = piece.end - first, store.capacity - time
            if room > 0 and not needs_starts:
                length = min(length, room)
            heapq.heapreplace(filled, (time + length, lane))
            placed.append((time, lane, piece.lane, first, length))
            first += length
    plan = np.zeros([max(filled)[0], store.num_envs, 6], np.int64)
    for number, (time, lane, old_lane, first, length) in enumerate(placed):
        t = np.arange(length)
        # No later episode has a negative id.
        place = first + t, old_lane, t, -1 - number, t == length - 1, 1
        plan[time : time + length, lane] = np.stack(np.broadcast_arrays(*place), 1)
    return plan
