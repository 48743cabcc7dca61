"""All that differs by framework, and every use of a private Keras, JAX or torch name.

`keras` is the active generation: Keras 3, or `tf_keras` under `TF_USE_LEGACY_KERAS=1`.
`ops` and `tree` are always Keras 3's; they work on TensorFlow's tensors in both.
"""

from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, keras, ops, tree
from safelayers.frameworks.errors import SafeLayersError, keeping_weights
from safelayers.frameworks.parts import Callback, Layer, Loss, Metric, register
from safelayers.frameworks.tensors import (
    compiled,
    dtype_of,
    get_mask,
    is_concrete,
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
    "SafeLayersError",
    "Tensor",
    "compiled",
    "dtype_of",
    "get_mask",
    "is_concrete",
    "is_symbolic",
    "keeping_weights",
    "keras",
    "ops",
    "register",
    "set_mask",
    "to_float",
    "to_numpy",
    "to_tensor",
    "tree",
]
