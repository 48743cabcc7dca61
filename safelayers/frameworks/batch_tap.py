"""The last batch that a TensorFlow graph has fetched for itself, which the host never sees."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable


def _components(structure: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


class BatchTap:
    """Keeps each batch until `record[0]` is above 0. A variable shares its value's memory."""

    def __init__(self, iterator: Any, record: Any) -> None:
        self.spec, self.record = iterator.element_spec, record
        # Where the batches are, and made directly, so that no strategy mirrors them.
        with tf.device(iterator._iterator_resource.device):
            self.slots = [
                UninitializedVariable(False, shape=tf.TensorShape(None), dtype=x.dtype)
                for x in _components(self.spec)
            ]

    def on(self, iterator: Any) -> "_Tapped":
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
    """Keras takes it for an iterator. To `tf.function` it is a nest that holds the real one."""

    def __init__(self, tap: BatchTap, iterator: Any) -> None:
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
