"""This module reads the private parts of Keras's image layers, and runs them inside `tf.data`."""

import sys
from typing import Any

from keras.src.utils.backend_utils import DynamicBackend

from safelayers.frameworks import stack
from safelayers.frameworks.config import FRAMEWORK, LEGACY, KerasLayer, Tensor, keras

# The layers' `supports_jit` speaks for TensorFlow, whose XLA has no kernel for affine transforms.
WARPS_COMPILE = FRAMEWORK == "jax"
NEAREST = {"interpolation": "nearest", "_interpolation_method": "nearest"}


def comes_from(layer: KerasLayer, *packages: str) -> bool:
    """Return whether a layer is from one of these Keras packages, which have no public base."""
    modules = [cls.__module__.partition(".src.layers.")[2] for cls in type(layer).__mro__]
    return any(module.startswith(packages) for module in modules)


def stated_range(layer: KerasLayer) -> Any:
    return getattr(layer, "value_range", None) or getattr(layer, "_value_range", None)


def float32_attributes() -> dict[str, Any]:
    """Return the attributes that make a layer compute in float32.

    tf_keras has no setter for its policy.
    """
    attributes = {"_dtype_policy": keras.mixed_precision.Policy("float32")}
    if LEGACY:
        attributes["_compute_dtype_object"] = sys.modules["tensorflow"].float32
    return attributes


def runs_in_tf_data(layer: KerasLayer) -> bool:
    """Return whether the layer can switch to TensorFlow's operations, as image layers do."""
    return FRAMEWORK == "tensorflow" or isinstance(getattr(layer, "backend", None), DynamicBackend)


def in_tf_data(x: Any) -> bool:
    """Return whether `x` is a tensor in a function that `tf.data` is tracing."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not tf.is_symbolic_tensor(x):
        return False
    return FRAMEWORK != "tensorflow" or stack.in_dataset_function()


def backend_for(x: Tensor) -> Any:
    """Return what an image layer has as its `backend` while it runs on `x`.

    `keras.ops` cannot switch.
    """
    return DynamicBackend("tensorflow" if in_tf_data(x) else FRAMEWORK)
