"""CSV files, Parquet files and data frames as datasets."""

import sys

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import hookrl
from hookrl import HookRLError
from hookrl.core.policy.policy import internals_of
from support import EAGER, close, make, told

COLUMNS = {"obs": ["stock", "price"], "actions": "order", "rewards": "profit", "eps_id": "shop"}
LINES = [
    "shop,stock,price,order,profit,done,note",
    "a,1,0.5,1,1250.5,false,fine",
    "a,2,1.5,0,-2,false,café",
    "a,3,2.5,1,3,true,",
    "b,4,3.5,0,4,false,x",
    "b,5,4.5,1,5,false,y",
]
CLEAN = "\n".join(LINES) + "\n"
# The last row has no next one, and is no termination.
STEPS = {
    "obs": [[1, 0.5], [2, 1.5], [3, 2.5], [4, 3.5]],
    "new_obs": [[2, 1.5], [3, 2.5], [3, 2.5], [5, 4.5]],
    "actions": [1, 0, 1, 0],
    "rewards": [1250.5, -2, 3, 4],
    "terminateds": [0, 0, 1, 0],
    "truncateds": [0, 0, 0, 1],
    "t": [0, 1, 2, 0],
}


@pytest.fixture(scope="module")
def policy():
    return make(EAGER)


def read(policy, source, columns=COLUMNS):
    return internals_of(policy).datasets.read(hookrl.read_dataset(source, columns))


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "log.csv").write_bytes(text.encode(encoding))
    return tmp_path / "log.csv"


def assert_steps(columns, expected=STEPS):
    for name, values in expected.items():
        close(np.asarray(columns[name], float), values)


SAVED_AS = {
    "clean": CLEAN,
    "crlf and a mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"').replace("-2", "−2"),
    "accounts": CLEAN.replace("1250.5", "$1250.5").replace("-2", "(2)"),
    "a sign at the end": CLEAN.replace("-2", "2-").replace("3.5", "３.５"),
    "title and empty rows": "Orders, by shop\n\n" + CLEAN.replace("\nb,4", "\n,,,,,,\n\nb,4"),
    "capitals and spaces": CLEAN.upper().replace(",", ", "),
    "a separator at each row's end": "\n".join([LINES[0], *(f"{x}," for x in LINES[1:])]),
    "two files joined": "\n".join([*LINES[:4], LINES[0], *LINES[4:]]),
    "interleaved": "\n".join(LINES[i] for i in (0, 1, 4, 2, 5, 3)),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it(policy, form, tmp_path):
    assert_steps(read(policy, written(tmp_path, SAVED_AS[form])))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings(policy, encoding, tmp_path):
    assert_steps(read(policy, written(tmp_path, CLEAN, encoding)))


def test_a_data_frame_and_a_parquet_file_with_arrays_in_cells(policy, tmp_path):
    frame = pd.read_csv(written(tmp_path, CLEAN))
    assert_steps(read(policy, frame))
    frame["state"] = frame[["stock", "price"]].to_numpy().tolist()
    frame.to_parquet(tmp_path / "log.parquet")
    assert_steps(read(policy, tmp_path / "log.parquet", {**COLUMNS, "obs": "state"}))


def test_usual_names_need_no_mapping_and_numbered_ones_are_in_order(tmp_path):
    text = "Episode,obs_10,obs_9,Action,reward,next_obs_9,next_obs_10,terminated\n"
    path = written(tmp_path, text + "x,2,1,0,7,3,4,0\nx,4,3,1,8,5,6,0\n")
    expected = {"obs": [[1, 2], [3, 4]], "new_obs": [[3, 4], [5, 6]], "rewards": [7, 8]}
    policy = make(EAGER)
    assert_steps(read(policy, path, None), expected)
    hookrl.train(policy, str(path), 1)
    hookrl.train(policy, pd.read_csv(path), 1)
    assert policy.num_grad_updates == 2


def test_cloning_needs_no_next_row_and_keeps_every_step(tmp_path):
    columns = read(make(EAGER, algorithm="bc"), written(tmp_path, CLEAN))
    assert columns["actions"].tolist() == [1, 0, 1, 0, 1]


def test_a_column_of_steps_orders_a_sorted_file(policy, tmp_path):
    path = written(tmp_path, "\n".join(LINES[i] for i in (0, 3, 1, 5, 2, 4)))
    assert_steps(read(policy, path, {**COLUMNS, "t": "stock"}))
    with pytest.raises(HookRLError, match=r"row 3, column 'order'.*twice"):
        read(policy, path, {**COLUMNS, "t": "order"})


def test_nested_spaces_shapes_and_an_action_mask():
    space = spaces.Dict(grid=spaces.Box(0, 9, (2, 2)), day=spaces.Discrete(7))
    frame = pd.DataFrame({f"g{i}": [i, i + 4] for i in range(4)})
    frame = frame.assign(weekday=[5, 6], order=[1, 0], may_0=["no", "yes"], may_1=True, done=[0, 1])
    columns = {"obs": {"grid": "g*", "day": "weekday"}, "actions": "order", "action_mask": "may_*"}
    policy = make(EAGER, ["action_mask"], space)
    steps = read(policy, frame.assign(reward=1), columns)
    assert steps["new_obs"]["grid"][0].tolist() == [[4, 5], [6, 7]]
    assert steps["action_mask"].tolist() == [[False, True], [True, True]]
    assert steps["new_action_mask"][0].tolist() == [True, True]
    with pytest.raises(HookRLError, match=r"has 7, outside Discrete\(7\) in row 1"):
        read(policy, frame.assign(reward=1, weekday=[5, 7]), columns)


def test_episodes_without_flags_count_as_cut_short(policy, tmp_path):
    with told("no column terminateds, so each of its episodes counts as cut"):
        steps = read(policy, written(tmp_path, CLEAN.replace("done", "checked")))
    assert_steps(steps, {"rewards": [1250.5, -2, 4], "truncateds": [0, 1, 1], "terminateds": 0})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,2,1.5", "a,2,", r"row 5, column 'price': the cell is empty"),
        ("a,2,1.5", ",2,1.5", r"row 5, column 'shop': the cell is empty"),
        ("a,2,1.5", "a,2,n/a", r"row 5, column 'price': 'n/a' is not a finite number"),
        ("a,2,1.5", "a,inf,1.5", r"row 5, column 'stock': 'inf' is not"),
        ("a,2,1.5", 'a,2,"1,5"', r"row 5, column 'price': '1,5' is not"),
        ("b,4,3.5,0", "b,4,3.5,2", r"actions \('order'\) is 2.0 in row 7, which is outside"),
        ("3,true", "3,2", r"dones \('done'\) is 2 in row 6"),
        ("false,x", "false,x,y", r"row 7 has more cells"),
        ("b,5,4.5,1,5,false,y", "b,5,4.5", r"row 8, column 'order': the cell is empty"),
        ("price,order", "prise,order", r"no heading 'price', for obs. Did you mean prise"),
        ("done,note", "done,price", r"heading 'price' twice"),
    ],
)
def test_a_gap_or_a_bad_value_gets_its_row_and_column(policy, old, new, message, tmp_path):
    with pytest.raises(HookRLError, match=message):
        read(policy, written(tmp_path, "A title\n\n" + CLEAN.replace(old, new)))


def test_a_comma_that_could_mean_either_is_refused(tmp_path):
    with pytest.raises(HookRLError, match=r"row 2, column 'x': '1,250' has a decimal comma, or"):
        hookrl.read_dataset(written(tmp_path, "x;y\n1,250;1\n"), {"obs": "x"})
    for other, value in (("0,5", 1.25), ("0.5", 1250)):
        dataset = hookrl.read_dataset(written(tmp_path, f"x;y\n1,250;{other}\n"), {"obs": "x"})
        assert dataset.column("obs").item() == value


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=4), st.booleans())
def test_numbers_come_back_as_they_were_written(numbers, has_commas):
    text = [repr(x).replace(".", "," if has_commas else ".") for x in [0.5, *numbers]]
    dataset = hookrl.read_dataset(pd.DataFrame({"r": text}), {"rewards": "r"})
    assert dataset.column("rewards").tolist() == [0.5, *numbers]


def test_what_is_no_table_is_named(tmp_path, monkeypatch):
    for source, message in (
        (tmp_path / "none.csv", "Cannot read the dataset"),
        (written(tmp_path, LINES[0]), "no rows"),
        ({"obs": [1]}, "mapping of columns is for a CSV"),
    ):
        with pytest.raises(HookRLError, match=message):
            hookrl.read_dataset(source, COLUMNS)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(HookRLError, match=r"hookrl\[tables\]"):
        hookrl.read_dataset(tmp_path / "log.csv")


def test_fitted_q_evaluation_reads_a_table():
    frame = pd.DataFrame(
        {"x": 1.5, "y": 0.5, "action": [0, 1] * 4, "reward": 2, "done": 1, "z": "a"}
    )
    dataset = hookrl.read_dataset(frame, {"obs": ["x", "y"]})
    close(hookrl.fitted_q_evaluation(make(), dataset, 500), 2, atol=0.05)
