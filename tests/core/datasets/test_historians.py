"""Logs as historians write them: words, gaps, and more Parquet than memory holds."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl.core.datasets.tables import large
from hookrl.core.loop import logged
from hookrl.core.runs import datasets
from support import EAGER, Seen, assert_same_weights, make, refused, told
from support.inside import dataset_columns, store_of

ONE = spaces.Box(-1e6, 1e6, (1,))
MODES = {"mode": ["HOLD", "CHARGE"]}


@pytest.fixture(scope="module")
def policy():
    return make(EAGER, obs=ONE)


def table(tmp_path, rows, **more):
    (path := tmp_path / "log.csv").write_text(f"obs,mode,reward,note\n{rows}")
    return hookrl.read_dataset(path, {"actions": "mode", "terminateds": False}, **more)


@pytest.mark.parametrize("categories", [MODES, {"actions": {"Charge": 1, "hold": 0}}])
def test_words_become_their_numbers_whatever_their_case(categories, policy, tmp_path):
    dataset = table(
        tmp_path, "1,HOLD,0,\n2, charge ,0,x\n3,Hold,0,\n4,HOLD,0,\n", categories=categories
    )
    assert dataset_columns(policy, dataset)["actions"].tolist() == [0, 1, 0]


def test_words_are_never_numbered_by_a_guess(tmp_path):
    with refused("row 2, column 'mode'.* --categories mode=CHARGE,HOLD"):
        table(tmp_path, "1,HOLD,0,\n2,CHARGE,0,\n")
    with refused("row 3, column 'mode': 'CHRAGE' is none of its categories"):
        table(tmp_path, "1,HOLD,0,\n2,CHRAGE,0,\n", categories=MODES)
    with refused("has no heading 'mood'.* Did you mean mode"):
        table(tmp_path, "1,HOLD,0,\n", categories={"mood": ["HOLD"]})
    with refused("have a word twice"):
        table(tmp_path, "1,HOLD,0,\n", categories={"mode": ["HOLD", "hold"]})


def test_a_row_with_a_gap_is_left_out_on_request_and_cuts_its_episode(policy, tmp_path):
    rows = "1,HOLD,0,\n2,HOLD,0,\n3,,0,\n4,HOLD,0,\n5,HOLD,0,\n6,HOLD,0,\n#N/A,HOLD,0,\n8,HOLD,0,\n"
    with refused("row 4, column 'mode': the cell is empty.* --drop-empty"):
        table(tmp_path, rows.replace("#N/A", "7"), categories=MODES)
    with told("2 of 8 rows of .*log.csv have an empty cell"):
        dataset = table(tmp_path, rows, categories=MODES, drop_empty=True)
    columns = dataset_columns(policy, dataset)
    assert np.hstack([columns["obs"], columns["new_obs"]]).tolist() == [[1, 2], [4, 5], [5, 6]]
    assert columns["truncateds"].tolist() == [True, False, True]


@settings(max_examples=60)
@given(
    st.dictionaries(
        st.integers(0, 23), st.sampled_from(["obs", "done", "episode", "t"]), max_size=6
    ),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*have an empty cell")
def test_no_step_leads_across_a_gap_among_machines_that_take_turns(policy, gaps, has_clock):
    frame = pd.DataFrame({"obs": np.arange(24.0), "action": 0, "reward": 0.0, "done": 0.0})
    frame = frame.assign(episode=np.arange(24.0) % 2, t=np.arange(24.0) // 2)
    for row, heading in gaps.items():
        frame.loc[row, heading] = np.nan
    if not has_clock:
        frame, gaps = frame.drop(columns="t"), {row: x for row, x in gaps.items() if x != "t"}
    columns = dataset_columns(policy, hookrl.read_dataset(frame, drop_empty=True))
    found = set(zip(columns["obs"][:, 0], columns["new_obs"][:, 0], strict=True))
    whole = {(row, row + 2) for row in range(22) if not {row, row + 2} & gaps.keys()}
    assert found <= whole
    if not {"episode", "t"} & set(gaps.values()):
        assert found == whole


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """600 rows in files and row groups of odd sizes, as 10 parts of which 3 are held."""
    frame = pd.DataFrame({"obs": np.arange(600.0), "mode": 0, "reward": 1.0, "episode": 0})
    (tmp_path / "logs").mkdir()
    for number, (first, end) in enumerate([(0, 7), (7, 400), (400, 600)]):
        frame[first:end].to_parquet(
            tmp_path / f"logs/{number}.parquet", row_group_size=170, index=False
        )
    monkeypatch.setattr(large, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(large, "_PART_BYTES", 1900)
    for module in (logged, datasets):
        monkeypatch.setattr(module, "PARTS_HELD", 3)
    return hookrl.read_dataset(tmp_path / "logs", {"actions": "mode", "terminateds": False})


@pytest.mark.slow
def test_a_large_folder_passes_through_a_small_store(folder):
    seen = Seen("obs", "new_obs")
    policy = make(EAGER | {"train_batch_size": 20}, [seen], obs=ONE)
    hookrl.train(policy, folder, 40)
    obs, new_obs = (
        np.concatenate([x[name] for x in seen.batches[-40:]]) for name in ("obs", "new_obs")
    )
    assert (new_obs == obs + 1).all()
    assert set(obs.ravel() // 60) == set(range(10))
    assert store_of(policy).capacity == 180
    assert folder.spaces()[0] == spaces.Discrete(600)


@pytest.mark.slow
def test_a_run_on_it_resumes_to_the_same_weights(folder, tmp_path):
    whole, half = (make({"train_batch_size": 20}, obs=ONE) for _ in range(2))
    hookrl.train(whole, folder, 40)
    hookrl.train(half, folder, 15, out=tmp_path / "run")
    assert_same_weights(hookrl.resume(tmp_path / "run", 40).policy, whole)
    (tmp_path / "logs/0.parquet").unlink()
    with refused("was trained on another dataset|don't fit"):
        hookrl.resume(tmp_path / "run", 50)


def test_a_use_that_needs_it_whole_says_so(folder, monkeypatch):
    assert len(folder.whole().column("obs")) == 600
    monkeypatch.setattr(large, "memory_limit", lambda: 1000)
    with refused("too much to hold in memory"):
        folder.whole()
