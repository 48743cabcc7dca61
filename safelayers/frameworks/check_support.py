"""What `check` must read of a compiled model, and the ways in which it runs one."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from safelayers.frameworks import introspection
from safelayers.frameworks.active import internals
from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, keras, tree
from safelayers.frameworks.patching import patch_attributes
from safelayers.frameworks.tensors import get_mask, to_numpy

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch

# The method of the compiled loss to which a step hands its labels and outputs.
SCORING_METHOD = "_conform_to_outputs" if LEGACY else "call"
APPLIES_SCALED_GRADIENTS = not LEGACY  # under a LossScaleOptimizer
# Where the classes come from whose attributes are the state of a model or of a data source.
STATEFUL_MODULES = (
    "keras.",
    "tf_keras.",
    "safelayers.",
    "torch.nn.",
    "torch.optim.",
    "torch.utils.data.",
    "tensorflow.python.trackable.data_structures",
    "tensorflow.python.module.",
    "_weakrefset",
)


def is_dict_proxy(x: Any) -> bool:
    """TensorFlow tracks a dict in a proxy, which has the real one as `__wrapped__`."""
    return type(x).__name__ == "_DictWrapper"


def is_compiled(model: Any) -> bool:
    return bool(model._is_compiled if LEGACY else model.compiled)


def count_regularisers(model: Any) -> int:
    if LEGACY:
        return sum(len(layer._callable_losses) for layer in introspection.layers_in(model))
    return sum(weight.regularizer is not None for weight in model.trainable_weights)


def loss_weights(model: Any) -> list[Any]:
    container = internals.loss_container(model)
    return [] if container is None else tree.flatten(container._user_loss_weights)


def metrics_of(model: Any, outputs: Any, index: int) -> list[list[Any]]:
    """The plain and the weighted metrics of one of the flat outputs, once they are built."""
    container = internals.metric_container(model)
    if container is None or not container.built:
        return [[], []]
    if LEGACY:
        return [container._metrics[index], container._weighted_metrics[index]]
    place = [*map(id, container._flatten_y(outputs))].index(id(tree.flatten(outputs)[index]))
    lists = container._flat_metrics, container._flat_weighted_metrics  # empty, if none were given
    return [each[place].metrics if each and each[place] else [] for each in lists]


def as_handed_over(y: Any, y_pred: Tensor, weights: Any, reads_mask: bool) -> tuple[Any, ...]:
    """tf_keras prepares the arguments of a loss or a metric, where Keras 3's see to that."""
    if not LEGACY:
        return y, y_pred, weights
    mask = None if reads_mask else get_mask(y_pred)
    y, y_pred, weights = keras.src.engine.compile_utils.match_dtype_and_rank(y, y_pred, weights)
    unweighted = mask is not None and weights is None
    return y, y_pred, tf.cast(mask, y_pred.dtype) if unweighted else weights


def apply_class_weight(class_weight: Any, batch: Any, source: Any) -> None:
    """Raise what `fit` would for `class_weight` on this batch of `source`, which is not read."""
    if LEGACY:
        weigh = keras.src.engine.data_adapter._make_class_weight_map_fn(class_weight)
        weigh(*tree.map_structure(lambda x: x if x is None else tf.constant(x), tuple(batch)))
        return
    adapters = keras.src.trainers.data_adapters
    is_stream = not tree.is_nested(source) and not hasattr(source, "shape")
    if is_stream and not isinstance(source, keras.utils.PyDataset):
        adapters.get_data_adapter(source, class_weight=class_weight)
    else:
        adapters.get_data_adapter(*batch, class_weight=class_weight)


def text_tensor(strings: np.ndarray) -> Any:
    """Only TensorFlow has such tensors."""
    return tf.constant(strings) if FRAMEWORK == "tensorflow" else strings


def step_afresh(model: Any) -> None:
    """Have `train_on_batch` make one step, with no trace of an earlier one. This is not undone."""
    model.train_function = None
    model.steps_per_execution = 1  # it would look for more batches
    if FRAMEWORK == "torch":
        model.jit_compile = False  # `torch.compile` alone would outlast the whole check
    # A method's `tf.function` would go on using variables that are about to be dropped.
    for layer in introspection.layers_in(model) if FRAMEWORK == "tensorflow" else ():
        for name in {name for cls in type(layer).__mro__ for name in vars(cls)}:
            method = inspect.getattr_static(type(layer), name)
            if isinstance(method, tf.types.experimental.PolymorphicFunction):
                vars(layer)[name] = types.MethodType(method.python_function, layer)


def drop_last_state(model: Any) -> None:
    """On JAX a model holds on to its last step's values, though its variables get others."""
    if FRAMEWORK == "jax":
        model._jax_state = None


def for_few_calls(function: Callable[..., Any], eager: bool) -> Callable[..., Any]:
    """A pure function that no one will differentiate, in the form that is soonest done."""
    if FRAMEWORK == "jax" and not eager:
        quick = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
        return jax.jit(function, compiler_options=quick)
    return torch.no_grad()(function) if FRAMEWORK == "torch" else function


@contextlib.contextmanager
def tensorflow_left_alone() -> Iterator[None]:
    """To save a model, Keras would import it only to ask whether a value is one of its types."""
    if "tensorflow" in sys.modules:
        yield
        return
    lazy = keras.src.utils.module_utils
    with (
        patch_attributes(lazy.tensorflow, _available=False),
        patch_attributes(lazy.gfile, _available=False),
    ):
        yield


def trace_with_open_batch(function: Callable[..., None], *data: Any) -> None:
    """Trace as TensorFlow does when the last batch is short: its size is None."""
    specs = tree.map_structure(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), data)
    tf.function(function).get_concrete_function(*specs)


class Outlet:
    """Numbers that a step writes, under XLA too, and that are no state of its model."""

    def __init__(self, size: int) -> None:
        self._values = np.zeros(size, "float32")
        if FRAMEWORK == "tensorflow":
            self._variable = tf.Variable(self._values, trainable=False)

    def write(self, places: list[int], values: Tensor) -> None:
        def put(values: Any) -> None:
            self._values[places] = to_numpy(values)

        if FRAMEWORK == "tensorflow":
            # A guarded step would take back a write through one of the variable's own methods.
            indices = [[place] for place in places]
            tf.raw_ops.ResourceScatterNdUpdate(
                ref=self._variable.handle, indices=indices, updates=values
            )
        elif FRAMEWORK == "jax":
            jax.debug.callback(put, values)
        else:
            put(values)

    def read(self) -> np.ndarray:
        if FRAMEWORK == "jax":
            jax.effects_barrier()
        return self._variable.numpy() if FRAMEWORK == "tensorflow" else self._values.copy()
