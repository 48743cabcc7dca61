"""Arrays as users hold them, and their rows as NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np

from safelayers.checks.clock import countdown
from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras, to_numpy, tree
from safelayers.inputs import columns

_SCAN_SECONDS = 1.5
_SCAN_VALUES, _CHUNK_VALUES = 2**28, 2**22
_POOL_VALUES = 2**23


class Batch(NamedTuple):
    x: Any
    y: Any = None
    weights: Any = None

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(leaf.shape) for leaf in leaves(self))

    @property
    def size(self) -> int:
        return leaves(self)[0].shape[0]

    @property
    def is_aligned(self) -> bool:
        """This is true if all arrays have as many rows, unlike a graph's edges and nodes."""
        return len({shape[0] for shape in self.shapes}) == 1

    def rows(self, index: Any) -> "Batch":
        return Batch(*(rows(part, index) for part in self))


def leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in tree.flatten(structure) if leaf is not None]


def rows(structure: Any, index: Any) -> Any:
    return tree.map_structure(lambda x: None if x is None else _take(x, index), structure)


def _take(x: Any, index: Any) -> Any:
    """Copy some rows into a NumPy array, unless `x` is a ragged tensor, which stays one."""
    part = columns.take_rows(x, index)
    if hasattr(part, "nrows"):
        return part
    return _as_fit_would(part.toarray() if hasattr(part, "toarray") else np.array(part))


def _as_fit_would(x: np.ndarray) -> np.ndarray:
    if x.dtype == object and x.size and not isinstance(x.flat[0], str | bytes):
        values = [np.nan if value is None else value for value in x.flat]
        x = np.array(values).reshape(*x.shape, *np.shape(values[0]))
    return x.astype(keras.backend.floatx()) if x.dtype == "float64" else x


def _arrays(data: Any) -> Any:
    """Return `data` with every leaf an array, or something that is indexed as one."""
    if isinstance(data, dict):
        return {key: _arrays(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        if all(
            isinstance(part, dict | tuple | None) or columns.shape_of(part) for part in data
        ) and not _is_rows(data):
            return (list if isinstance(data, list) else tuple)(map(_arrays, data))
        return np.asarray(data)
    if hasattr(data, "tocsr"):
        return data.tocsr()
    if hasattr(data, "dense_shape"):  # The data is a tf.SparseTensor.
        dense = np.zeros(data.dense_shape, data.dtype.as_numpy_dtype)
        dense[tuple(data.indices.numpy().T)] = data.values.numpy()
        return dense
    if hasattr(data, "to_numpy"):  # Keras makes a column of a pandas Series.
        return data.to_numpy().reshape(len(data), -1)
    if data is None or hasattr(data, "nrows") or isinstance(getattr(data, "dtype", 0), np.dtype):
        return data
    if hasattr(data, "detach"):
        return to_numpy(data.detach().cpu())
    return np.asarray(data)


def _is_rows(data: Any) -> bool:
    """Return whether a list holds rows of plain numbers, written as tuples."""
    return any(isinstance(part, tuple) and part and np.isscalar(part[0]) for part in data[:1])


def joined(batches: list[Batch]) -> Batch:
    """Concatenate the batches whose arrays have the same widths as those of the first."""
    first = batches[0]
    if not all(isinstance(x, np.ndarray) for x in leaves(first)):
        return first
    alike = [x for x in batches if x.shapes == tuple((x.size, *s[1:]) for s in first.shapes)]

    def join(*parts: Any) -> Any:
        return None if parts[0] is None else np.concatenate(parts)

    return Batch(
        *(tree.map_structure(join, *parts) for parts in zip(*alike or [first], strict=True))
    )


def as_table(parts: list[np.ndarray], dtype: str) -> np.ndarray:
    """Return all values of each row, side by side."""
    return np.column_stack([x.reshape(len(x), -1) for x in parts]).astype(dtype, copy=False)


def arrays(data: Batch) -> Batch:
    return Batch(*map(_arrays, data))


def are_alike(a: Batch, b: Batch) -> bool:
    """Return whether inputs and labels come as the same arrays, but for a last axis of size 1."""

    def kind(x: Any) -> tuple[int, bool]:
        is_column = len(x.shape) > 1 and x.shape[-1] == 1
        return len(x.shape) - is_column, getattr(x.dtype, "kind", "f") in "OSU"

    def form(structure: Any) -> list[Any]:
        parts = leaves(structure)
        # Those of a dict come by name, which need not be the order of a list.
        names = sorted(structure) if isinstance(structure, dict) and len(parts) > 1 else []
        return [*map(kind, parts), *names]

    return form(a.x) == form(b.x) and form(a.y) == form(b.y)


def split(data: Batch, fraction: float) -> tuple[Batch, Batch]:
    """Split as `validation_split` does, with no copy. If a side would be empty, both are `data`."""
    whole = arrays(data)
    check_rows(whole)
    kept = math.floor(whole.size * (1 - fraction))
    if not 0 < kept < whole.size:
        return data, data

    def part(index: slice) -> Batch:
        return Batch(
            *(tree.map_structure(lambda x: x if x is None else x[index], p) for p in whole)
        )

    return part(slice(kept)), part(slice(kept, None))


def count_values(structure: Any) -> int:
    return sum(math.prod(n or 1 for n in leaf.shape) for leaf in leaves(structure))


def check_rows(batch: Batch) -> None:
    counts = {shape[0] if shape else 0 for shape in batch.shapes}
    if counts <= {0}:
        raise SafeLayersError(
            "The data is empty. Look for a filter or a split that leaves no row.", "unreadable_data"
        )
    if len(counts) > 1:
        raise SafeLayersError(
            f"The arrays have the shapes {batch.shapes}, so not one number of rows. Give every "
            "input and label one row a sample.",
            "unreadable_data",
        )


def rows_a_chunk(structure: Any) -> int:
    return max(_CHUNK_VALUES * leaves(structure)[0].shape[0] // max(count_values(structure), 1), 1)


def bad_rows(batch: Batch) -> np.ndarray:
    """Return rows with NaN or inf. Huge arrays are scanned in evenly spread chunks."""
    found = [np.zeros(0, int)]
    for x in leaves(batch):
        if getattr(x.dtype, "kind", None) not in ("f", "O") or hasattr(x, "tocsr"):
            continue
        step = rows_a_chunk(x)
        is_late = countdown(_SCAN_SECONDS)
        for start in range(0, x.shape[0], step * math.ceil(max(count_values(x), 1) / _SCAN_VALUES)):
            chunk = np.asarray(x[start : start + step])
            chunk = _as_fit_would(chunk) if chunk.dtype == object else chunk
            if chunk.dtype.kind == "f" and not np.isfinite(chunk).all():
                bad = ~np.isfinite(chunk).reshape(len(chunk), -1).all(axis=1)
                found.append(start + np.flatnonzero(bad))
                break
            if is_late():
                break
    return np.unique(np.concatenate(found))


def sampled(structure: Any) -> Any:
    """Return all rows, or as many as are cheap to look at, evenly spread."""
    return rows(structure, slice(0, None, math.ceil(count_values(structure) / _POOL_VALUES) or 1))
