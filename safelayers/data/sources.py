"""Arrays and datasets behind one face: light keys to shuffle, and each key's sample."""

import copy
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safelayers.data import chains, shuffling, storage
from safelayers.data.elements import first, map_elements, on_whole_element, size_of
from safelayers.data.sample_files import SampleFile
from safelayers.data.shuffling import Shuffler
from safelayers.inputs import columns, structures
from safelayers.inputs.dataset_assertions import WithOurErrors
from safelayers.inputs.dataset_inspection import INTERNAL_OP_NAME

CORES = os.cpu_count() or 1


class Source:
    """A stream of keys, in order or shuffled. A key tells a row's number and its sample."""

    count: int  # This is the number of samples, or one of TensorFlow's negative cardinalities.
    sample_buffer: int  # This many keys may wait in memory.
    is_batched = False  # This is true if the source's elements are batches already.

    def keys(self, shuffler: Shuffler | None = None) -> tf.data.Dataset:
        raise NotImplementedError

    def row(self, key: Any) -> Any:
        return key[0]

    def sample(self, key: Any) -> Any:
        return key[1]

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> tf.data.Dataset:
        return map_elements(self.keys(shuffler), self.sample)

    def batches(self, shuffler: Shuffler | None, size: int) -> tf.data.Dataset | None:
        """Return whole batches at once, if the source can gather them; else None."""
        return None


class ArraySource(Source):
    """A source in memory. Its keys are row numbers."""

    def __init__(self, source: Any) -> None:
        self.source, self.count = columns.counted(source)
        with tf.device("CPU"):
            self.columns = columns.each_column(storage.stored, self.source)
        self.sample_buffer = self.count
        self.uneven = {
            path: column.shapes
            for path, column in structures.leaves(self.columns)
            if isinstance(column, storage.RaggedColumn)
        }

    def keys(self, shuffler: Shuffler | None = None) -> tf.data.Dataset:
        rows = tf.data.Dataset.range(self.count)
        return rows if shuffler is None else shuffler.whole(rows)

    def row(self, key: Any) -> Any:
        return key

    def sample(self, key: Any) -> Any:
        return structures.mapped(lambda _, column: column[key], self.columns)

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> tf.data.Dataset:
        if (batches := self.batches(shuffler, chunk)) is None:
            return self.keys(shuffler).map(self.sample, calls)
        return batches.unbatch()  # One call gathers many samples.

    def batches(self, shuffler: Shuffler | None, size: int) -> tf.data.Dataset | None:
        return None if self.uneven else self.keys(shuffler).batch(size).map(self.sample)


class DatasetSource(Source):
    """A dataset as a source. Its keys are its numbered elements."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        endless = chains.is_endless(dataset)
        self.count = tf.data.INFINITE_CARDINALITY if endless else int(dataset.cardinality())
        self.sample_buffer = shuffling.buffer_size(first(dataset))
        self.is_batched = chains.is_batched(dataset)

    def keys(self, shuffler: Shuffler | None = None) -> tf.data.Dataset:
        keys, steps = self._shuffled(shuffler)
        return functools.reduce(_apply_step, steps, keys)

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> tf.data.Dataset:
        if shuffler is None:
            return self._dataset
        keys, steps = self._shuffled(shuffler)
        # This comes first, so that no step follows the heavy maps.
        samples = map_elements(keys, self.sample)
        return functools.reduce(functools.partial(_apply_step, numbered=False), steps, samples)

    def _shuffled(self, shuffler: Shuffler | None) -> tuple[tf.data.Dataset, list[chains.Step]]:
        """Return keys from the dataset's cheapest stage, and the steps that remain."""
        if shuffler is None:
            return self._dataset.enumerate(), []
        root, steps = chains.split_off_steps(self._dataset)
        if (tensors := chains.sliced_tensors(root)) is not None:
            rows = ArraySource(tensors)
            return rows.keys(shuffler).map(lambda row: (row, rows.sample(row))), steps
        if chains.is_in_memory(root):
            return shuffler.whole(root.enumerate()), steps
        keys, steps = _cheapest_stage(root.enumerate(), steps)
        return shuffler.stream(keys), steps


def _cheapest_stage(
    keys: tf.data.Dataset, steps: list[chains.Step]
) -> tuple[tf.data.Dataset, list[chains.Step]]:
    """Return the stream where it is smallest between filters and repeats, and the later steps."""
    once = list(itertools.takewhile(lambda step: step.repeats is None, steps))
    stages = list(itertools.accumulate(once, _apply_step, initial=keys))
    start = max((index + 1 for index, step in enumerate(once) if step.keep), default=0)
    best = min(range(start, len(stages)), key=lambda index: int(size_of(first(stages[index]))))
    return stages[best], steps[best:]


def _apply_step(
    dataset: tf.data.Dataset, step: chains.Step, numbered: bool = True
) -> tf.data.Dataset:
    """Apply a step of the source to samples, or if `numbered` to `(row, sample)` pairs."""
    change, keep = step.map, step.keep
    if change is not None:
        return map_elements(
            dataset, (lambda key: (key[0], change(key[1]))) if numbered else change, step.calls
        )
    if keep is not None:
        return dataset.filter(
            on_whole_element(dataset, (lambda key: keep(key[1])) if numbered else keep)
        )
    return (
        dataset.with_options(step.options) if step.repeats is None else dataset.repeat(step.repeats)
    )


class FileSource(Source):
    """Samples in a file. Its keys are read a chunk at a time."""

    def __init__(self, file: SampleFile) -> None:
        self._file, self.count = file, len(file)
        example = first(self._samples(self._chunks(None, 1)))
        self.sample_buffer = shuffling.buffer_size(example)
        self._chunk = shuffling.chunk_size(example)

    def _chunks(self, shuffler: Shuffler | None, size: int) -> tf.data.Dataset:
        file, rows = self._file, tf.data.Dataset.range(self.count)

        def read(rows: Any) -> Any:
            layout = file.layout
            return layout.shaped(
                tf.numpy_function(file.read, [rows], layout.dtypes, name=INTERNAL_OP_NAME)
            )

        return (rows if shuffler is None else shuffler.whole(rows)).batch(size).map(read)

    def _samples(self, chunks: tf.data.Dataset) -> tf.data.Dataset:
        return map_elements(chunks.unbatch(), self._file.layout.decoded)

    def keys(self, shuffler: Shuffler | None = None) -> tf.data.Dataset:
        return self._samples(self._chunks(shuffler, self._chunk).prefetch(2)).enumerate()

    def batches(self, shuffler: Shuffler | None, size: int) -> tf.data.Dataset | None:
        layout = self._file.layout
        return (
            map_elements(self._chunks(shuffler, size), layout.decoded) if layout.is_dense else None
        )


class PyMapSource(Source):
    """The result of `py_map`. It shuffles its inner source, and thus before the function runs.

    `call(row, sample)` runs the user's function. It gives a sample like `example`, or with `many` a
    dataset of them.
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

    def with_inner(self, inner: Source) -> "PyMapSource":
        """Return the same map over another source, whose samples have the same spec."""
        mapped = copy.copy(self)
        mapped.inner = inner
        return mapped

    def _result(self, key: Any) -> Any:
        return self._call(self.inner.row(key), self.inner.sample(key))

    def keys(self, shuffler: Shuffler | None = None) -> tf.data.Dataset:
        def spread(row: Any, samples: tf.data.Dataset) -> tf.data.Dataset:
            return tf.data.Dataset.zip(tf.data.Dataset.from_tensors(row).repeat(), samples)

        inner = self.inner
        keys = map_elements(
            inner.keys(shuffler), lambda key: (inner.row(key), self._result(key)), 2 * CORES
        )
        if not self._many:
            return keys
        keys = keys.flat_map(spread)
        return keys if shuffler is None else shuffler.runs(keys)

    def samples(self, shuffler: Shuffler | None, chunk: int, calls: int) -> tf.data.Dataset:
        if self._many:
            return super().samples(shuffler, chunk, calls)
        return map_elements(self.inner.keys(shuffler), self._result, 2 * CORES)


class PyMapDataset(WithOurErrors):
    """The samples of a `PyMapSource`, in order. `pipeline` goes back to that source."""

    def __init__(self, source: PyMapSource) -> None:
        super().__init__(source.samples(None, 1, CORES))
        self.source = source


def source_of(source: Any) -> Source:
    if isinstance(source, PyMapDataset):
        return source.source
    if not isinstance(source, tf.data.Dataset):
        return ArraySource(source)
    tensors = chains.sliced_tensors(source)
    return DatasetSource(source) if tensors is None else ArraySource(tensors)
