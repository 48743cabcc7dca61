"""These stores carry a few images out of a compiled training step, and are never saved.

The store is never a weight. TensorFlow and torch need not know of it at all. JAX must carry it in
the model's state, so there it is a variable that always reads as zeros outside the step.
"""

import contextlib
from typing import Any

import keras as keras3
import numpy as np

from safelayers.frameworks import stack
from safelayers.frameworks.active import ops
from safelayers.frameworks.config import FRAMEWORK, KerasVariable, Tensor
from safelayers.frameworks.tensors import is_concrete, to_numpy

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax


class _TensorFlowStore:
    variables: tuple[KerasVariable, ...] = ()

    def __init__(self) -> None:
        self._strategy = tf.distribute.get_strategy()

    def allocate(self, size: int) -> None:
        scope = contextlib.nullcontext() if tf.distribute.has_strategy() else self._strategy.scope()
        with tf.init_scope(), scope:
            self._buffer = tf.Variable(
                lambda: tf.zeros(size),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,  # Each replica has its own.
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def put(self, values: Tensor) -> None:
        tf.raw_ops.ResourceStridedSliceAssign(
            ref=self._buffer.handle, begin=[0], end=tf.shape(values), strides=[1], value=values
        )

    def take(self) -> list[np.ndarray]:
        copies = self._strategy.experimental_local_results(self._buffer)
        taken = [copy.numpy() for copy in copies]
        for copy in copies:
            copy.assign(tf.zeros(copy.shape))
        return taken


class _TorchStore:
    variables: tuple[KerasVariable, ...] = ()

    def allocate(self, size: int) -> None:
        self._held: list[Tensor] = []

    def put(self, values: Tensor) -> None:
        self._held = [values]

    def take(self) -> list[np.ndarray]:
        held, self._held = self._held, []
        return [to_numpy(values) for values in held]


class _OutputVariable(keras3.Variable):
    """This variable moves each value from the JAX trainer to `held`, and itself stays zero."""

    held: Tensor | None = None
    _zeros: Tensor | None = None

    @property
    def _value(self) -> Tensor | None:
        return self._zeros

    @_value.setter
    def _value(self, value: Tensor | None) -> None:
        if value is None or not is_concrete(value):
            self._zeros = value
            return
        if stack.loop().get("function", "fit") in ("fit", "train_on_batch"):
            self.held = value
        with jax.ensure_compile_time_eval():
            self._zeros = jax.numpy.zeros_like(value)


class _JaxStore:
    def allocate(self, size: int) -> None:
        self._buffer = _OutputVariable(
            "zeros", (size,), "float32", trainable=False, autocast=False, name="empty"
        )
        self.variables = (self._buffer,)

    def put(self, values: Tensor) -> None:
        self._buffer.assign(ops.slice_update(self._buffer.value, (0,), values))

    def take(self) -> list[np.ndarray]:
        held, self._buffer.held = self._buffer.held, None
        return [] if held is None else [np.asarray(held)]


# `allocate` makes room for so many floats. `put` writes a vector to its front, and `take` empties
# it, giving one array for each replica. `variables` must be among the owning layer's.
Store: Any = {"tensorflow": _TensorFlowStore, "jax": _JaxStore, "torch": _TorchStore}[FRAMEWORK]
