"""Data in memory as users hold it, read as columns with one row for each sample.

Tuples and dicts are structure. Anything else is a column: an array, a list, a pandas object.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers import structures
from safelayers.backend import SafeLayersError, to_numpy
from safelayers.structures import Path


def each_column(function: Callable[[Path, Any], Any], source: Any, path: Path = ()) -> Any:
    """`source` with `function(path, column)` for each column."""
    if isinstance(source, Mapping):
        parts = [each_column(function, part, (*path, key)) for key, part in source.items()]
    elif isinstance(source, tuple):
        parts = [each_column(function, part, (*path, i)) for i, part in enumerate(source)]
    else:
        return function(path, source)
    return structures.rebuilt(source, parts)


def _length(path: Path, column: Any) -> int:
    shape = getattr(column, "shape", None)
    if shape is not None and len(shape):
        return int(shape[0])
    if isinstance(column, list | range):
        return len(column)
    raise SafeLayersError(
        f"{structures.named('source', path)} is a {type(column).__name__}, but it must have one "
        "row for each sample. Pass arrays or lists, a tuple or dict of them, or a tf.data.Dataset; "
        "wrap a generator in tf.data.Dataset.from_generator."
    )


def counted(source: Any) -> tuple[Any, int]:
    """The source and its number of samples. A list of a model's inputs becomes a tuple."""
    lengths: dict[Path, int] = {}
    each_column(lambda path, column: lengths.update({path: _length(path, column)}), source)
    for path, length in lengths.items():
        column, others = structures.at(source, path), set(lengths.values()) - {length}
        if isinstance(column, list) and column and len(others) == 1:
            rows = {tuple(getattr(part, "shape", ()))[:1] for part in column}
            if rows == {tuple(others)}:
                return counted(structures.replaced(source, {path: tuple(column)}))
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{structures.named('source', p)} has {n}" for p, n in lengths.items())
        raise SafeLayersError(
            f"The parts of the source differ in length: {sizes}. Each needs one row for each "
            "sample, in the same order."
        )
    if not any(lengths.values()):
        raise SafeLayersError(EMPTY)
    return source, max(lengths.values())


EMPTY = "The source is empty. Check the file pattern, filter or split that made it."


def select(source: Any, rows: np.ndarray) -> Any:
    """Those rows of every column, each column keeping its type."""

    def pick(_: Path, column: Any) -> Any:
        if isinstance(column, list | range):
            return [column[row] for row in rows]
        if tf.is_tensor(column):
            return tf.gather(column, rows)
        return getattr(column, "iloc", column)[rows]

    return each_column(pick, source)


def as_array(value: Any) -> np.ndarray:
    """Python's numbers become 32 bits wide, as in TensorFlow. Arrays keep their dtype."""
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


class Dense:
    def __init__(self, values: Any) -> None:
        self._values = tf.constant(values)

    def __getitem__(self, rows: Any) -> Any:
        return tf.gather(self._values, rows)


class Uneven:
    """Rows of one rank and differing shapes, stored end to end."""

    def __init__(self, rows: list[np.ndarray]) -> None:
        self.shapes = np.array([row.shape for row in rows])
        sizes = self.shapes.prod(axis=1)
        self._values = tf.constant(np.concatenate([row.ravel() for row in rows if row.size]))
        self._spans = tf.constant(np.stack([sizes.cumsum() - sizes, sizes], axis=1)[..., None])
        self._shapes = tf.constant(self.shapes)
        self._known = [int(n[0]) if (n == n[0]).all() else None for n in self.shapes.T]

    def __getitem__(self, row: Any) -> Any:
        values = tf.slice(self._values, *tf.unstack(self._spans[row]))
        return tf.ensure_shape(tf.reshape(values, self._shapes[row]), self._known)


def _is_record(row: Any) -> bool:
    """Whether a row holds several fields. A tuple of numbers of one kind is a vector."""
    numbers = isinstance(row, tuple) and all(isinstance(x, int | float) for x in row)
    return isinstance(row, Mapping) or (isinstance(row, tuple) and not numbers)


def _from_records(path: Path, rows: list[Any]) -> Any:
    def keys(row: Any) -> list[Any]:
        if isinstance(row, Mapping):
            return list(row)
        return list(range(len(row))) if isinstance(row, tuple) else []

    fields = keys(rows[0])
    for index, row in enumerate(rows):
        if set(keys(row)) != set(fields):
            raise SafeLayersError(
                f"Sample {index} of {structures.named('source', path)} has the fields {keys(row)}, "
                f"but sample 0 has {fields}. Give every sample the same fields."
            )
    parts = [stored((*path, key), [row[key] for row in rows]) for key in fields]
    return structures.rebuilt(rows[0], parts)


def _row(path: Path, index: int, row: Any) -> np.ndarray:
    try:
        array = as_array(row)
        if array.dtype != object or all(isinstance(x, str | bytes) for x in array.flat):
            return array
        if array.ndim:  # a table with columns of several dtypes
            return array.astype("float32")
    except (TypeError, ValueError):
        pass
    raise SafeLayersError(
        f"Sample {index} of {structures.named('source', path)} is {row!r:.80}, which is neither "
        "text, a number nor a rectangular array. Mend that sample, or leave it out."
    )


def stored(path: Path, column: Any) -> Any:
    """A column ready for a dataset's functions to index, or for records, a structure of such."""
    if isinstance(column, tf.Tensor):
        return Dense(column)
    if isinstance(column, tf.RaggedTensor):
        column = list(column.numpy())
    if not isinstance(column, list | range):
        column = as_array(column)
        if column.dtype != object:
            return Dense(column)
    if _is_record(column[0]):
        return _from_records(path, list(column))
    if all(type(row) in (int, float) for row in column):
        return Dense(as_array(list(column)))
    if all(isinstance(row, str | bytes | os.PathLike) for row in column):
        return Dense(np.array([os.fspath(row) for row in column], object))
    rows = [_row(path, index, row) for index, row in enumerate(column)]
    model = next((index for index, row in enumerate(rows) if row.size), 0)
    for index, row in enumerate(rows):
        if row.shape == (0,):  # `[]` tells neither its dtype nor its rank
            rows[index] = np.empty((0, *rows[model].shape[1:]), rows[model].dtype)
        elif (row.ndim, row.dtype == object) != (rows[model].ndim, rows[model].dtype == object):
            raise SafeLayersError(
                f"Sample {index} of {structures.named('source', path)} is {describe(row)}, but "
                f"sample {model} is {describe(rows[model])}. All samples need one rank, and all "
                "or none may be text. Mend the odd one."
            )
    even = len({row.shape for row in rows}) == 1
    return Dense(np.stack(rows)) if even else Uneven(rows)


def describe(value: Any) -> str:
    """A sample in a few words: names and numbers as they are, arrays by shape."""
    parts = []
    for _, leaf in structures.leaves(value):
        array = np.asarray(leaf)
        item = array.item() if array.ndim == 0 else None
        if isinstance(item, bytes):
            item = item.decode(errors="replace")
        parts.append(f"an array of shape {array.shape}" if array.ndim else f"{item!r:.300}")
    return ", ".join(parts)
