"""CSV files, Parquet files and data frames as datasets."""

import bz2
import gzip
import lzma
import sys
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import hookrl
from hookrl import HookRLError
from hookrl.core.datasets.columns import read_steps
from hookrl.core.datasets.files import is_dataset
from hookrl.core.policy.policy import parts_of
from support import EAGER, close, make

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
    return read_steps(parts_of(policy), hookrl.read_dataset(source, columns))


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
    "a loss in a currency": CLEAN.replace("-2", "($2.00)").replace(",3,t", ",$3,t"),
    "flags as letters": CLEAN.replace("false", "f").replace("true", "t"),
    "a mark before the header": "# " + CLEAN,
    "spaces and a mark": "# " + CLEAN.replace(",", " "),
    "an unnamed index": "\n".join(f"{i - 1 if i else ''},{x}" for i, x in enumerate(LINES)),
    "numbered by R": "\n".join(f"{i},{x}z" if i else x for i, x in enumerate(LINES)),
    "a row of totals": CLEAN + "Total,15,12.5,3,1260.5,,\n",
    "a line break in a heading": CLEAN.replace("note", '"a\nnote"'),
    "an id as a float": CLEAN.replace("a,2", "1.0,2").replace("\na,", "\n1,"),
    "interleaved": "\n".join(LINES[i] for i in (0, 1, 4, 2, 5, 3)),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it(policy, form, tmp_path):
    assert_steps(read(policy, written(tmp_path, SAVED_AS[form])))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_other_encodings(policy, encoding, tmp_path):
    text = CLEAN.replace("\na,", "\nBär,").replace("\nb,", "\nBör,").replace("stock", "Stück")
    path = written(tmp_path, text.replace("1250.5", "1250.5 €").replace("true", "0"), encoding)
    steps = read(policy, path, {**COLUMNS, "obs": ["Stück", "price"]})
    assert_steps(steps, {"rewards": [1250.5, -2, 4], "t": [0, 1, 0]})


def test_accents_in_either_unicode_form_are_the_same(policy, tmp_path):
    text = CLEAN.replace("\na,", "\nä,").replace("stock", "Stück")
    text = unicodedata.normalize("NFD", text[:55]) + text[55:]
    assert_steps(read(policy, written(tmp_path, text), {**COLUMNS, "obs": ["Stück", "price"]}))


def test_compressed_files(policy, tmp_path):
    for ending, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        (tmp_path / f"log.csv.{ending}").write_bytes(module.compress(CLEAN.encode()))
    with zipfile.ZipFile(tmp_path / "log.csv.zip", "w") as archive:
        archive.writestr("log.csv", CLEAN)
    for ending in ("gz", "bz2", "xz", "zip"):
        assert_steps(read(policy, tmp_path / f"log.csv.{ending}"))
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-20])
    with pytest.raises(HookRLError, match=r"Cannot read the dataset.*ended before"):
        read(policy, tmp_path / "cut.csv.gz")


def test_a_partitioned_folder_is_read_in_the_order_of_its_numbers(policy, tmp_path):
    frame = pd.read_csv(written(tmp_path, CLEAN)).assign(day=[2, 10, 10, 2, 10])
    frame.to_parquet(tmp_path / "logs", partition_cols=["shop", "day"])
    (tmp_path / "logs/_SUCCESS").touch()
    assert_steps(read(policy, tmp_path / "logs"))
    frame.set_index(["shop", "stock"]).to_parquet(tmp_path / "indexed", partition_cols=["shop"])
    assert_steps(read(policy, tmp_path / "indexed"))
    assert is_dataset(str(tmp_path / "logs"))


def test_cells_that_hold_matrices_and_structs(tmp_path):
    grids = [[[0, 1, 2], [3, 4, 5]], [[6, 7, 8], [9, 9, 9]]]
    states = [{"grid": grid, "day": day} for grid, day in zip(grids, (5, 6), strict=True)]
    frame = pd.DataFrame({"obs": states, "grid": grids, "action": 0, "reward": 1, "done": [0, 1]})
    frame.to_parquet(path := tmp_path / "log.parquet")
    space = spaces.Dict(grid=spaces.Box(0, 9, (2, 3)), day=spaces.Discrete(7))
    steps = read(make(EAGER, (), space), path, None)
    assert steps["obs"]["grid"].tolist() == grids and steps["new_obs"]["day"].tolist() == [6, 6]
    matrices = make(EAGER, (), space["grid"])
    frame.to_csv(tmp_path / "log.csv")
    for source in (path, tmp_path / "log.csv"):
        assert read(matrices, source, {"obs": "grid"})["obs"].tolist() == grids
    with pytest.raises(HookRLError, match=r"has shape \(2, 2, 3\)"):
        read(make(EAGER, (), spaces.Box(0, 9, (3, 2))), path, {"obs": "grid"})


def test_a_data_frame_and_a_parquet_file_with_arrays_in_cells(policy, tmp_path):
    frame = pd.read_csv(written(tmp_path, CLEAN))
    for typed in (frame, frame.convert_dtypes(dtype_backend="pyarrow"), frame.astype("category")):
        assert_steps(read(policy, typed))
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


@pytest.mark.parametrize(
    ("heading", "advice"), [("checked", "HEADING"), ("is_done", "is_done"), ("termnated",) * 2]
)
def test_missing_terminations_are_refused_unless_the_user_says_so(
    policy, heading, advice, tmp_path
):
    path = written(tmp_path, CLEAN.replace("done", heading))
    with pytest.raises(HookRLError, match=f"terminateds={advice}.*terminateds=false"):
        read(policy, path)
    for absent in (False, ["false"]):  # As from Python, and from --column.
        steps = read(policy, path, {**COLUMNS, "terminateds": absent})
        assert_steps(steps, {"rewards": [1250.5, -2, 4], "truncateds": [0, 1, 1], "terminateds": 0})
    assert len(read(make(EAGER, algorithm="bc"), path)["actions"]) == 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,2,1.5", "a,2,", r"row 5, column 'price': the cell is empty"),
        ("a,2,1.5", ",2,1.5", r"row 5, column 'shop': the cell is empty"),
        ("a,2,1.5", "a,2,n/a", r"row 5, column 'price': 'n/a' is not a finite number"),
        ("a,2,1.5", "a,inf,1.5", r"row 5, column 'stock': 'inf' is not"),
        ("0,-2", "0,1e39", r"row 5, column 'profit': '1e\+39' is too large"),
        ("1250.5,false,fine\na,2,1.5,0,-2", "$1,false,\na,2,1.5,0,€2", r"row 5.*'€2' is not"),
        ("false,fine", "false,fine,,,x", r"row 4 has more cells"),
        ("a,2,1.5", 'a,2,"1,5"', r"row 5, column 'price': '1,5' is not"),
        ("b,4,3.5,0", "b,4,3.5,2", r"actions \('order'\) is 2.0 in row 7, which is outside"),
        ("3,true", "3,2", r"dones \('done'\) is 2 in row 6"),
        ("false,x", "false,x,y", r"row 7 has more cells"),
        ("b,5,4.5,1,5,false,y", "b,5,4.5", r"row 8, column 'done': the cell is empty"),
        ("price,order", "prise,order", r"no heading 'price', for obs. Did you mean prise"),
        ("done,note", "done,price", r"heading 'price' twice"),
    ],
)
def test_a_gap_or_a_bad_value_gets_its_row_and_column(policy, old, new, message, tmp_path):
    with pytest.raises(HookRLError, match=message):
        read(policy, written(tmp_path, "A title\n\n" + CLEAN.replace(old, new)))


@pytest.mark.parametrize(("mark", "other"), [",.", ".,"])
def test_a_mark_that_could_mean_either_is_refused(mark, other, tmp_path):
    def x(evidence):
        path = written(tmp_path, f"x;y\n980;1\n1{mark}250;1\n12{mark}000;{evidence}\n")
        return hookrl.read_dataset(path, {"rewards": "x"}).column("rewards").tolist()

    with pytest.raises(HookRLError, match=rf"row 3, column 'x': '1\{mark}250' is ambiguous"):
        x("1")
    assert x(f"0{mark}5") == [980, 1.25, 12]
    assert x(f"0{other}5") == [980, 1250, 12_000]


@pytest.mark.parametrize("other", ["1", '"a note"'])
def test_between_commas_a_point_is_a_decimal_one(other, tmp_path):
    path = written(tmp_path, f"reward,y\n1.250,{other}\n980,1\n")
    assert hookrl.read_dataset(path).column("rewards").tolist() == [1.25, 980]


def test_a_long_file_whose_end_is_spelt_otherwise(tmp_path):
    """pandas reads it in pieces, and finds only numbers in the first."""
    path = written(tmp_path, "reward;y\n" + "0,5;1\n" * 300_000 + "\n1.250;1\n(2,5);1\n")
    assert hookrl.read_dataset(path).column("rewards")[-4:].tolist() == [0.5, 0.5, 1250, -2.5]
    with pytest.raises(HookRLError, match="in line 10002, saw 4"):
        hookrl.read_dataset(written(tmp_path, "reward;y\n" + "0,5;1\n" * 10_000 + "1;2;3;4\n"))


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=4), st.booleans())
def test_numbers_come_back_as_they_were_written(numbers, has_commas):
    text = [repr(x).replace(".", "," if has_commas else ".") for x in [0.5, *numbers]]
    dataset = hookrl.read_dataset(pd.DataFrame({"r": text}), {"rewards": "r"})
    assert dataset.column("rewards").tolist() == [0.5, *numbers]


def test_what_is_no_table_is_named(tmp_path):
    for source, message in (
        (tmp_path / "none.csv", "Cannot read the dataset"),
        (written(tmp_path, LINES[0]), "no rows"),
        ({"obs": [1]}, "mapping of columns is for a CSV"),
    ):
        with pytest.raises(HookRLError, match=message):
            hookrl.read_dataset(source, COLUMNS)
    (tmp_path / "log.csv").write_bytes(bytes(range(256)))
    with pytest.raises(HookRLError, match="not text in UTF-8"):
        hookrl.read_dataset(tmp_path / "log.csv")
    with zipfile.ZipFile(tmp_path / "log.xlsx", "w") as workbook:
        workbook.writestr("[Content_Types].xml", "")
    with pytest.raises(HookRLError, match=r"save it as a \.csv"):
        hookrl.read_dataset(tmp_path / "log.xlsx")


def test_parquet_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(HookRLError, match=r"hookrl\[tables\]"):
        hookrl.read_dataset(tmp_path / "log.parquet")


@pytest.mark.slow
def test_fitted_q_evaluation_reads_a_table():
    frame = pd.DataFrame(
        {"x": 1.5, "y": 0.5, "action": [0, 1] * 4, "reward": 2, "done": 1, "z": "a"}
    )
    dataset = hookrl.read_dataset(frame, {"obs": ["x", "y"]})
    close(hookrl.fitted_q_evaluation(make(), dataset, 500), 2, atol=0.05)
