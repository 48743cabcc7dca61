"""This module reads a few batches of whatever `fit` takes, so that training later sees the same
data.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import math
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from safelayers.checks.report import NotRun
from safelayers.checks.slicing import (
    Batch,
    arrays,
    bad_rows,
    check_rows,
    count_values,
    leaves,
    rows_a_chunk,
    sampled,
)
from safelayers.checks.user_code import user_code
from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras, stack
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.inputs import dataset_inspection, stream_state

BATCHES = 4  # The model is run on this many batches.
READ_SECONDS = 1.5
_READ_BATCHES, _READ_VALUES = 200, 2**25
_COPIED_VALUES, _LIGHT_ROWS = 2**26, 300
_BATCH_ROWS, _BATCH_VALUES, _SOME_ROWS = 32, 150_000, 2000


@dataclasses.dataclass
class DataSample:
    batches: list[Batch]  # The model runs on these, which all have one shape.
    seen: list[Batch]  # These are a stream's batches in order, or all arrays as one batch.
    labels: list[Batch]  # These are as many labels as are cheap to look at.
    walk: Callable[[], Iterator[Batch]]  # This reads all of the data, a piece at a time.
    not_finite: Batch | None = None  # These rows hold NaN or inf.
    is_stream: bool = False
    length: int | None = None  # A stream has this many batches.
    is_endless: bool = False
    fixed_size: bool = False  # This tells whether every batch of `fit` has one size.
    dataset: Any = None  # This is a tf.data.Dataset that may be read freely.
    # This is true if `dataset` is the user's own, which could not be copied.
    disturbed: bool = False
    # This batch has the planned size, if `batches` were given more rows.
    narrow: Batch | None = None

    def some_rows(self, most: int = _SOME_ROWS) -> list[Batch]:
        """Return as many rows as are cheap to work on, in order and spread over what was read."""
        first = self.seen[0]
        wanted = min(max(rows_a_chunk(first), _BATCH_ROWS), most)
        if first.size > wanted and first.is_aligned:
            # The rows are drawn at random, since a stride may be the period of the labels.
            picks = np.random.default_rng(0).choice(first.size, wanted, replace=False)
            return [first.rows(np.sort(picks))]
        if not self.is_stream:
            return [first.rows(slice(None))]
        count = math.ceil(wanted / first.size)
        return self.seen[:: max(len(self.seen) // count, 1)][:count]

    def training_batches(self) -> Iterator[Batch]:
        """Yield batches to train on without end. They are the same each time, so that
        runs compare.
        """
        first, generator = self.narrow or self.batches[0], np.random.default_rng(0)
        while True:
            for batch in self.seen:
                if batch.shapes == first.shapes:
                    yield batch
                elif batch.shapes == tuple((batch.size, *x[1:]) for x in first.shapes):
                    order = generator.permutation(batch.size)
                    for end in range(first.size, batch.size + 1, first.size):
                        yield batch.rows(order[end - first.size : end])


def is_stream(x: Any) -> bool:
    return not isinstance(x, dict | list | tuple) and not hasattr(x, "shape")


def read(data: Batch, batch_size: int | None, seconds: float) -> DataSample:
    """Read a sample of the data. A stream is read for about `seconds` at most."""
    x = data.x
    if not is_stream(x):
        with user_code():
            data = arrays(data)
        return _read_arrays(data, batch_size)
    if is_dataset(x):
        return _read_dataset(x, batch_size, seconds)
    length = _length(x)
    if not hasattr(x, "__getitem__") or not hasattr(x, "__len__"):
        return _read_stream(functools.partial(_restarted, x), batch_size, seconds, length)
    count = length or _READ_BATCHES * (length is None)
    spread = np.linspace(0, count - 1, min(count, _READ_BATCHES)).round()
    sample = _read_stream(lambda: (x[int(i)] for i in spread), batch_size, seconds, length)
    return dataclasses.replace(
        sample,
        walk=lambda: _batches(x[i] for i in itertools.islice(itertools.count(), length)),
        length=length,
        is_endless=length is None,
    )


def widened(sample: DataSample) -> DataSample | None:
    """Return the sample with batches of the usual size, if its own are too small to judge by and
    its rows are cheap.
    """
    first = sample.batches[0]
    if sample.is_stream or first.size >= _BATCH_ROWS / 2 or affordable_rows(first) < _LIGHT_ROWS:
        return None
    wider = _read_arrays(sample.seen[0], None).batches
    return dataclasses.replace(sample, batches=wider, narrow=first)


def _length(source: Any) -> int | None:
    # A generator has no length, and nor has an endless PyDataset.
    with user_code(), contextlib.suppress(TypeError, NotImplementedError):
        return len(source)
    return None


def _restarted(stream: Any) -> Iterator[Any]:
    if not isinstance(stream, Iterator):
        yield from stream
        return
    function, arguments = _generator_recipe(stream)
    with stream_state.kept(function, *arguments.values()):
        yield from function(*arguments.values())


def check_readable(x: Any) -> None:
    if isinstance(x, Iterator) and not hasattr(x, "__getitem__"):
        _generator_recipe(x)
    elif is_stream(x) and not isinstance(x, Iterable) and not hasattr(x, "__getitem__"):
        raise SafeLayersError(
            f"check got {type(x).__name__} as data. Pass what you pass to fit.", "invalid_argument"
        )


def _generator_recipe(generator: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function and the arguments that make a copy of a generator that has not begun."""
    refusal = SafeLayersError(
        f"check got a {type(generator).__name__}, and would use up batches that training needs. "
        "Pass a generator that has not been started, a dataset, or some arrays.",
        "invalid_argument",
    )
    if not inspect.isgenerator(generator) or inspect.getgeneratorstate(generator) != "GEN_CREATED":
        raise refusal
    code, (values, names) = generator.gi_code, stack.of_generator(generator)
    try:
        values = {k: copy.copy(v) if isinstance(v, Iterator) else v for k, v in values.items()}
    except TypeError:  # An argument is another generator, which cannot be copied.
        raise refusal from None
    cells = tuple(types.CellType(values.get(name)) for name in code.co_freevars)
    # With the flags for *args and **kwargs off, every argument can go by position.
    packed = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & packed).bit_count()
    plain = code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~packed)
    function = types.FunctionType(plain, names, closure=cells)
    return function, {name: values[name] for name in code.co_varnames[:count]}


def _read_dataset(given: Any, batch_size: int | None, seconds: float) -> DataSample:
    from safelayers.inputs import dataset_copies

    dataset, disturbed, count = given, False, int(given.cardinality())
    if dataset_inspection.remembers_its_passes(given):
        try:
            dataset = dataset_copies.detached(given)
        except SafeLayersError:
            disturbed = True
    with user_code():
        declared = leaves(dataset.element_spec)[0].shape[0]
    length = count if count >= 0 else None
    sample = _read_stream(lambda: dataset, batch_size or declared, seconds, length)
    is_miniature = dataset is not given and dataset_copies.has_miniature(given)
    if is_miniature and 0 <= count * count_values(sample.seen[0]) <= _COPIED_VALUES:
        sample.walk = lambda: _batches(dataset_copies.detached(given, whole=True))
    elif is_miniature or disturbed:
        sample.walk = functools.partial(_only_some, sample.seen)
    return dataclasses.replace(sample, dataset=dataset, disturbed=disturbed, is_endless=count == -1)


def _only_some(seen: list[Batch]) -> Iterator[Batch]:
    yield from seen
    raise NotRun("the dataset is too large to copy, so only a part of it was read")


def _batches(stream: Iterable[Any], limit: int | None = None) -> Iterator[Batch]:
    """Read the user's stream. An error of the code that takes these batches does not pass here."""
    with user_code():
        yield from map(_batch_of, itertools.islice(stream, limit))


def _batch_of(element: Any) -> Batch:
    element = tuple(element) if isinstance(element, list) else element
    batch = arrays(Batch(*keras.utils.unpack_x_y_sample_weight(element)))
    if any(not len(leaf.shape) for leaf in leaves(batch)):
        raise SafeLayersError(
            f"The data is not batched: an element has the shapes {batch.shapes}. Make each "
            "element a batch of samples, as dataset.batch(32) does.",
            "unbatched_data",
        )
    return batch.rows(slice(None))


def first_batches(
    stream: Iterable[Any], seconds: float, limit: int = _READ_BATCHES
) -> tuple[list[Batch], bool]:
    """Return as many batches as are cheap to read, and whether that was all of them."""
    batches: list[Batch] = []
    values, deadline = 0, None
    for batch in _batches(stream, limit + 1):
        deadline = deadline or time.monotonic() + seconds
        if batches and not batch.size:
            raise SafeLayersError(
                "It yields an empty batch, whose loss is NaN. A PyDataset's __len__ must be "
                "math.ceil(samples / batch_size).",
                "unreadable_data",
            )
        batches.append(batch)
        values += count_values(batch)
        if len(batches) > limit or values > _READ_VALUES or time.monotonic() > deadline:
            return batches, False
    return batches, True


def affordable_rows(batch: Batch) -> int:
    """Return how many rows like these are quick to run."""
    return max(_BATCH_VALUES * batch.size // max(count_values(batch), 1), 4)


def _rows_to_run(batch: Batch) -> int:
    return min(batch.size, _BATCH_ROWS, affordable_rows(batch))


def _read_stream(
    start: Callable[[], Iterable[Any]], batch_size: int | None, seconds: float, length: int | None
) -> DataSample:
    seen, is_whole = first_batches(start(), seconds)
    check_rows(Batch(None) if not seen else Batch(leaves(seen[0])[0]))
    first = seen[0]
    # Inputs of several sizes, such as the edges and nodes of a graph, cannot be cut to fewer rows.
    fixed = batch_size is not None or not first.is_aligned

    def cut(batch: Batch) -> Batch:
        return batch if fixed else batch.rows(slice(_rows_to_run(first)))

    alike = [batch for batch in seen if batch.shapes == first.shapes]
    batches = [cut(batch) for batch in alike[:: math.ceil(len(alike) / BATCHES)]]
    not_finite = next((batch for batch in seen if len(bad_rows(batch))), None)
    length = len(seen) if is_whole and length is None else length
    return DataSample(
        batches,
        seen,
        seen,
        lambda: _batches(start()),
        not_finite,
        is_stream=True,
        length=length,
        fixed_size=fixed,
    )


def _read_arrays(data: Batch, batch_size: int | None) -> DataSample:
    with user_code():
        check_rows(data)
    size = min(batch_size or _rows_to_run(data), data.size)
    generator = np.random.default_rng(0)
    count = min(BATCHES, data.size // size)
    picks = generator.choice(data.size, (count, size), replace=False)
    with user_code():  # Rows are converted only as they are taken, and a file is read only then.
        pool = Batch(None, *sampled((data.y, data.weights)))
        bad = bad_rows(data)
        not_finite = data.rows(np.concatenate([bad, picks[0]])[:size]) if len(bad) else None
        batches = [data.rows(pick) for pick in picks]
    fixed = batch_size is not None and data.size % size == 0
    step = rows_a_chunk(data)

    def walk() -> Iterator[Batch]:
        with user_code():
            yield from (
                data.rows(slice(start, start + step)) for start in range(0, data.size, step)
            )

    return DataSample(batches, [data], [pool], walk, not_finite, fixed_size=fixed)
