"""Values on their way into a Python function, and its results on their way back."""

from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data import storage
from safelayers.inputs import columns, structures
from safelayers.inputs.structures import Path


class Text(str):
    """A string from a dataset. Code written for `tf.numpy_function`'s bytes may still decode it."""

    def decode(self, *args: Any, **kwargs: Any) -> str:
        return str(self)


def for_python(value: Any) -> Any:
    """Convert bytes to `str` for OpenCV, and copy arrays so that a function may write to them."""
    if not isinstance(value, bytes):
        value = np.array(value)[()]
    if not isinstance(value, bytes):
        return value
    try:
        return value if b"\0" in value else Text(value.decode())
    except UnicodeDecodeError:
        return value


def as_arrays(result: Any) -> Any:
    """Convert a result to arrays. Tuples, dicts and lists of mixed ranks are kept as structure."""
    if isinstance(result, list) and len({np.ndim(part) for part in result}) > 1:
        result = tuple(result)

    def convert(path: Path, value: Any) -> np.ndarray:
        array = storage.as_array(value)
        if array.dtype == object and not all(isinstance(x, str | bytes) for x in array.flat):
            raise TypeError(f"{structures.named('result', path)} is {value!r:.80}, not an array")
        return array

    return columns.each_column(convert, result)


class Padded(np.ndarray):
    """Rows of unequal shape in one array, from which the graph cuts them out again."""

    shapes: np.ndarray


def _stack(*rows: np.ndarray) -> np.ndarray:
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    filled = [row for row in rows if row.size] or list(rows)  # `[]` has neither dtype nor rank.
    shapes = np.array([row.shape if row.size else (0, *filled[0].shape[1:]) for row in rows])
    padded = np.full((len(rows), *shapes.max(axis=0)), filled[0].flat[:1], np.result_type(*filled))
    for target, row in zip(padded, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row if row.size else 0
    result = padded.view(Padded)
    result.shapes = shapes
    return result


def row_shapes(rows: np.ndarray) -> np.ndarray:
    shapes = getattr(rows, "shapes", rows.shape[1:])
    return np.broadcast_to(shapes, (len(rows), rows.ndim - 1)).astype("int32")


def stacked(rows: Any) -> Any:
    """Convert the result of a function with `many=True`, in which a list holds single rows."""
    if not isinstance(rows, list):
        return as_arrays(rows)
    rows = [as_arrays(row) for row in rows]
    return tf.nest.map_structure(_stack, *rows) if rows else None


def cut_rows(stack: Any, shapes: dict[Path, Any]) -> tf.data.Dataset:
    """Return a dataset of a stack's rows, each cut back to its own shape."""

    def cut(row: Any, sizes: tuple[Any, ...]) -> Any:
        size = dict(zip(shapes, sizes, strict=True))
        return structures.mapped(
            lambda path, x: (
                x
                if x.shape.is_fully_defined()
                else tf.ensure_shape(tf.slice(x, [0] * x.shape.rank, size[path]), x.shape)
            ),
            row,
        )

    sizes = tuple(tf.ensure_shape(shape, (None, None)) for shape in shapes.values())
    return tf.data.Dataset.from_tensor_slices((stack, sizes)).map(cut)
