import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hookrl.core.base.npz_files import Rows
from hookrl.core.storage.archive import read_arrays, read_manifest, write_archive, write_array_file


@settings(max_examples=25)
@given(st.sets(st.text(min_size=1, max_size=6), min_size=1, max_size=4))
def test_arrays_come_back_under_any_names(names):
    arrays = {name: np.full(2, place) for place, name in enumerate(sorted(names))}
    with tempfile.TemporaryDirectory() as name:
        write_archive(folder := Path(name), {}, {"policy": arrays})
        np.testing.assert_equal(
            read_arrays(folder, read_manifest(folder)["arrays"]["policy"]), arrays
        )


def test_a_table_may_have_thousands_of_columns(tmp_path):
    table = np.zeros(3, [(f"obs/sensor_{number}", "f4", (2,)) for number in range(3000)])
    table["obs/sensor_2999"] = 7
    entry = write_array_file(tmp_path, "session", {"t": Rows((3,), table.dtype, lambda _: [table])})
    chunks = list(read_arrays(tmp_path, entry)["t"].chunks(2))
    assert [len(chunk) for chunk in chunks] == [2, 1] and (np.concatenate(chunks) == table).all()
