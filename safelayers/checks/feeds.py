"""A few batches of whatever `fit` takes, read so that training later sees the same data."""

import copy
import dataclasses
import inspect
import itertools
import math
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras, stack, to_numpy, tree
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.reading import dataset_kinds, streams

BATCHES = 4  # that the model is run on
_READ_BATCHES, _READ_VALUES, _READ_SECONDS = 200, 2**25, 1.5
_SCAN_VALUES, _CHUNK_VALUES = 2**28, 2**22
_POOL_VALUES = 2**23
_BATCH_ROWS, _BATCH_VALUES = 32, 2**19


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

    def rows(self, index: Any) -> "Batch":
        return Batch(*(rows(part, index) for part in self))


@dataclasses.dataclass
class Sample:
    batches: list[Batch]  # of one shape, for the model to run on
    seen: list[Batch]  # a stream's batches in its order; for arrays, all of them as one
    labels: list[Batch]  # as many labels as are cheap to look at
    not_finite: Batch | None = None  # rows that hold NaN or inf
    is_stream: bool = False
    is_whole: bool = True  # whether `seen` is all there is
    fixed_size: bool = False  # whether every batch of `fit` has one size
    dataset: Any = None  # a tf.data.Dataset that may be read freely
    disturbed: bool = False  # whether that is the user's own, which could not be copied


def countdown(seconds: float) -> Callable[[], bool]:
    """Tells when so long has been spent working. A busy machine gets ten times as long."""
    wall, work = time.monotonic(), time.process_time()

    def is_over() -> bool:
        passed = time.monotonic() - wall
        return max(min(passed, time.process_time() - work), passed / 10) > seconds

    return is_over


def leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in tree.flatten(structure) if leaf is not None]


def rows(structure: Any, index: Any) -> Any:
    return tree.map_structure(lambda x: None if x is None else _take(x, index), structure)


def _take(x: Any, index: Any) -> Any:
    if isinstance(x, np.ndarray):
        return _as_fit_would(np.array(x[index]))
    index = np.arange(*index.indices(x.shape[0])) if isinstance(index, slice) else np.asarray(index)
    if hasattr(x, "nrows"):
        return type(x).from_row_lengths(*_ragged_rows(x, index))
    wanted, order = np.unique(index, return_inverse=True)  # as a file-backed array needs them
    part = x[wanted].toarray() if hasattr(x, "toarray") else np.asarray(x[wanted])
    return _as_fit_would(part[order])


def _ragged_rows(x: Any, index: np.ndarray) -> tuple[np.ndarray, list[int]]:
    picked = [x[int(i)].numpy() for i in index]
    return np.concatenate(picked), [len(row) for row in picked]


def _as_fit_would(x: np.ndarray) -> np.ndarray:
    if x.dtype == object and x.size and not isinstance(x.flat[0], str | bytes):
        values = [np.nan if value is None else value for value in x.flat]
        x = np.array(values).reshape(*x.shape, *np.shape(values[0]))
    return x.astype(keras.backend.floatx()) if x.dtype == "float64" else x


def _arrays(data: Any) -> Any:
    """`data` with every leaf an array, or something that is indexed as one."""
    if isinstance(data, dict):
        return {key: _arrays(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        if all(
            isinstance(part, dict | tuple | None) or len(getattr(part, "shape", ()))
            for part in data
        ) and not _is_rows(data):
            return (list if isinstance(data, list) else tuple)(map(_arrays, data))
        return np.asarray(data)
    if hasattr(data, "tocsr"):
        return data.tocsr()
    if hasattr(data, "dense_shape"):  # a tf.SparseTensor
        dense = np.zeros(data.dense_shape, data.dtype.as_numpy_dtype)
        dense[tuple(data.indices.numpy().T)] = data.values.numpy()
        return dense
    if hasattr(data, "to_numpy"):  # pandas, whose Series Keras makes a column
        return data.to_numpy().reshape(len(data), -1)
    if data is None or hasattr(data, "nrows") or isinstance(getattr(data, "dtype", 0), np.dtype):
        return data
    if hasattr(data, "detach"):
        return to_numpy(data.detach().cpu())
    return np.asarray(data)


def _is_rows(data: Any) -> bool:
    """Whether a list holds rows of plain numbers, written as tuples."""
    return any(isinstance(part, tuple) and part and np.isscalar(part[0]) for part in data[:1])


def is_stream(x: Any) -> bool:
    return not isinstance(x, dict | list | tuple) and not hasattr(x, "shape")


def read(x: Any, y: Any, weights: Any, batch_size: int | None) -> Sample:
    if not is_stream(x):
        return _read_arrays(Batch(*map(_arrays, (x, y, weights))), batch_size)
    if is_dataset(x):
        return _read_dataset(x, batch_size)
    if hasattr(x, "__getitem__") and hasattr(x, "__len__"):
        return _read_stream(_spread(x), batch_size)
    if not isinstance(x, Iterator):
        return _read_stream(x, batch_size)
    function, arguments = _maker_of(x)
    with streams.kept(function, *arguments.values()):
        return _read_stream(function(*arguments.values()), batch_size)


def _spread(source: Any) -> Iterator[Any]:
    try:
        count = len(source)
    except (TypeError, NotImplementedError):  # an endless PyDataset
        count = _READ_BATCHES
    indices = np.linspace(0, count - 1, min(count, _READ_BATCHES)).round()
    return (source[int(index)] for index in indices)


def check_readable(x: Any) -> None:
    if isinstance(x, Iterator) and not hasattr(x, "__getitem__"):
        _maker_of(x)
    elif is_stream(x) and not isinstance(x, Iterable) and not hasattr(x, "__getitem__"):
        raise SafeLayersError(f"check got {type(x).__name__} as data. Pass what you pass to fit.")


def _maker_of(generator: Any) -> tuple[Any, dict[str, Any]]:
    """The function and the arguments that make a twin of a generator that has not begun."""
    refusal = SafeLayersError(
        f"check got a {type(generator).__name__}, and would use up batches that training needs. "
        "Pass a generator that has not been started, a dataset, or some arrays."
    )
    if not inspect.isgenerator(generator) or inspect.getgeneratorstate(generator) != "GEN_CREATED":
        raise refusal
    code, (values, names) = generator.gi_code, stack.of_generator(generator)
    try:
        values = {k: copy.copy(v) if isinstance(v, Iterator) else v for k, v in values.items()}
    except TypeError:  # it draws on another generator
        raise refusal from None
    cells = tuple(types.CellType(values.get(name)) for name in code.co_freevars)
    # With the flags for *args and **kwargs off, every argument can go by position.
    packed = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & packed).bit_count()
    plain = code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~packed)
    function = types.FunctionType(plain, names, closure=cells)
    return function, {name: values[name] for name in code.co_varnames[:count]}


def _read_dataset(dataset: Any, batch_size: int | None) -> Sample:
    from safelayers.reading.copies import detached  # which imports TensorFlow

    disturbed = False
    if dataset_kinds.remembers_its_passes(dataset):
        try:
            dataset = detached(dataset)
        except SafeLayersError:
            disturbed = True
    declared = leaves(dataset.element_spec)[0].shape[0]
    sample = _read_stream(dataset, batch_size or declared)
    return dataclasses.replace(sample, dataset=dataset, disturbed=disturbed)


def first_batches(stream: Iterable[Any], limit: int = _READ_BATCHES) -> tuple[list[Batch], bool]:
    """As many batches as are cheap to read, and whether that was all of them."""
    batches: list[Batch] = []
    values, deadline = 0, None
    for element in itertools.islice(stream, limit + 1):
        deadline = deadline or time.monotonic() + _READ_SECONDS
        element = tuple(element) if isinstance(element, list) else element
        batch = Batch(*map(_arrays, keras.utils.unpack_x_y_sample_weight(element)))
        if any(not len(leaf.shape) for leaf in leaves(batch)):
            raise SafeLayersError(
                f"The data is not batched: an element has the shapes {batch.shapes}. Make each "
                "element a batch of samples, as dataset.batch(32) does."
            )
        if batches and not batch.size:
            raise SafeLayersError(
                "It yields an empty batch, whose loss is NaN. A PyDataset's __len__ must be "
                "math.ceil(samples / batch_size)."
            )
        batches.append(Batch(*(rows(part, slice(None)) for part in batch)))
        values += _count(batch)
        if len(batches) > limit or values > _READ_VALUES or time.monotonic() > deadline:
            return batches, False
    return batches, True


def _count(structure: Any) -> int:
    return sum(math.prod(n or 1 for n in leaf.shape) for leaf in leaves(structure))


def _rows_to_run(batch: Batch) -> int:
    affordable = _BATCH_VALUES * batch.size // max(_count(batch), 1)
    return min(batch.size, _BATCH_ROWS, max(affordable, 4))


def _check_rows(batch: Batch) -> None:
    counts = {shape[0] if shape else 0 for shape in batch.shapes}
    if counts <= {0}:
        raise SafeLayersError("The data is empty. Look for a filter or a split that leaves no row.")
    if len(counts) > 1:
        raise SafeLayersError(
            f"The arrays have the shapes {batch.shapes}, so not one number of rows. Give every "
            "input and label one row a sample."
        )


def _read_stream(stream: Iterable[Any], batch_size: int | None) -> Sample:
    seen, is_whole = first_batches(stream)
    _check_rows(Batch(None) if not seen else Batch(leaves(seen[0])[0]))
    first = seen[0]
    # Inputs of several sizes, such as the edges and nodes of a graph, cannot be cut to fewer rows.
    fixed = batch_size is not None or len({shape[0] for shape in first.shapes}) > 1

    def cut(batch: Batch) -> Batch:
        return batch if fixed else batch.rows(slice(_rows_to_run(first)))

    alike = [batch for batch in seen if batch.shapes == first.shapes]
    batches = [cut(batch) for batch in alike[:: math.ceil(len(alike) / BATCHES)]]
    odd = next((batch for batch in seen if len(bad_rows(batch))), None)
    return Sample(batches, seen, seen, odd, True, is_whole, fixed)


def bad_rows(batch: Batch) -> np.ndarray:
    """Rows with NaN or inf. Huge arrays are scanned in evenly spread chunks."""
    found = [np.zeros(0, int)]
    for x in leaves(batch):
        if getattr(x.dtype, "kind", None) not in ("f", "O") or hasattr(x, "tocsr"):
            continue
        step = max(_CHUNK_VALUES * x.shape[0] // max(_count(x), 1), 1)
        is_late = countdown(_READ_SECONDS)
        for start in range(0, x.shape[0], step * math.ceil(max(_count(x), 1) / _SCAN_VALUES)):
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
    """All rows, or as many as are cheap to look at, evenly spread."""
    return rows(structure, slice(0, None, math.ceil(_count(structure) / _POOL_VALUES) or 1))


def _read_arrays(data: Batch, batch_size: int | None) -> Sample:
    _check_rows(data)
    size = min(batch_size or _rows_to_run(data), data.size)
    generator = np.random.default_rng(0)
    count = min(BATCHES, data.size // size)
    picks = generator.choice(data.size, (count, size), replace=False)
    pool = Batch(None, *sampled((data.y, data.weights)))
    bad = bad_rows(data)
    odd = data.rows(np.concatenate([bad, picks[0]])[:size]) if len(bad) else None
    fixed = batch_size is not None and data.size % size == 0
    return Sample([data.rows(pick) for pick in picks], [data], [pool], odd, fixed_size=fixed)
