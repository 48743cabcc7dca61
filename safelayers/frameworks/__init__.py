"""This package holds all that differs by framework, and every use of a private name or a frame.

`keras` is the active generation: Keras 3, or `tf_keras` under `TF_USE_LEGACY_KERAS=1`.
`ops` and `tree` are always Keras 3's; they work on TensorFlow's tensors in both.
`native` holds the framework's primitives (`interface.py`), and `internals` what the generation
of Keras does not offer in public (`keras_3.py`).
"""

from safelayers.frameworks.active import internals, native, ops
from safelayers.frameworks.base_classes import Callback, Layer, Loss, Metric, register
from safelayers.frameworks.config import (
    FRAMEWORK,
    LEGACY,
    KerasLayer,
    KerasLoss,
    KerasMetric,
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    Tensor,
    Tensors,
    keras,
    tree,
)
from safelayers.frameworks.patching import patch_attributes, setting, wrap_method
from safelayers.frameworks.stack import restore_weights_on_error
from safelayers.frameworks.tensors import (
    dtype_of,
    get_mask,
    is_concrete,
    is_dense,
    is_symbolic,
    set_mask,
    static_size,
    to_float,
    to_numpy,
    to_tensor,
)

__all__ = [
    "FRAMEWORK",
    "LEGACY",
    "Callback",
    "KerasLayer",
    "KerasLoss",
    "KerasMetric",
    "KerasModel",
    "KerasOptimizer",
    "KerasVariable",
    "Layer",
    "Loss",
    "Metric",
    "Tensor",
    "Tensors",
    "dtype_of",
    "get_mask",
    "internals",
    "is_concrete",
    "is_dense",
    "is_symbolic",
    "keras",
    "native",
    "ops",
    "patch_attributes",
    "register",
    "restore_weights_on_error",
    "set_mask",
    "setting",
    "static_size",
    "to_float",
    "to_numpy",
    "to_tensor",
    "tree",
    "wrap_method",
]
