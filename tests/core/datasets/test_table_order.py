"""Which of a table's rows follow one another."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl import HookRLError
from hookrl.core.datasets.columns import read_steps
from hookrl.core.policy.policy import parts_of
from support import EAGER, make


@pytest.fixture(scope="module")
def policy():
    return make(EAGER)


def log(**columns):
    """Each row's observation is its number."""
    rows = np.arange(len(next(iter(columns.values()))))
    return pd.DataFrame({"obs_0": rows, "obs_1": 0, "action": 0, "reward": 0, "done": 0} | columns)


def transitions(policy, source, mapping=None):
    """Such as "01 12", from the first row to the second and from there to the third."""
    steps = read_steps(parts_of(policy), hookrl.read_dataset(source, mapping))
    pairs = zip(steps["obs"][:, 0], steps["new_obs"][:, 0], strict=True)
    return " ".join(f"{now:.0f}{new:.0f}" for now, new in pairs)


def days(*numbers, spelling="%Y-%m-%d"):
    return [datetime.date(2025, 1, number).strftime(spelling) for number in numbers]


SECONDS = [f"2025-01-01T00:{x}" for x in ("00:02", "00:01", "00:00", "08:20", "08:21")]
CASES = {
    "joined logs": ({"episode": [0, 0, 1, 1, 0, 0]}, "01 45 23"),
    "episodes that take turns": ({"episode": [0, 1, 0, 1, 0, 0]}, "02 24 45 13"),
    "blocks and a clock": ({"episode": [0, 0, 1, 1, 0], "t": [0, 1, 0, 1, 2]}, "01 14 23"),
    "a clock that starts again": ({"t": [0, 1, 2, 0, 1]}, "01 12 34"),
    "and after an end": (
        {"episode": [0] * 4, "t": [0, 1, 0, 1], "done": [0, 1, 0, 0]},
        "01 11 23",
    ),
    "each with its own clock": ({"t": [0.1, 1.1, 0.2, 1.2], "done": [0, 1, 0, 0]}, "01 11 23"),
    "and one id": (
        {"episode": [0] * 4, "t": [0.1, 1.1, 0.2, 1.2], "done": [0, 1, 0, 0]},
        "01 11 23",
    ),
    "seconds since 1970": ({"timestamp": 1.7e9 + np.array([9, 5, 2])}, "21 10"),
    "a gap": ({"t": [0, 1, 2, 500, 501]}, "01 12 34"),
    "one missing row": ({"step": [0, 1, 2, 4, 5]}, "01 12 34"),
    "a clock that wavers": ({"t": [0, 1.1, 2, 3.05, 3.9]}, "01 12 23 34"),
    "events": ({"t": [0, 1, 8, 11, 11.2, 900]}, "01 12 23 34"),
    "two paces": (
        {"episode": [0] * 4 + [1] * 4, "t": [0, 1, 2, 3, 0, 60, 120, 180]},
        "01 12 23 45 56 67",
    ),
    "backwards": ({"t": [2, 1, 0]}, "21 10"),
    "in capitals": ({"T": [2, 1, 0]}, "21 10"),
    "ISO text": ({"t": SECONDS}, "21 10 34"),
    "timestamps": ({"Timestamp": pd.to_datetime(SECONDS, utc=True)}, "21 10 34"),
    "durations": ({"t": pd.to_timedelta([2, 1, 0, 500, 501], "s")}, "21 10 34"),
    "summer time": ({"t": ["2025-03-30 03:00+02:00", "2025-03-30 01:00+01:00"]}, "10"),
    "date and time": (
        {"date": days(2, 1, 1, 2), "time": ["00:00", "23:00", "22:00", "09:00"]},
        "21 10",
    ),
    "working days": ({"date": days(2, 3, 6, 7, 20)}, "01 12 23"),
    **{
        spelling: ({"t": days(13, 12, 11, 25, 26, spelling=spelling)}, "21 10 34")
        for spelling in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y")
    },
    "a temperature": ({"T": [22, 21, 20]}, "01 12"),
    "a time that was needed": ({"time": [0.31, 0.12, 0.57, 0.2]}, "01 12 23"),
    "a date that repeats": ({"date": days(2, 2, 1)}, "01 12"),
    "ids that differ in case and are apart": ({"episode": [*"aabbAA"]}, "01 23 45"),
    "and have the same steps": ({"episode": [*"aaAA"], "t": [0, 1, 0, 1]}, "01 23"),
    "a counter within the episode": ({"episode_t": [0, 1, 0, 1], "done": [0, 1, 0, 0]}, "01 11 23"),
    **{
        heading: ({heading: [7, 7, 8, 8]}, "01 23")
        for heading in ("episode_number", "trajectory", "Episode No.", "traj_id", "episode_index")
    },
}


@pytest.mark.parametrize("case", CASES)
def test_the_transitions_of_a_log(policy, case, tmp_path):
    columns, expected = CASES[case]
    log(**columns).to_parquet(tmp_path / "log.parquet")
    assert transitions(policy, tmp_path / "log.parquet") == expected
    if case != "durations":
        log(**columns).to_csv(tmp_path / "log.csv")
        assert transitions(policy, tmp_path / "log.csv") == expected


def test_the_time_may_take_two_headings(policy):
    frame = log(day=[2, 1, 1, 2, 9], hour=[0, 23, 22, 1, 2])
    assert transitions(policy, frame, {"t": ["day", "hour"]}) == "21 10 03"


def test_ids_and_times_in_the_index(policy, tmp_path):
    frame = log(episode=[0, 0, 1, 1], t=[1, 0, 0, 1])
    frame.set_index(["episode", "t"]).to_parquet(tmp_path / "log.parquet")
    assert transitions(policy, tmp_path / "log.parquet") == "10 23"
    frame = log(shop=[*"aabb"], day=[0, 1, 0, 1]).set_index(["shop", "day"])
    with pytest.raises(HookRLError, match="--column eps_id=shop"):
        transitions(policy, frame)
    assert transitions(policy, frame, {"eps_id": "shop"}) == "01 23"


def test_ids_stay_text(policy, tmp_path):
    log(episode=["1.1", "1.1", "1.10", "1.10"]).to_csv(tmp_path / "log.csv")
    assert transitions(policy, tmp_path / "log.csv") == "01 23"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"t": [0, 1, 1, 2]}, r"row 2, column 't': its episode has that step twice"),
        ({"t": [2, 1, 1, 0]}, r"row 2, column 't': its episode has that step twice"),
        ({"episode": [0, 0, 1, 0, 0], "t": [0, 1, 0, 0, 1]}, r"row 3, column 't'.*twice"),
        ({"t": [20.5, 19.1, 22.8, 21.0]}, r"out of order.*t=t.*t=false"),
        ({"t": ["01/02/2025", "01/03/2025"]}, r"row 0.*'01/02/2025' is ambiguous"),
        ({"t": ["2025-01-01", "soon"]}, r"row 1.*'soon' is not a date"),
        ({"episode": [*"aaAa"]}, r"row 2, column 'episode'.*only in case from that of row 1"),
        ({"run_id": [*"aabb"]}, r"'run_id' is not read.*eps_id=run_id.*eps_id=false"),
        ({"epsiode": [0, 1, 0, 1]}, r"'epsiode' is not read"),
        ({"truncatd": [0, 1, 0, 0]}, r"'truncatd' is not read.*truncateds=truncatd"),
    ],
)
def test_an_order_in_doubt_is_refused_only_if_the_policy_needs_it(policy, columns, message):
    with pytest.raises(HookRLError, match=message):
        transitions(policy, frame := log(**columns))
    alone = read_steps(parts_of(policy), hookrl.read_dataset(frame), {"obs"})
    assert len(alone["obs"]) == len(frame)


def test_the_user_may_say_that_a_column_is_neither_id_nor_time(policy):
    frame = log(t=[5, 5, 2], session=[*"aab"])
    assert transitions(policy, frame, {"t": False, "eps_id": False}) == "01 12"


def test_rows_with_their_own_next_observations_are_never_in_doubt(policy):
    frame = log(t=[0, 0, 9], run=[*"aab"], next_obs_0=[1, 2, 3], next_obs_1=0)
    assert transitions(policy, frame) == "01 12 23"


@settings(max_examples=20)
@given(st.permutations(range(9)))
def test_rows_in_any_order_give_the_same_transitions(policy, order):
    frame = log(episode=[*"aaaaabbbb"], t=[0, 1, 2, 7, 8, 0, 1, 2, 3]).iloc[order]
    assert sorted(transitions(policy, frame).split()) == ["01", "12", "34", "56", "67", "78"]
