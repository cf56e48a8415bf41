"""`metrics.csv`, after a spreadsheet has saved it."""

import pytest

from hookrl import HookRLError
from hookrl.core.storage.metrics_file import heading, lines, read_metrics

CLEAN = "timestep,loss,'-logp\n500,0.25,\n1000,1250.5,-2\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED_AS = {
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ",").replace("\n1000;1250", "\n1.000;1.250"),
    "thousands": CLEAN.replace("1000", '"1,000"').replace("-2", "(2)"),
    "tabs and old line ends": CLEAN.replace(",", "\t").replace("\n", "\r"),
    "a title and a total": f"My run, by timestep\n\n{CLEAN}\nTotal,1250.75,-2\n",
    "capitals and spaces": CLEAN.upper().replace(",", ", "),
    "a block of Markdown": f"```csv\n{CLEAN}```\n",
    "an empty column": CLEAN.replace("\n", ",\n"),
    "the quote dropped": CLEAN.replace("'", ""),
    "cut by a crash": CLEAN + "15",
}


def read(folder, text, encoding="utf-8"):
    (folder / "metrics.csv").write_bytes(text.encode(encoding))
    return read_metrics(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_it_gives_the_same_numbers(form, encoding, tmp_path):
    rows = read(tmp_path, SAVED_AS[form], encoding)
    assert [{name: cell and float(cell) for name, cell in row.items()} for row in rows] == [
        {"timestep": 500, "loss": 0.25, "'-logp": ""},
        {"timestep": 1000, "loss": 1250.5, "'-logp": -2},
    ]


def test_headings_may_be_typed_as_words(tmp_path):
    assert read(tmp_path, "Timestep,Mean Q\n1,2\n") == [{"timestep": "1", "mean_q": "2"}]


def test_names_and_notes_stay_text(tmp_path):
    names = [heading(name) for name in ("timestep", "=A1", " +x ", "Größe", "a;b;c", 'a,"b"\rc')]
    assert names[1:3] == ["'=A1", "'+x"]
    cells = ["1", "inf", "1e-07", "yes", "1.250", "a note"]
    rows = read(tmp_path, lines([names, cells]).decode(), "cp1252")
    assert rows == [dict(zip(names, cells, strict=True))]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("timestep;episodes\n1.000;7\n", "'1.000' is ambiguous"),
        ("timestep,loss\n1,0,5\n", "row 2 has more cells"),
        ("timestep,loss\n\nsteps,EUR\n1,2\n", "row 3 has 'steps' as its timestep"),
        ("step,loss\n1,2\n", "no heading timestep"),
    ],
)
def test_what_cannot_be_read_is_named(text, cause, tmp_path):
    with pytest.raises(HookRLError, match=cause):
        read(tmp_path, text)
