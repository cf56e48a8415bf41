"""Whatever the order of the calls, each step reaches one lane once, with its own reward."""

import json
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hookrl.core.live.dealer import Dealer
from hookrl.core.live.journal import Journal
from hookrl.core.live.ledger import Finished, Ledger
from support import refused


def play(random, divisible, lanes, drops):
    """Returns the events, the ledger, the lanes' steps, and each decision's next one."""
    events, owed, last, following = [], [], {}, {}
    ledger = Ledger(2, divisible, lambda event: events.append(json.loads(json.dumps(event))))
    dealer = Dealer(lanes, 4, divisible)

    def deal(is_last=False):
        while ledger.complete:
            if isinstance(each := ledger.complete.popleft(), Finished):
                dealer.piles[each.episode].is_finished = True
            else:
                dealer.add(each)
        dealer.deal(is_last)

    def end(name):
        ledger.end(name, b"..", truncated=False)
        following[last.pop(name)] = b".."

    for _ in range(300):
        name, choice = random.choice("abc"), random.random()
        last = {each: id for each, id in last.items() if each in ledger.open}
        if choice < 0.5:
            row = ledger.next_id.to_bytes(2)
            following[last.get(name)] = row
            owed.append(id := ledger.act(name, 0.0, row, b""))
            last[name] = id
        elif choice < 0.9 and owed:
            if (id := owed.pop(random.randrange(len(owed)))) in ledger.waiting:
                ledger.report(id, float(id))
        elif choice < 0.93 and name in last:
            end(name)
        elif choice < 0.95 and drops and ledger.waiting:
            ledger.drop_oldest()
        deal()
    for name in list(ledger.open):
        end(name)
    for id in (id for id in owed if id in ledger.waiting):
        ledger.report(id, float(id))
    deal(is_last=True)
    return events, ledger, dealer, following


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.booleans(), st.integers(1, 3), st.booleans())
def test_every_step_is_dealt_once_or_counted_as_dropped(random, divisible, lanes, drops):
    events, ledger, dealer, following = play(random, divisible, lanes, drops)
    steps = [step for queue in dealer.queues for step in queue]
    ids = [int.from_bytes(step.decided) for step in steps]
    assert len(set(ids)) == len(ids) == dealer.held == ledger.next_id - ledger.dropped - dealer.lost
    assert [(step.reward, step.following) for step in steps] == [(x, following[x]) for x in ids]
    assert not (ledger.waiting or ledger.stories) and (drops or not ledger.dropped)
    for queue in [] if divisible else map(list, dealer.queues):
        for before, step in zip([None, *queue], queue, strict=False):
            assert step.t == 0 or before[:2] == (step.episode, step.t - 1)
    again = Ledger(2, divisible, pytest.fail)
    for event in events:
        again.apply(event)
    assert set(steps) <= set(again.complete) and again.dropped == ledger.dropped


def test_a_line_that_a_kill_has_cut_is_passed_over_and_other_damage_is_named(tmp_path):
    journal = Journal(tmp_path)
    journal.add(["a"])
    journal.turn()
    journal.add(["b"])
    journal.close()
    (file := tmp_path / "journal/000001.jsonl").write_bytes(file.read_bytes() + b'["c"')
    assert [list(Journal(tmp_path).events_from(x)) for x in (0, 1)] == [[["a"], ["b"]], [["b"]]]
    file.write_bytes(file.read_bytes() + b"\n")
    with refused("Line 2 of .*000001.jsonl is damaged"):
        list(Journal(tmp_path).events_from(0))


def test_whole_episodes_that_come_one_by_one_fill_all_lanes_evenly():
    dealer = Dealer(3, 4, divisible=False)
    for episode, length in enumerate([4, 1, 2, 2, 2, 1]):
        for t in range(length):
            dealer.add(types.SimpleNamespace(episode=episode, t=t))
        dealer.piles[episode].is_finished = True
        dealer.deal()
    episodes = [[step.episode for step in queue] for queue in dealer.queues]
    assert episodes == [[0, 0, 0, 0], [1, 3, 3, 5], [2, 2, 4, 4]]
