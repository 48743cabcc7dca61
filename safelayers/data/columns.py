"""Data in memory as users hold it, read as columns with one row for each sample.

Tuples and dicts are structure. Anything else is a column: an array, a list, a pandas object.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.errors import SafeLayersError
from safelayers.inputs import structures
from safelayers.inputs.structures import Path

EMPTY = "The source is empty. Check the file pattern, filter or split that made it."
_MOST_INPUTS = 4  # where a few samples and a few of a model's inputs would look alike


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
    if (rows := _rows(column)) is not None:
        return rows
    raise SafeLayersError(
        f"{structures.named('source', path)} is a {type(column).__name__}, but it must have one "
        "row for each sample. Pass arrays or lists, a tuple or dict of them, or a tf.data.Dataset; "
        "wrap a generator in tf.data.Dataset.from_generator."
    )


def _lengths(source: Any) -> dict[Path, int]:
    lengths: dict[Path, int] = {}
    each_column(lambda path, column: lengths.update({path: _length(path, column)}), source)
    return lengths


def _rows(x: Any) -> int | None:
    if isinstance(x, list | tuple | range):
        return len(x)
    return int(x.shape[0]) if len(getattr(x, "shape", ())) else None


def _unzipped(source: Any) -> Any:
    """`zip(*pairs)` gives tuples with an entry for each sample, not for each input."""
    if not isinstance(source, Mapping | tuple):
        return source
    parts = list(source.values() if isinstance(source, Mapping) else source)
    tuples = [part for part in parts if type(part) is tuple and part]
    if not tuples or len(set(map(_rows, parts))) > 1:
        return source
    rows = {_rows(value) for part in tuples for value in part}
    if len(tuples) < len(parts):
        are_inputs = rows == {len(tuples[0])}
    else:
        are_inputs = len(rows) == 1 and None not in rows and len(tuples[0]) <= _MOST_INPUTS
    if are_inputs:
        return source
    return structures.rebuilt(source, [list(p) if type(p) is tuple else p for p in parts])


def lists_columns(source: Any) -> bool:
    """Whether this may be `[x, y]` rather than a list of samples."""
    if not isinstance(source, list) or not 2 <= len(source) <= _MOST_INPUTS:
        return False
    rows = {tuple(getattr(part, "shape", ()))[:1] for part in source}
    return len(rows) == 1 and rows.pop() > (len(source),)


def counted(source: Any) -> tuple[Any, int]:
    """The source and its number of samples. A list of a model's inputs becomes a tuple."""
    if lists_columns(source) and len({len(part.shape) for part in source}) > 1:
        source = tuple(source)
    source = _unzipped(source)
    lengths = _lengths(source)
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


def select(source: Any, rows: np.ndarray) -> Any:
    """Those rows of every column, each column keeping its type."""

    def pick(_: Path, column: Any) -> Any:
        if isinstance(column, list | range):
            return [column[row] for row in rows]
        if tf.is_tensor(column):
            return tf.gather(column, rows)
        if hasattr(column, "tocsr"):
            return column.tocsr()[rows]
        return getattr(column, "iloc", column)[rows]

    return each_column(pick, source)
