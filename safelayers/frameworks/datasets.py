"""This module holds our uses of `tf.data`'s private parts. Importing it imports TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops import dataset_ops, from_generator_op, iterator_ops
from tensorflow.python.data.util import structure
from tensorflow.python.framework import op_callbacks

from safelayers.frameworks.config import exempt_from_autograph

exempt_from_autograph()  # tf.data runs autograph, whatever the Keras backend is.


class DatasetWithContext(dataset_ops.UnaryUnchangedStructureDataset):
    """This dataset's Python iterator reads each element inside the context that `around` makes.

    A generator would not do, as Keras hands the iterator to a graph.
    """

    def __init__(self, dataset: tf.data.Dataset, around: Callable[[], Any]) -> None:
        self._input_dataset, self._around = dataset, around
        super().__init__(dataset, dataset._variant_tensor)

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        with tf.device(self._variant_tensor.device):
            iterator = _Iterator(self)
        iterator.around = self._around
        return iterator


class _Iterator(iterator_ops.OwnedIterator):
    def _next_internal(self) -> Any:
        with self.around():
            return super()._next_internal()


def as_traced(step: tf.data.Dataset) -> Callable[[Any], Any]:
    """Return the traced function of a map or a filter.

    A new trace would see its closure's later values.
    """
    (wrapper,), spec = step._functions(), step._inputs()[0].element_spec

    def call(element: Any) -> Any:
        flat = wrapper.function(*structure.to_tensor_list(spec, element))
        return structure.from_compatible_tensor_list(wrapper.output_structure, flat)

    return call


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a user's function with autograph applied, as `Dataset.map` would apply it."""
    return autograph.convert(recursive=True, user_requested=False)(function)


@contextlib.contextmanager
def replacing_operations(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Have `replace(operation)` give other outputs, or None, for each one of the current graph."""
    graph = tf.compat.v1.get_default_graph()

    def callback(_: str, inputs: Any, attrs: Any, outputs: Any, *name: Any, **where: Any) -> Any:
        return replace(outputs[0].op) if where.get("graph") is graph and outputs else None

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def repeat_while_open(
    acquire: Callable[[], tf.Tensor], release: Callable[[tf.Tensor], tf.Tensor]
) -> tf.data.Dataset:
    """Return a dataset that repeats the int64 scalar which `acquire` gives each of its iterators.

    TensorFlow calls `release` on that scalar when it destroys the iterator, finished or not.
    `from_generator` does the same in public, but its Python calls would pass for the user's.
    """
    return from_generator_op._GeneratorDataset(
        tf.constant(0), lambda _: acquire(), tf.identity, release, tf.TensorSpec((), tf.int64)
    )
