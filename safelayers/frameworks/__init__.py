"""All that differs by framework, and every use of a private name or of a frame.

`keras` is the active generation: Keras 3, or `tf_keras` under `TF_USE_LEGACY_KERAS=1`.
`ops` and `tree` are always Keras 3's; they work on TensorFlow's tensors in both.
`native` holds the framework's primitives (`interface.py`), and `internals` what the generation
of Keras does not offer in public (`keras_3.py`).
"""

from safelayers.frameworks.active import internals, native, ops
from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, Tensors, keras, tree
from safelayers.frameworks.parts import Callback, Layer, Loss, Metric, register
from safelayers.frameworks.patching import intercepted, setting, shadowed
from safelayers.frameworks.stack import keeping_weights
from safelayers.frameworks.tensors import (
    dtype_of,
    get_mask,
    is_concrete,
    is_dense,
    is_symbolic,
    set_mask,
    to_float,
    to_numpy,
    to_tensor,
)

__all__ = [
    "FRAMEWORK",
    "LEGACY",
    "Callback",
    "Layer",
    "Loss",
    "Metric",
    "Tensor",
    "Tensors",
    "dtype_of",
    "get_mask",
    "intercepted",
    "internals",
    "is_concrete",
    "is_dense",
    "is_symbolic",
    "keeping_weights",
    "keras",
    "native",
    "ops",
    "register",
    "set_mask",
    "setting",
    "shadowed",
    "to_float",
    "to_numpy",
    "to_tensor",
    "tree",
]
