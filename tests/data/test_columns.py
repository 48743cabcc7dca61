"""Rows are taken by position from every kind of column, in any order and with repeats."""

import numpy as np
import pytest

from safelayers.frameworks import to_numpy, to_tensor
from safelayers.inputs import columns

pytestmark = pytest.mark.only("torch")
TABLE = np.arange(10.0).reshape(5, 2)


def in_h5py(path):
    import h5py

    return h5py.File(path / "table.h5", "w").create_dataset("table", data=TABLE)


KINDS = {
    "array": lambda _: TABLE,
    "list": lambda _: TABLE.tolist(),
    "tensor": lambda _: to_tensor(TABLE),
    "frame": lambda _: pytest.importorskip("pandas").DataFrame(TABLE, index=[4, 3, 2, 1, 0]),
    "sparse": lambda _: pytest.importorskip("scipy.sparse").coo_matrix(TABLE),
    "h5py": in_h5py,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [np.array([3, 0, 3]), slice(2), slice(1, 99, 2)])
def test_rows_equal_those_of_numpy(kind, rows, tmp_path):
    taken = columns.take_rows(KINDS[kind](tmp_path), rows)
    taken = taken.toarray() if kind == "sparse" else to_numpy(taken)
    np.testing.assert_array_equal(taken, TABLE[rows])
