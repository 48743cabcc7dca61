"""Labels that are sequences of one-hot or soft rows, which are padded with rows of zeros.

Such a row adds nothing to any crossentropy. A row of -1 would reward Keras's without bound.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safelayers.data.elements import map_elements
from safelayers.data.padding import Padding
from safelayers.inputs import dataset_assertions, structures
from safelayers.inputs.structures import Path

_SURVEYED = 1024  # A stream need not end, so later samples are checked as they are batched.


def _are_distributions(rows: Any) -> tf.Tensor:
    rows = tf.cast(rows, tf.float32)
    adds_up = tf.abs(tf.reduce_sum(rows, -1) - 1) < 1e-2
    return adds_up & tf.reduce_all(rows >= 0, -1) & (tf.shape(rows)[-1] > 1)


def _holds(samples: tf.data.Dataset, path: Path) -> bool:
    def check_rows(sample: Any) -> tf.Tensor:
        return _are_distributions(structures.at(sample, path))

    any_rows = False
    with dataset_assertions.our_errors():
        for rows in map_elements(samples.take(_SURVEYED), check_rows).as_numpy_iterator():
            if not rows.all():
                return False
            any_rows |= bool(rows.size)
    return any_rows


def found(spec: Any, padding: Padding, samples: Callable[[], Any]) -> list[Path]:
    """Return the paths of the labels that hold only one-hot rows and would be padded with -1."""
    if not isinstance(spec, tuple):
        return []
    return [
        path
        for path, part in structures.leaves(spec)
        if part.shape.rank == 2
        and part.shape[0] is None
        and padding.stated_for(path) is None
        and padding.value(path, spec) == -1
        and _holds(samples(), path)
    ]


def checked(batches: tf.data.Dataset, paths: list[Path]) -> tf.data.Dataset:
    """Make the batches raise if a row at `paths` is not one-hot, as zeros would be a label."""

    def check(batch: Any) -> Any:
        for path in paths:
            rows = structures.at(batch, path)
            fit = _are_distributions(rows) | tf.reduce_all(rows == tf.zeros_like(rows), -1)
            message = (
                f"{structures.named('sample', path)} holds one-hot rows in the first {_SURVEYED} "
                "samples, which are padded with zeros, but other rows in a later one. Mend that "
                "label, or say how to pad, as in pad=(0, -1) for several labels a step."
            )
            dataset_assertions.require(tf.reduce_all(fit), [message])
        return batch

    return map_elements(batches, check) if paths else batches
