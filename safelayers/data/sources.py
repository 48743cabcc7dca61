"""Arrays and datasets behind one face: light keys to shuffle, and each key's sample."""

import copy
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safelayers.data import chains, shuffling, storage
from safelayers.data.elements import each, first, size_of, whole
from safelayers.data.sample_files import SampleFile
from safelayers.data.shuffling import Shuffler
from safelayers.inputs import columns, structures
from safelayers.inputs.dataset_assertions import WithOurErrors
from safelayers.inputs.dataset_inspection import OUR_OWN

CORES = os.cpu_count() or 1


class Source:
    """A stream of keys, in order or shuffled. A key tells a row's number and its sample."""

    count: int  # of samples, or one of TensorFlow's negative cardinalities
    sample_buffer: int  # how many keys may wait in memory
    is_batched = False  # whether what it takes for samples are batches

    def keys(self, shuffler: Shuffler | None = None) -> Any:
        raise NotImplementedError

    def row(self, key: Any) -> Any:
        return key[0]

    def sample(self, key: Any) -> Any:
        return key[1]

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> Any:
        return each(self.keys(shuffler), self.sample)

    def batches(self, shuffler: Shuffler | None, size: int) -> Any:
        """Whole batches at once, if the source can gather them; else None."""
        return None


class Arrays(Source):
    """A source in memory. Its keys are row numbers."""

    def __init__(self, source: Any) -> None:
        self.source, self.count = columns.counted(source)
        with tf.device("CPU"):
            self.columns = columns.each_column(storage.stored, self.source)
        self.sample_buffer = self.count
        self.uneven = {
            path: column.shapes
            for path, column in structures.leaves(self.columns)
            if isinstance(column, storage.Uneven)
        }

    def keys(self, shuffler: Shuffler | None = None) -> Any:
        rows = tf.data.Dataset.range(self.count)
        return rows if shuffler is None else shuffler.whole(rows)

    def row(self, key: Any) -> Any:
        return key

    def sample(self, key: Any) -> Any:
        return structures.mapped(lambda _, column: column[key], self.columns)

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> Any:
        if self.uneven:
            return self.keys(shuffler).map(self.sample, calls)
        return self.batches(shuffler, chunk).unbatch()  # one call for many samples

    def batches(self, shuffler: Shuffler | None, size: int) -> Any:
        return None if self.uneven else self.keys(shuffler).batch(size).map(self.sample)


class Elements(Source):
    """A dataset as a source. Its keys are its numbered elements."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        endless = chains.is_endless(dataset)
        self.count = tf.data.INFINITE_CARDINALITY if endless else int(dataset.cardinality())
        self.sample_buffer = shuffling.buffer_size(first(dataset))
        self.is_batched = chains.is_batched(dataset)

    def keys(self, shuffler: Shuffler | None = None) -> Any:
        keys, steps = self._shuffled(shuffler)
        return functools.reduce(_replayed, steps, keys)

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> Any:
        if shuffler is None:
            return self._dataset
        keys, steps = self._shuffled(shuffler)
        samples = each(keys, self.sample)  # first, so that no step follows the heavy maps
        return functools.reduce(functools.partial(_replayed, numbered=False), steps, samples)

    def _shuffled(self, shuffler: Shuffler | None) -> tuple[Any, list[chains.Step]]:
        """Keys from before the dataset's maps, where they are lightest, and the steps to follow."""
        if shuffler is None:
            return self._dataset.enumerate(), []
        root, steps = chains.peeled(self._dataset)
        if (tensors := chains.sliced_tensors(root)) is not None:
            rows = Arrays(tensors)
            return rows.keys(shuffler).map(lambda row: (row, rows.sample(row))), steps
        if chains.is_in_memory(root):
            return shuffler.whole(root.enumerate()), steps
        keys, steps = _lightest(root.enumerate(), steps)
        return shuffler.stream(keys), steps


def _lightest(keys: Any, steps: list[chains.Step]) -> tuple[Any, list[chains.Step]]:
    """A stream where it is cheapest to hold, and the steps that remain: past its filters, before
    it repeats, and where its elements are smallest."""
    once = list(itertools.takewhile(lambda step: step.repeats is None, steps))
    stages = list(itertools.accumulate(once, _replayed, initial=keys))
    start = max((index + 1 for index, step in enumerate(once) if step.keep), default=0)
    best = min(range(start, len(stages)), key=lambda index: int(size_of(first(stages[index]))))
    return stages[best], steps[best:]


def _replayed(dataset: Any, step: chains.Step, numbered: bool = True) -> Any:
    """A step of the source, applied to samples, or if `numbered` to `(row, sample)` pairs."""
    change, keep = step.map, step.keep
    if change is not None:
        return each(
            dataset, (lambda key: (key[0], change(key[1]))) if numbered else change, step.calls
        )
    if keep is not None:
        return dataset.filter(whole(dataset, (lambda key: keep(key[1])) if numbered else keep))
    return (
        dataset.with_options(step.options) if step.repeats is None else dataset.repeat(step.repeats)
    )


class Stored(Source):
    """Samples in a file. Its keys are read a chunk at a time."""

    def __init__(self, file: SampleFile) -> None:
        self._file, self.count = file, len(file)
        example = first(self._samples(self._chunks(None, 1)))
        self.sample_buffer = shuffling.buffer_size(example)
        self._chunk = shuffling.chunk_size(example)

    def _chunks(self, shuffler: Shuffler | None, size: int) -> Any:
        file, rows = self._file, tf.data.Dataset.range(self.count)

        def read(rows: Any) -> Any:
            layout = file.layout
            return layout.shaped(tf.numpy_function(file.read, [rows], layout.dtypes, name=OUR_OWN))

        return (rows if shuffler is None else shuffler.whole(rows)).batch(size).map(read)

    def _samples(self, chunks: Any) -> Any:
        return each(chunks.unbatch(), self._file.layout.decoded)

    def keys(self, shuffler: Shuffler | None = None) -> Any:
        return self._samples(self._chunks(shuffler, self._chunk).prefetch(2)).enumerate()

    def batches(self, shuffler: Shuffler | None, size: int) -> Any:
        layout = self._file.layout
        return each(self._chunks(shuffler, size), layout.decoded) if layout.is_dense else None


class Mapped(Source):
    """What `py_map` makes of a source. It shuffles that source, and so before it loads.

    `call(row, sample)` runs the user's function. It gives a sample like `example`, or with `many`
    a dataset of them.
    """

    def __init__(
        self,
        inner: Source,
        call: Callable[[Any, Any], Any],
        example: Any,
        many: bool,
    ) -> None:
        self.inner, self._call, self._many = inner, call, many
        self.count = tf.data.UNKNOWN_CARDINALITY if many and inner.count > 0 else inner.count
        self.sample_buffer = shuffling.buffer_size(example)
        has_axes = all(x.ndim for _, x in structures.leaves(example))
        self.is_batched = inner.is_batched and has_axes and not many

    def with_inner(self, inner: Source) -> "Mapped":
        """Return the same map over another source, whose samples have the same spec."""
        mapped = copy.copy(self)
        mapped.inner = inner
        return mapped

    def _result(self, key: Any) -> Any:
        return self._call(self.inner.row(key), self.inner.sample(key))

    def keys(self, shuffler: Shuffler | None = None) -> Any:
        def spread(row: Any, samples: Any) -> Any:
            return tf.data.Dataset.zip(tf.data.Dataset.from_tensors(row).repeat(), samples)

        inner = self.inner
        keys = each(
            inner.keys(shuffler), lambda key: (inner.row(key), self._result(key)), 2 * CORES
        )
        if not self._many:
            return keys
        keys = keys.flat_map(spread)
        return keys if shuffler is None else shuffler.runs(keys)

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> Any:
        if self._many:
            return super().samples(shuffler, chunk, calls)
        return each(self.inner.keys(shuffler), self._result, 2 * CORES)


class MappedDataset(WithOurErrors):
    """The samples of a `Mapped` source, in order. `pipeline` goes back to that source."""

    def __init__(self, source: Mapped) -> None:
        super().__init__(source.samples(None, 1, CORES))
        self.source = source


def source_of(source: Any) -> Source:
    if isinstance(source, MappedDataset):
        return source.source
    if not isinstance(source, tf.data.Dataset):
        return Arrays(source)
    tensors = chains.sliced_tensors(source)
    return Elements(source) if tensors is None else Arrays(tensors)
