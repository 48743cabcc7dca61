"""This module reads a compiled model's private state for `check`, and runs the model for it."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from safelayers.frameworks import introspection
from safelayers.frameworks.active import internals
from safelayers.frameworks.config import (
    FRAMEWORK,
    LEGACY,
    KerasMetric,
    KerasModel,
    Tensor,
    keras,
    tree,
)
from safelayers.frameworks.patching import patch_attributes
from safelayers.frameworks.tensors import get_mask, to_numpy

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch

# A step hands its labels and outputs to this method of the compiled loss.
SCORING_METHOD = "_conform_to_outputs" if LEGACY else "call"
APPLIES_SCALED_GRADIENTS = not LEGACY  # This matters only under a LossScaleOptimizer.
# The attributes of classes from these modules hold the state of a model or of a data source.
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
    """Return whether `x` is TensorFlow's proxy for a tracked dict, which is its `__wrapped__`."""
    return type(x).__name__ == "_DictWrapper"


def is_compiled(model: KerasModel) -> bool:
    return bool(model._is_compiled if LEGACY else model.compiled)


def count_regularisers(model: KerasModel) -> int:
    if LEGACY:
        return sum(len(layer._callable_losses) for layer in introspection.layers_in(model))
    return sum(weight.regularizer is not None for weight in model.trainable_weights)


def loss_weights(model: KerasModel) -> list[Any]:
    container = internals.loss_container(model)
    return [] if container is None else tree.flatten(container._user_loss_weights)


def metrics_of(model: KerasModel, outputs: Any, index: int) -> list[list[KerasMetric]]:
    """Return the plain and the weighted metrics of one of the flat outputs, once they are built."""
    container = internals.metric_container(model)
    if container is None or not container.built:
        return [[], []]
    if LEGACY:
        return [container._metrics[index], container._weighted_metrics[index]]
    place = [*map(id, container._flatten_y(outputs))].index(id(tree.flatten(outputs)[index]))
    # Each list is empty if no such metrics were given.
    lists = container._flat_metrics, container._flat_weighted_metrics
    return [each[place].metrics if each and each[place] else [] for each in lists]


def as_handed_over(y: Any, y_pred: Tensor, weights: Any, reads_mask: bool) -> tuple[Any, ...]:
    """Return the labels, output and weights as Keras would pass them to a loss or a metric.

    tf_keras first matches their dtypes and ranks. In Keras 3 the loss or the metric does that
    itself.
    """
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


def inner_variables(model: KerasModel) -> list[Any]:
    """Return the framework's own variables behind those of a model."""
    return [getattr(variable, "_value", variable) for variable in model.variables]


class _Parameter:
    """This gives a parameter of torch the few members of a Keras variable that `check` uses."""

    def __init__(self, parameter: Any) -> None:
        self._parameter, self.trainable = parameter, parameter.requires_grad
        self.dtype = parameter.dtype

    def numpy(self) -> np.ndarray:
        return to_numpy(self._parameter.detach())

    def assign(self, value: Any) -> None:
        self._parameter.data.copy_(torch.as_tensor(value))


def bare_parameters(model: KerasModel) -> list[tuple[str, Any]]:
    """Return, by name, the parameters that torch knows in a model and Keras does not."""
    if FRAMEWORK != "torch":
        return []
    known = set(map(id, [*inner_variables(model), *(v.value for v in model.metrics_variables)]))
    named = (pair for x in introspection.layers_in(model) for pair in x._parameters.items())
    return [(name, _Parameter(x)) for name, x in named if x is not None and id(x) not in known]


def text_tensor(strings: np.ndarray) -> Any:
    """Return strings as a tensor on TensorFlow. The other frameworks have no tensors of text."""
    return tf.constant(strings) if FRAMEWORK == "tensorflow" else strings


def step_afresh(model: KerasModel) -> None:
    """Have `train_on_batch` make one step, with no trace of an earlier one. This is not undone."""
    model.train_function = None
    model.steps_per_execution = 1  # With more, the step would look for further batches.
    if FRAMEWORK == "torch":
        model.jit_compile = False  # `torch.compile` alone would take longer than the whole check.
    # A method's `tf.function` would go on using variables that are about to be dropped.
    for layer in introspection.layers_in(model) if FRAMEWORK == "tensorflow" else ():
        for name in {name for cls in type(layer).__mro__ for name in vars(cls)}:
            method = inspect.getattr_static(type(layer), name)
            if isinstance(method, tf.types.experimental.PolymorphicFunction):
                vars(layer)[name] = types.MethodType(method.python_function, layer)


def drop_last_state(model: KerasModel) -> None:
    """Drop the values of the last step, which a model on JAX keeps after its variables change."""
    if FRAMEWORK == "jax":
        model._jax_state = None


def for_few_calls(
    function: Callable[..., Any], eager: bool, is_heavy: bool = False
) -> Callable[..., Any]:
    """Return a pure function in the form that is quickest for a few calls with no gradient."""
    if FRAMEWORK == "jax" and not eager:
        # Level 0 compiles soonest, but its code takes three times as long on a batch of images.
        level = int(is_heavy)
        quick = {"xla_backend_optimization_level": level, "xla_llvm_disable_expensive_passes": True}
        return jax.jit(function, compiler_options=quick)
    return torch.no_grad()(function) if FRAMEWORK == "torch" else function


@contextlib.contextmanager
def tensorflow_left_alone() -> Iterator[None]:
    """Keep Keras from importing TensorFlow, which saving does only to test the type of a value."""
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
    """Trace with a batch size of None, as TensorFlow does when the last batch is short."""
    specs = tree.map_structure(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), data)
    tf.function(function).get_concrete_function(*specs)


class Outlet:
    """An outlet carries numbers out of a step, under XLA too, without being part of the model."""

    def __init__(self, size: int) -> None:
        self._values = np.zeros(size, "float32")
        if FRAMEWORK == "tensorflow":
            self._variable = tf.Variable(self._values, trainable=False)

    def write(self, places: list[int], values: Tensor) -> None:
        def put(values: Any) -> None:
            self._values[places] = to_numpy(values)

        if FRAMEWORK == "tensorflow":
            # A guarded step would roll back a write through one of the variable's own methods.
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
