"""Format 1's positions become names. `tests/test_stored.py` opens whole runs."""

import numpy as np
import pytest

import hookrl
from hookrl.core.base.npz_files import Rows
from hookrl.core.storage import upgrade

OLD = {"format_version": 1}


def rows(matrix):
    def chunks(step):
        return (matrix[first : first + step] for first in range(0, len(matrix), step))

    return Rows(matrix.shape, matrix.dtype, chunks)


def test_matrices_become_a_table_and_sums_get_their_stats():
    fields = [("obs/b", "u1", (2,)), ("obs/a", "f4", ()), ("done", "?", ()), ("t", "i4", ())]
    layout = upgrade.Layout({"steps": np.dtype(fields)}, ["loss", "kl"], [], [])
    # By the columns' names: done, the leaves of obs in their order, and t.
    words = np.int32([[1, np.float32(0.5).view(np.int32), 7], [0, 0, 8]])
    arrays = {"store/steps/0": rows(words), "store/steps/1": rows(np.uint8([[1, 2], [3, 4]]))}
    arrays["stats/sums"] = np.array([6.0, 0.5, 3, 1])
    upgraded = upgrade.session_arrays(OLD, arrays, layout)
    table = np.concatenate(list(upgraded.pop("groups/main/tables/steps").chunks(1)))
    assert {name: table[name].tolist() for name in table.dtype.names} == {
        "obs/b": [[1, 2], [3, 4]],
        "obs/a": [0.5, 0],
        "done": [True, False],
        "t": [7, 8],
    }
    expected = {"sum/loss": 6, "sum/kl": 0.5, "updates": 3, "skipped": 1}
    assert upgraded == {f"groups/main/stats/{name}": value for name, value in expected.items()}


def test_a_matrix_of_another_width_is_refused():
    layout = upgrade.Layout({"steps": np.dtype([("t", "i4")])}, [], [], [])
    with pytest.raises(hookrl.HookRLError, match="widths"):
        upgrade.session_arrays(OLD, {"store/steps/0": rows(np.zeros((1, 2), np.int32))}, layout)


def test_each_optimizer_gets_its_own_numbered_slots():
    arrays = {"optimizers/a/0": 1, "optimizers/a/1": 2, "optimizers/a.b/0": 3, "model/0/kernel": 4}
    groups = {"optimizers/a": ["step", "moment"], "optimizers/a.b": ["other"]}
    expected = {"step": 1, "moment": 2, "other": 3, "model/0/kernel": 4}
    assert upgrade.policy_arrays(OLD, arrays, groups) == expected
