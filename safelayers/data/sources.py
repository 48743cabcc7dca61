"""Arrays and datasets behind one face: light keys to shuffle, and each key's sample."""

from typing import Any

import numpy as np
import tensorflow as tf

from safelayers import structures
from safelayers.backend import SafeLayersError
from safelayers.backend.datasets import our_errors
from safelayers.data import columns

# What the samples that wait in a shuffle may take up, unless they are in memory anyway.
_BUFFER_BYTES = 128 * 2**20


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


class Arrays:
    """A source in memory. Its keys are row numbers."""

    def __init__(self, source: Any) -> None:
        self.source, self.count = columns.counted(source)
        with tf.device("CPU"):
            self._columns = columns.each_column(columns.stored, self.source)
        self.keys = tf.data.Dataset.range(self.count)
        self.buffer = self.count
        self.uneven = {
            path: column.shapes
            for path, column in structures.leaves(self._columns)
            if isinstance(column, columns.Uneven)
        }

    def row(self, key: Any) -> Any:
        return key

    def sample(self, key: Any) -> Any:
        return structures.mapped(lambda _, column: column[key], self._columns)


class Elements:
    """A dataset as a source. Its keys are numbered elements."""

    def __init__(self, dataset: Any) -> None:
        self.count = int(dataset.cardinality())
        self.keys = dataset.enumerate()
        self.buffer = buffer_size(first(dataset))
        if self.count > 0:
            self.buffer = min(self.buffer, self.count)

    def row(self, key: Any) -> Any:
        return key[0]

    def sample(self, key: Any) -> Any:
        return key[1]


Source = Arrays | Elements


def source_of(source: Any) -> Source:
    return Elements(source) if isinstance(source, tf.data.Dataset) else Arrays(source)


def as_long_as(dataset: Any, other: Any) -> Any:
    """`dataset` with the length of `other`, if known: `fit` needs it in order to count steps."""
    if other.cardinality() == tf.data.UNKNOWN_CARDINALITY:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(other.cardinality()))
