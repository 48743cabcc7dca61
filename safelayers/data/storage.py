"""Columns as tensors that a dataset's functions can index by row."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.errors import SafeLayersError
from safelayers.frameworks import to_numpy
from safelayers.inputs import columns, structures
from safelayers.inputs.structures import Path

_TEXT = str | bytes | os.PathLike


def as_array(value: Any) -> np.ndarray:
    """Convert to NumPy.

    Python's numbers become 32 bits wide, as in TensorFlow; arrays keep their dtype.
    """
    if isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biuf":
        return np.asarray(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str | bytes):  # NumPy's own strings lose their trailing zeros
        return np.array(value, object)
    array = to_numpy(value)
    if array.dtype.kind in "SU":
        return np.array(value, object)
    if hasattr(value, "dtype") or hasattr(value, "dtypes"):
        return array
    if array.dtype.kind == "i" and np.abs(array).max(initial=0) < 2**31:
        return array.astype("int32")
    return array.astype("float32") if array.dtype.kind == "f" else array


def _digest(values: Any) -> bytes:
    array = np.asarray(values)
    digest = hashlib.sha256(f"{values.dtype.name} {array.shape}".encode())
    if array.dtype == object:
        for text in array.flat:
            digest.update(b"%d:%b" % (len(text), text))
    else:
        digest.update(array.ravel().view("B").data)
    return digest.digest()


class DenseColumn:
    def __init__(self, values: Any) -> None:
        self.values = tf.constant(values)

    def digest(self) -> bytes:
        return _digest(self.values)

    def __getitem__(self, rows: Any) -> tf.Tensor:
        return tf.gather(self.values, rows)


class RaggedColumn:
    """Rows of one rank and differing shapes, stored end to end."""

    def __init__(self, rows: list[np.ndarray]) -> None:
        self.shapes = np.array([row.shape for row in rows])
        sizes = self.shapes.prod(axis=1)
        self.values = tf.constant(np.concatenate([row.ravel() for row in rows if row.size]))
        self._starts = tf.constant((sizes.cumsum() - sizes)[:, None])
        self._sizes = tf.constant(sizes[:, None])
        self._shapes = tf.constant(self.shapes)
        self._known = [int(n[0]) if (n == n[0]).all() else None for n in self.shapes.T]

    def digest(self) -> bytes:
        return _digest(self.values) + _digest(self._shapes)

    def __getitem__(self, row: Any) -> tf.Tensor:
        start, size, shape = (tf.gather(x, row) for x in (self._starts, self._sizes, self._shapes))
        values = tf.reshape(tf.slice(self.values, start, size), shape)
        values.set_shape(self._known)
        return values


def _are_records(rows: Any) -> bool:
    """Return whether rows hold several fields.

    Numbers are a vector, but for pairs like `(1.5, 0)`.
    """
    row = rows[0]
    if isinstance(row, tuple) and all(isinstance(x, int | float) for x in row):
        kinds = {tuple(map(type, other)) if isinstance(other, tuple) else () for other in rows}
        return len(kinds) == 1 and len(row) <= 3 and len(set(kinds.pop())) > 1
    return isinstance(row, Mapping | tuple)


def _from_records(path: Path, rows: list[Any]) -> Any:
    fields = columns.field_names(rows[0])
    for index, row in enumerate(rows):
        if set(columns.field_names(row)) != set(fields):
            raise SafeLayersError(
                f"Sample {index} of {structures.named('source', path)} has the fields "
                f"{columns.field_names(row)}, but sample 0 has {fields}. Give every sample the "
                "same fields.",
                "unreadable_data",
            )
    return columns.from_records(rows, lambda key, values: stored((*path, key), values))


def _row(path: Path, index: int, row: Any) -> np.ndarray:
    try:
        array = as_array(row)
        if array.dtype != object or all(isinstance(x, str | bytes) for x in array.flat):
            return array
        if array.ndim:  # The row is a table with columns of several dtypes.
            return array.astype("float32")
    except (TypeError, ValueError):
        pass
    raise SafeLayersError(
        f"Sample {index} of {structures.named('source', path)} is {row!r:.80}, which is neither "
        "text, a number nor a rectangular array. Mend that sample, or leave it out.",
        "unreadable_data",
    )


def stored(path: Path, column: Any) -> Any:
    """Convert a column so that a dataset's functions can index it.

    Records give a structure of columns.
    """
    if isinstance(column, tf.Tensor):
        return DenseColumn(column)
    if isinstance(column, tf.RaggedTensor):
        column = list(column.numpy())
    if hasattr(column, "columns") and any(isinstance(x, _TEXT) for x in column.iloc[0]):
        return {name: stored((*path, name), column[name]) for name in column.columns}
    sparse = hasattr(column, "tocsr") or isinstance(column, tf.SparseTensor)
    if sparse or (
        isinstance(column, np.ndarray) and (column.dtype.kind in "Mm" or column.dtype.names)
    ):
        raise SafeLayersError(
            f"{structures.named('source', path)} is a {type(column).__name__} of {column.dtype}, "
            "but a source holds dense numbers or text. Convert it, as with .toarray() or "
            '.astype("int64"); give fields as a dict.',
            "unreadable_data",
        )
    if not isinstance(column, list | range):
        column = as_array(column)
        if column.dtype != object:
            return DenseColumn(column)
    if _are_records(column):
        return _from_records(path, list(column))
    if all(type(row) in (int, float) for row in column):
        return DenseColumn(as_array(list(column)))
    if all(isinstance(row, _TEXT) for row in column):
        return DenseColumn(np.array([os.fspath(row) for row in column], object))
    rows = [_row(path, index, row) for index, row in enumerate(column)]
    model = next((index for index, row in enumerate(rows) if row.size), 0)
    for index, row in enumerate(rows):
        if row.shape == (0,):  # `[]` tells neither its dtype nor its rank.
            rows[index] = np.empty((0, *rows[model].shape[1:]), rows[model].dtype)
        elif (row.ndim, row.dtype == object) != (rows[model].ndim, rows[model].dtype == object):
            raise SafeLayersError(
                f"Sample {index} of {structures.named('source', path)} is {describe(row)}, but "
                f"sample {model} is {describe(rows[model])}. All samples need one rank, and all "
                "or none may be text. Mend the odd one.",
                "unreadable_data",
            )
    even = len({row.shape for row in rows}) == 1
    return DenseColumn(np.stack(rows)) if even else RaggedColumn(rows)


def describe(value: Any) -> str:
    """Describe a sample for a message: text and numbers by value, and arrays by shape."""
    parts = []
    for _, leaf in structures.leaves(value):
        array = np.asarray(leaf)
        item = array.item() if array.ndim == 0 else None
        if isinstance(item, bytes):
            item = item.decode(errors="replace")
        parts.append(f"an array of shape {array.shape}" if array.ndim else f"{item!r:.300}")
    return ", ".join(parts)
