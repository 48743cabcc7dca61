"""Functions of a dataset's whole element, which `Dataset.map` would unpack."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safelayers.errors import SafeLayersError
from safelayers.inputs.columns import EMPTY
from safelayers.inputs.dataset_assertions import our_errors


def on_whole_element(
    dataset: tf.data.Dataset, function: Callable[[Any], Any]
) -> Callable[..., Any]:
    """Adapt a function of one whole element to the dataset's methods, which unpack a tuple."""
    unpacked = type(dataset.element_spec) is tuple

    def packed(*parts: Any) -> Any:
        return function(parts if unpacked else parts[0])

    return packed


def map_elements(
    dataset: tf.data.Dataset, function: Callable[[Any], Any], calls: int | None = None
) -> tf.data.Dataset:
    return dataset.map(on_whole_element(dataset, function), calls)


def first(dataset: tf.data.Dataset) -> Any:
    with our_errors():
        for element in dataset.take(1):
            return element
    raise SafeLayersError(EMPTY, "unreadable_data")


def size_of(element: Any) -> tf.Tensor:
    """Return the bytes that an element takes up in a buffer, as a tensor."""
    total = tf.constant(0, tf.int64)
    for x in tf.nest.flatten(element, expand_composites=True):
        x = tf.convert_to_tensor(x)
        if x.dtype == tf.string:
            total += tf.reduce_sum(tf.cast(tf.strings.length(x), tf.int64) + 24) + 200
        else:
            total += tf.size(x, tf.int64) * x.dtype.size + 200
    return total
