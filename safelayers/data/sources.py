"""Arrays and datasets behind one face: light keys to shuffle, and each key's sample."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers import structures
from safelayers.backend import SafeLayersError
from safelayers.backend.datasets import WithOurErrors, our_errors, sliced_tensors
from safelayers.data import columns, storage

# What the samples that wait in a shuffle may take up, unless they are in memory anyway.
_BUFFER_BYTES = 128 * 2**20
CORES = os.cpu_count() or 1


def first(dataset: Any) -> Any:
    with our_errors():
        for element in dataset.take(1):
            return element
    raise SafeLayersError(columns.EMPTY)


def as_one(*arguments: Any) -> Any:
    """The element that `Dataset.map` unpacked."""
    return arguments if len(arguments) > 1 else arguments[0]


def buffer_size(element: Any) -> int:
    """How many such elements to keep waiting."""
    arrays = [np.asarray(leaf) for leaf in tf.nest.flatten(element, expand_composites=True)]
    sizes = [sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in arrays]
    return max(_BUFFER_BYTES // (sum(sizes) + 200 * len(sizes)), 128)


class Source:
    """`keys` are shuffled, then `opened`. An opened key is a row's number and its sample."""

    keys: Any
    count: int  # of samples, or one of TensorFlow's negative cardinalities
    key_buffer: int  # how many keys may wait in memory
    sample_buffer: int  # and how many opened ones
    has_runs = False  # whether one key opens into many samples

    def identity(self) -> bytes:
        """What tells this source from others, as far as it can be known without a pass."""
        return str(self.count).encode()

    def opened(self, keys: Any) -> Any:
        return keys

    def row(self, key: Any) -> Any:
        return key[0]

    def sample(self, key: Any) -> Any:
        return key[1]


class Arrays(Source):
    """A source in memory. Its keys are row numbers, and need no opening."""

    def __init__(self, source: Any) -> None:
        self.source, self.count = columns.counted(source)
        with tf.device("CPU"):
            self._columns = columns.each_column(storage.stored, self.source)
        self.keys = tf.data.Dataset.range(self.count)
        self.key_buffer = self.sample_buffer = self.count
        self.uneven = {
            path: column.shapes
            for path, column in structures.leaves(self._columns)
            if isinstance(column, storage.Uneven)
        }

    def identity(self) -> bytes:
        return b"".join(column.digest() for _, column in structures.leaves(self._columns))

    def row(self, key: Any) -> Any:
        return key

    def sample(self, key: Any) -> Any:
        return structures.mapped(lambda _, column: column[key], self._columns)


class Elements(Source):
    """A dataset as a source. Its keys are its numbered elements."""

    def __init__(self, dataset: Any) -> None:
        self.count = int(dataset.cardinality())
        self.keys = dataset.enumerate()
        size = buffer_size(first(dataset))
        self.key_buffer = self.sample_buffer = min(size, self.count) if self.count > 0 else size


class Mapped(Source):
    """What `py_map` makes of a source. It has that source's keys, so it shuffles before it loads.

    `call(row, sample)` gives a sample like `example`, or with `many` a dataset of them.
    """

    def __init__(
        self, inner: Source, call: Callable[[Any, Any], Any], example: Any, many: bool
    ) -> None:
        self._inner, self._call, self._many = inner, call, many
        self.keys, self.key_buffer = inner.keys, inner.key_buffer
        self.count = tf.data.UNKNOWN_CARDINALITY if many and inner.count > 0 else inner.count
        self.sample_buffer = buffer_size(example)
        self.has_runs = inner.has_runs or many

    def identity(self) -> bytes:
        return self._inner.identity()

    def opened(self, keys: Any) -> Any:
        def open_key(*parts: Any) -> Any:
            row = self._inner.row(as_one(*parts))
            return row, self._call(row, self._inner.sample(as_one(*parts)))

        def spread(row: Any, samples: Any) -> Any:
            return tf.data.Dataset.zip(tf.data.Dataset.from_tensors(row).repeat(), samples)

        opened = self._inner.opened(keys).map(open_key, 2 * CORES)
        return opened.flat_map(spread) if self._many else opened


class MappedDataset(WithOurErrors):
    """The samples of a `Mapped` source, in order. `pipeline` goes back to that source."""

    def __init__(self, source: Mapped) -> None:
        super().__init__(source.opened(source.keys).map(lambda _, sample: sample))
        self.source = source


def source_of(source: Any) -> Source:
    if isinstance(source, MappedDataset):
        return source.source
    if not isinstance(source, tf.data.Dataset):
        return Arrays(source)
    tensors = sliced_tensors(source)
    return Elements(source) if tensors is None else Arrays(tensors)
