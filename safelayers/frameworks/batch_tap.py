"""A TensorFlow graph may fetch its own batches. This module keeps the last one for the host."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable


def _components(structure: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


class BatchTap:
    """A tap keeps the latest batch until the fault record shows a fault.

    The batch is held in variables, which share its memory and so copy nothing.
    """

    def __init__(self, iterator: tf.data.Iterator, record: tf.Variable) -> None:
        self.spec, self.record = iterator.element_spec, record
        # The variables lie on the batches' device, and are made directly so that no strategy
        # mirrors them.
        with tf.device(iterator._iterator_resource.device):
            self.slots = [
                UninitializedVariable(False, shape=tf.TensorShape(None), dtype=x.dtype)
                for x in _components(self.spec)
            ]

    def on(self, iterator: tf.data.Iterator) -> "_Tapped":
        return _Tapped(self, iterator)

    def keep(self, batch: Any) -> None:
        def assign() -> None:
            for slot, x in zip(self.slots, _components(batch), strict=True):
                slot.assign(x, read_value=False)

        tf.cond(self.record[0] > 0, lambda: None, assign)

    def last(self) -> Any:
        values = [slot.read_value() for slot in self.slots]
        return tf.nest.pack_sequence_as(self.spec, values, expand_composites=True)


class _Tapped(tf.distribute.DistributedIterator):
    """This iterator hands each batch to a tap.

    To `tf.function` it is a nested structure that holds the real iterator.
    """

    def __init__(self, tap: BatchTap, iterator: tf.data.Iterator) -> None:
        self.tap, self.iterator = tap, iterator

    def __tf_flatten__(self) -> tuple[Any, Any]:
        return (self.tap,), (self.iterator,)

    @classmethod
    def __tf_unflatten__(cls, metadata: Any, components: Any) -> "_Tapped":
        return cls(*metadata, *components)

    def __iter__(self) -> "_Tapped":
        return self

    def __next__(self) -> Any:
        batch = next(self.iterator)
        self.tap.keep(batch)
        return batch

    get_next = __next__

    def get_next_as_optional(self) -> Any:
        batch = self.iterator.get_next_as_optional()
        tf.cond(batch.has_value(), lambda: self.tap.keep(batch.get_value()), lambda: None)
        return batch
