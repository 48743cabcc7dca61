"""The last batch that a TensorFlow graph has fetched for itself, which the host never sees."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable


class Tap:
    """Keeps each batch until `record[0]` is above 0. A variable shares its value's memory."""

    def __init__(self, spec: Any, record: Any) -> None:
        self.spec, self.record = spec, record
        with tf.device("CPU"):  # made directly, so that no strategy mirrors them
            self.slots = [
                ResourceVariable(tf.zeros((), x.dtype), False, shape=tf.TensorShape(None))
                for x in tf.nest.flatten(spec, expand_composites=True)
            ]

    def on(self, iterator: Any) -> "_Tapped":
        return _Tapped(self, iterator)

    def keep(self, batch: Any) -> None:
        def assign() -> None:
            for slot, x in zip(
                self.slots, tf.nest.flatten(batch, expand_composites=True), strict=True
            ):
                slot.assign(x, read_value=False)

        tf.cond(self.record[0] > 0, lambda: None, assign)

    def last(self) -> Any:
        values = [slot.read_value() for slot in self.slots]
        return tf.nest.pack_sequence_as(self.spec, values, expand_composites=True)


class _Tapped(tf.distribute.DistributedIterator):
    """It stands for either kind of iterator. To `tf.function` it is a nest that holds that one."""

    def __init__(self, tap: Tap, iterator: Any) -> None:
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
