"""A layer keeps these counts from call to call, but no weights file holds them."""

import sys
from typing import Any

import keras as keras3

from safelayers.frameworks.base_classes import Layer
from safelayers.frameworks.config import LEGACY, KerasVariable, Tensor
from safelayers.frameworks.preprocessing import in_tf_data


class Counters:
    """This object holds a vector of float32 counts that start at 0.

    Keras does not look inside this object, so the counts are none of the owning layer's weights.
    That layer must be a `LayerWithCounters`.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._dataset_variable: Tensor | None = None
        if LEGACY:
            self.variable: KerasVariable = self._tensorflow_variable()
        else:
            self.variable = keras3.Variable(
                "zeros", (size,), "float32", trainable=False, autocast=False, name="counters"
            )

    def add(self, amounts: Tensor) -> Tensor:
        """Add to the counts and return the new totals."""
        if in_tf_data(amounts):  # A map runs on TensorFlow, and in threads, on every backend.
            if self._dataset_variable is None:
                self._dataset_variable = self._tensorflow_variable()
            return self._dataset_variable.assign_add(amounts)
        totals = amounts + self.variable
        self.variable.assign(totals)
        return totals

    def _tensorflow_variable(self) -> Tensor:
        tf = sys.modules["tensorflow"]
        with tf.init_scope():
            return tf.Variable(tf.zeros(self._size), trainable=False, name="counters")


class LayerWithCounters(Layer):
    """This layer shows its `counters` to those parts of Keras that must know all its state."""

    counters: Counters | None = None

    @property
    def variables(self) -> list[KerasVariable]:
        """Add the counters, since JAX takes a step's state from this list.

        Under tf_keras they are left out, since it would take them for weights.
        """
        own = [] if self.counters is None or LEGACY else [self.counters.variable]
        return [*super().variables, *own]

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """Add the counters to a SavedModel of tf_keras, which traces training and so needs them."""
        children = super()._trackable_children(save_type, **kwargs)
        if LEGACY and save_type == "savedmodel" and self.counters is not None:
            # A variable that is a direct child would be loaded as one of the layer's weights.
            holder = sys.modules["tensorflow"].__internal__.tracking.AutoTrackable()
            holder.variable = self.counters.variable
            children["saved_counters"] = holder
        return children
