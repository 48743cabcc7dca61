"""Plain Python functions as maps over a dataset."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data import sources, storage
from safelayers.data.elements import map_elements
from safelayers.data.python_values import (
    Padded,
    as_arrays,
    cut_rows,
    for_python,
    row_shapes,
    stacked,
)
from safelayers.errors import SafeLayersError
from safelayers.inputs import columns, dataset_assertions, structures
from safelayers.inputs.structures import Path
from safelayers.reading.broadcasting import fits

_ARRAYS = (np.ndarray, np.generic)
_MAX_TRIES = 256  # This many samples are searched for a result with no empty part.


def _flat(element: Any) -> list[Any]:
    return [part for _, part in structures.leaves(element)]


def _stated_shape(shapes: Any, path: Path) -> Any:
    for key in path:
        if isinstance(shapes, Mapping):
            shapes = shapes.get(key)
        elif shapes is not None:
            shapes = shapes[key]
    return None if shapes is None else tf.TensorShape(shapes)


def _nothing(spec: Any) -> np.ndarray:
    return np.zeros([0] + [n or 0 for n in spec.shape[1:]], spec.dtype.as_numpy_dtype)


def _shows_dtypes(result: Any) -> bool:
    """Return whether a result shows each part's dtype and rank, which `[]` does not."""
    return result is not None and all(x.shape[:1] != (0,) for _, x in structures.leaves(result))


class _Checked(list[Any]):
    """A result's arrays, which are as the graph expects them."""


class _Mapper:
    """Calls `fn`, and holds each result to the structure, dtypes and ranks of the first."""

    def __init__(self, fn: Callable[..., Any], spec: Any, many: bool) -> None:
        self._fn, self._spec, self._many = fn, spec, many
        self._takes_flat = all(isinstance(x, tf.TensorSpec) for x in structures.arguments(spec))
        self._flat_results: list[Any] | None = None
        self.example: Any = None
        self.specs: dict[Path, Any] = {}
        self._plain: dict[Path, tuple[np.dtype[Any], tuple[int | None, ...]]] = {}

    def infer_specs(self, elements: Any, shapes: Any) -> None:
        with dataset_assertions.our_errors():
            for row, element in elements:
                flat = [part.numpy() for part in _flat(element)]
                self.example = self._result(row, flat)
                if _shows_dtypes(self.example) or (not self._many and row >= _MAX_TRIES):
                    break
        if self._many and not _shows_dtypes(self.example):
            raise SafeLayersError(columns.EMPTY, "unreadable_data")
        for path, array in structures.leaves(self.example):
            dtype = tf.string if array.dtype == object else tf.as_dtype(array.dtype)
            try:
                shape = _stated_shape(shapes, path)
            except (TypeError, ValueError, LookupError):
                raise self._unmatched(shapes) from None
            shape = tf.TensorShape([None] * (array.ndim - self._many)) if shape is None else shape
            self.specs[path] = tf.TensorSpec([None] * self._many + shape, dtype)
            self._plain[path] = np.dtype(dtype.as_numpy_dtype), tuple(self.specs[path].shape)
        if isinstance(shapes, Mapping) and not set(shapes) <= {p[0] for p in self.specs if p}:
            raise self._unmatched(shapes)
        self._conformed(row, flat, self.example)
        parts = structures.arguments(self.example)
        if not self._many and all(type(x) is np.ndarray and x.dtype != object for x in parts):
            self._flat_results = list(self._plain.values())

    def __call__(self, row: Any, *flat: Any) -> list[Any]:
        """Return an error message or "", and then the arrays.

        TensorFlow would mangle an exception.
        """
        message, arrays = "", None
        try:
            if (result := self._result(row, flat)) is not None:
                if type(result) is _Checked:
                    return [b"", *result]
                arrays = self._conformed(row, flat, result)
        except SafeLayersError as error:
            message = str(error)
        arrays = arrays or [*map(_nothing, self.specs.values())]
        return [message, *arrays, *map(row_shapes, arrays if self._many else ())]

    def _is_as_expected(self, result: Any) -> bool:
        """Return whether a result needs no conversion.

        This holds the GIL on every sample, so it is short.
        """
        parts, expected = structures.arguments(result), self._flat_results
        if (
            expected is None
            or len(parts) != len(expected)
            or (parts is result) != (type(self.example) is tuple)
        ):
            return False
        for x, (dtype, shape) in zip(parts, expected, strict=True):
            is_array = isinstance(x, _ARRAYS) and x.dtype == dtype
            if not is_array or not (x.shape == shape or (x.size and fits(x.shape, shape))):
                return False
        return True

    def _unmatched(self, shapes: Any) -> SafeLayersError:
        found = structures.mapped(lambda _, x: x.shape[self._many :], self.example)
        return SafeLayersError(
            f"py_map got shapes={shapes}, but the function's first result has the shapes {found}. "
            "Write `shapes` in that structure, with None for a size that varies.",
            "shape_mismatch",
        )

    def _error(self, row: Any, flat: Any, problem: str) -> SafeLayersError:
        name = getattr(self._fn, "__name__", "the function")
        return SafeLayersError(
            f"In py_map, {name} failed on sample {int(row)} ({storage.describe(flat)}): {problem}",
            "unreadable_data",
        )

    def _result(self, row: Any, flat: Any) -> Any:
        values = map(for_python, flat)
        if self._takes_flat:
            arguments = tuple(values)
        else:
            arguments = structures.arguments(structures.mapped(lambda *_: next(values), self._spec))
        try:
            result = self._fn(*arguments)
            if self._many and isinstance(result, Iterator):
                result = list(result)  # A generator runs the user's code only now.
        except Exception as error:  # The user's function may raise anything.
            raise self._failure(row, flat, error) from error
        if self._is_as_expected(result):
            return _Checked(result if type(result) is tuple else [result])
        try:
            return stacked(result) if self._many else as_arrays(result)
        except (TypeError, ValueError) as error:  # The result cannot be made into arrays.
            raise self._failure(row, flat, error) from error

    def _failure(self, row: Any, flat: Any, error: Exception) -> SafeLayersError:
        problem = f"{type(error).__name__}: {error}. Mend the function or that sample."
        return self._error(row, flat, problem)

    def _conformed(self, row: Any, flat: Any, result: Any) -> list[np.ndarray]:
        arrays = dict(structures.leaves(result))
        if arrays.keys() != self.specs.keys():
            parts = [structures.named("result", path) for path in self.specs]
            raise self._error(row, flat, f"it must always return {', '.join(parts)}.")
        rows = {array.shape[:1] for array in arrays.values()}
        if self._many and (len(rows) > 1 or () in rows):
            shapes = [array.shape for array in arrays.values()]
            problem = f"with many=True every part needs one row for each element, but got {shapes}."
            raise self._error(row, flat, problem)
        conformed = []
        for path, spec in self.specs.items():
            array = arrays[path]
            if isinstance(array, Padded) and not fits(array.shapes.min(0), spec.shape[1:]):
                raise self._error(row, flat, f"not every row has the shape {spec.shape[1:]}.")
            dtype, shape = self._plain[path]
            if array.dtype == dtype and array.size and fits(array.shape, shape):
                conformed.append(array)
                continue
            name = structures.named("result", path)
            if array.shape == (0,) and spec.shape.rank:  # `[]` tells neither dtype nor rank.
                array = _nothing(spec)
            if not spec.shape.is_compatible_with(array.shape):
                problem = (
                    f"{name} has the shape {array.shape[self._many :]}, but "
                    f"{tuple(spec.shape[self._many :])} is expected. Resize it, or convert every "
                    'image to one mode, as with .convert("RGB").'
                )
                raise self._error(row, flat, problem)
            if array.dtype != dtype and not _holds(dtype, array):
                problem = (
                    f"{name} is {array.dtype}, but it was {dtype} for the first sample. "
                    "Give it one dtype with .astype()."
                )
                raise self._error(row, flat, problem)
            conformed.append(array.astype(dtype, copy=False))
            if isinstance(array, Padded):
                conformed[-1].shapes = array.shapes
        return conformed


def _holds(dtype: np.dtype[Any], array: np.ndarray) -> bool:
    """Return whether a cast keeps the values' meaning. Uint8 and float images differ in scale."""
    if dtype.kind == "f":
        return array.dtype.kind in "fi"
    return dtype.kind == array.dtype.kind == "i" and np.array_equal(array.astype(dtype), array)


def py_map(
    dataset: tf.data.Dataset, fn: Callable[..., Any], shapes: Any = None, many: bool = False
) -> tf.data.Dataset:
    """Map a NumPy, PIL or OpenCV function over a dataset, keeping its results' dtypes and ranks.

    `fn` runs in several threads, and once now, on the first sample. Results stay in order.

    Args:
        dataset: a dataset of samples, or any other source that `pipeline` takes.
        fn: called as `Dataset.map` would call it, with NumPy values; text arrives as `str`. It
            returns an array, a PIL image, a number or text, or a tuple or dict of them.
        shapes: the results' shapes, in their structure; None for a size or a part that varies.
        many: whether each call gives many rows, each of which becomes an element: either stacked
            along axis 0 or as a list. `shapes` is then that of one row.

    Examples:
        >>> from safelayers.data import py_map
        >>> squares = py_map([1, 2], lambda n: np.full((2, 2), n, "uint8"), shapes=(2, 2))
        >>> squares.element_spec
        TensorSpec(shape=(2, 2), dtype=tf.uint8, name=None)
    """
    source, many = sources.source_of(dataset), bool(many)
    numbered = map_elements(source.keys(), lambda key: (source.row(key), source.sample(key)))
    mapper = _Mapper(fn, numbered.element_spec[1], many)
    mapper.infer_specs(numbered, shapes)

    def call(row: Any, element: Any) -> Any:
        specs = list(mapper.specs.values())
        dtypes = [tf.string, *(spec.dtype for spec in specs), *[tf.int32] * len(specs) * many]
        message, *parts = tf.numpy_function(mapper, [row, *_flat(element)], dtypes)
        dataset_assertions.require_empty(message)
        arrays, shapes = parts[: len(specs)], parts[len(specs) :]
        for array, spec in zip(arrays, specs, strict=True):
            array.set_shape(spec.shape)
        result = structures.replaced(mapper.example, dict(zip(mapper.specs, arrays, strict=True)))
        return cut_rows(result, dict(zip(mapper.specs, shapes, strict=True))) if many else result

    example = structures.mapped(lambda _, x: x[:1] if many else x, mapper.example)
    return sources.PyMapDataset(sources.PyMapSource(source, call, example, many))
