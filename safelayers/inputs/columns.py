"""The one reader of data in memory as users hold it: columns, with one row for each sample.

Tuples and dicts are structure. Anything else is a column: an array, a list, a pandas object.
`pipeline`, `split`, `check` and `ImageSummary` all take their rows through this module.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.inputs import structures
from safelayers.inputs.structures import Path

EMPTY = "The source is empty. Check the file pattern, filter or split that made it."
_MAX_INPUTS = 4  # A longer list is taken for samples, not for a model's inputs.


def shape_of(x: object) -> tuple[int, ...]:
    """Return the shape of an array, tensor or frame, and `()` for anything else."""
    return tuple(getattr(x, "shape", ()))


def common_row_count(parts: Sequence[object]) -> int | None:
    """Return the number of rows of these arrays, or None unless all are arrays with as many."""
    counts = {shape_of(part)[:1] for part in parts}
    return counts.pop()[0] if len(counts) == 1 and () not in counts else None


def take_rows(column: Any, rows: np.ndarray | slice) -> Any:
    """Return these rows of one column, counted by position, in the column's own kind of type."""
    if isinstance(column, np.ndarray):
        return column[rows]
    if hasattr(column, "iloc"):  # The column is from pandas.
        return column.iloc[rows]
    if isinstance(rows, slice):
        rows = np.arange(*rows.indices(_row_count(column) or 0))
    if isinstance(column, list | range):
        return [column[row] for row in rows]
    if (tf := sys.modules.get("tensorflow")) is not None and tf.is_tensor(column):
        return tf.gather(column, rows)
    if hasattr(column, "tocsr"):  # The column is one of SciPy's sparse matrices.
        return column.tocsr()[rows]
    distinct, order = np.unique(rows, return_inverse=True)  # h5py reads only ascending rows.
    return column[distinct][order]


def from_records(records: Sequence[Any], convert: Callable[[Any, list[Any]], Any]) -> Any:
    """Turn a list of tuples or dicts into one tuple or dict, of `convert(key, values)`."""
    keys = field_names(records[0])
    parts = [convert(key, [record[key] for record in records]) for key in keys]
    return structures.rebuilt(records[0], parts)


def field_names(record: object) -> list[Any]:
    """Return the keys of a dict or the positions in a tuple. Anything else has no fields."""
    if isinstance(record, Mapping):
        return list(record)
    return list(range(len(record))) if isinstance(record, tuple) else []


def each_column(function: Callable[[Path, Any], Any], source: Any, path: Path = ()) -> Any:
    """Return `source` with `function(path, column)` for each column."""
    if isinstance(source, Mapping):
        parts = [each_column(function, part, (*path, key)) for key, part in source.items()]
    elif isinstance(source, tuple):
        parts = [each_column(function, part, (*path, i)) for i, part in enumerate(source)]
    else:
        return function(path, source)
    return structures.rebuilt(source, parts)


def _length(path: Path, column: Any) -> int:
    if (rows := _row_count(column)) is not None:
        return rows
    raise SafeLayersError(
        f"{structures.named('source', path)} is a {type(column).__name__}, but it must have one "
        "row for each sample. Pass arrays or lists, a tuple or dict of them, or a tf.data.Dataset; "
        "wrap a generator in tf.data.Dataset.from_generator.",
        "unreadable_data",
    )


def _lengths(source: Any) -> dict[Path, int]:
    lengths: dict[Path, int] = {}
    each_column(lambda path, column: lengths.update({path: _length(path, column)}), source)
    return lengths


def _row_count(x: Any) -> int | None:
    if isinstance(x, list | tuple | range):
        return len(x)
    return int(x.shape[0]) if shape_of(x) else None


def _unzipped(source: Any) -> Any:
    """Turn the tuples from `zip(*pairs)` into lists, since they have an entry for each sample."""
    if not isinstance(source, Mapping | tuple):
        return source
    parts = list(source.values() if isinstance(source, Mapping) else source)
    tuples = [part for part in parts if type(part) is tuple and part]
    if not tuples or len(set(map(_row_count, parts))) > 1:
        return source
    rows = {_row_count(value) for part in tuples for value in part}
    if len(tuples) < len(parts):
        are_inputs = rows == {len(tuples[0])}
    else:
        are_inputs = len(rows) == 1 and None not in rows and len(tuples[0]) <= _MAX_INPUTS
    if are_inputs:
        return source
    return structures.rebuilt(source, [list(p) if type(p) is tuple else p for p in parts])


def lists_columns(source: Any) -> bool:
    """Return whether this may be `[x, y]` rather than a list of samples."""
    if not isinstance(source, list) or not 2 <= len(source) <= _MAX_INPUTS:
        return False
    return (common_row_count(source) or 0) > len(source)


def counted(source: Any) -> tuple[Any, int]:
    """Return the source and its number of samples. A list of a model's inputs becomes a tuple."""
    if lists_columns(source) and len({len(part.shape) for part in source}) > 1:
        source = tuple(source)
    source = _unzipped(source)
    lengths = _lengths(source)
    for path, length in lengths.items():
        column, others = structures.at(source, path), set(lengths.values()) - {length}
        if others and isinstance(column, list) and others == {common_row_count(column)}:
            return counted(structures.replaced(source, {path: tuple(column)}))
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{structures.named('source', p)} has {n}" for p, n in lengths.items())
        raise SafeLayersError(
            f"The parts of the source differ in length: {sizes}. Each needs one row for each "
            "sample, in the same order.",
            "unreadable_data",
        )
    if not any(lengths.values()):
        raise SafeLayersError(EMPTY, "unreadable_data")
    return source, max(lengths.values())


def select(source: Any, rows: np.ndarray) -> Any:
    """Return these rows of every column. Each column keeps its type."""
    return each_column(lambda _, column: take_rows(column, rows), source)
