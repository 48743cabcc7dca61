"""Tensors of any framework: conversion, masks, and whether their values can be read."""

import functools
from collections.abc import Callable
from typing import Any

import keras as keras3
import numpy as np
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from safelayers.frameworks.config import FRAMEWORK, Tensor, ops

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
    from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
elif FRAMEWORK == "jax":
    import jax


def get_mask(x: Any) -> Tensor | None:
    return get_keras_mask(x)


def set_mask(x: Tensor, mask: Tensor | None) -> None:
    set_keras_mask(x, mask)


def dtype_of(x: Tensor) -> str:
    return keras3.backend.standardize_dtype(x.dtype)


def compute_dtype(dtype: Any) -> str:
    """The name of a dtype, or of the one in which a policy of either generation computes."""
    dtype = getattr(dtype, "compute_dtype", dtype)
    return keras3.backend.standardize_dtype(
        dtype.removeprefix("mixed_") if isinstance(dtype, str) else dtype
    )


def is_symbolic(x: Any) -> bool:
    """Whether `x` is a functional model's placeholder, of either generation."""
    return any(cls.__name__ == "KerasTensor" for cls in type(x).__mro__)


def is_dense(x: Any) -> bool:
    """Whether `x` is a plain tensor or array: not sparse, not ragged."""
    return isinstance(x, np.ndarray) or (
        ops.is_tensor(x) and type(x).__name__ not in ("SparseTensor", "RaggedTensor", "BCOO")
    )


def is_variable(x: Any) -> bool:
    """Whether `x` is a variable that has its value. It reads no attribute of any other object."""
    if issubclass(type(x), keras3.Variable):
        return x._value is not None
    return FRAMEWORK == "tensorflow" and issubclass(type(x), tf.Variable)


def primal(x: Tensor) -> Tensor:
    """`x` without the derivatives that JAX carries beside it."""
    while FRAMEWORK == "jax" and isinstance(x, jax.core.Tracer) and hasattr(x, "primal"):
        x = x.primal
    return x


def is_concrete(x: Any) -> bool:
    """Whether Python can read the values of `x` now."""
    if is_symbolic(x):
        return False
    if FRAMEWORK == "tensorflow":
        return not tf.is_symbolic_tensor(x)
    if FRAMEWORK == "jax":
        return not isinstance(primal(x), jax.core.Tracer)
    return not getattr(x, "is_meta", False)


def to_numpy(x: Any) -> np.ndarray:
    return ops.convert_to_numpy(primal(x)) if ops.is_tensor(x) else np.asarray(x)


def to_tensor(x: Any) -> Tensor:
    """A dense tensor from a tensor, an array or a list. A tensor comes back as it is."""
    if is_symbolic(x):
        return x
    if not ops.is_tensor(x) and not isinstance(x, keras3.Variable):
        x = np.asarray(x)
        if x.dtype == object:  # as a pandas column of mixed origin is
            x = np.array(x.tolist())
        if x.dtype.kind == "u" and x.itemsize > 1:  # torch has few kernels for these
            x = x.astype("int64")
        if x.dtype == "int64":  # Keras narrows it, which must not wrap into range
            x = x.clip(-(2**31), 2**31 - 1)
        x = np.require(x, requirements=["C", "W"])
    return ops.convert_to_tensor(x, sparse=False)


def to_float(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if it is that wide already."""
    return x if dtype_of(x) in ("float32", "float64") else ops.cast(x, "float32")


def row_max(x: Tensor) -> Tensor:
    """The maximum over the last axis, which is kept. Keras's `max` refuses an empty batch."""
    if FRAMEWORK == "tensorflow":
        return tf.reduce_max(x, -1, keepdims=True)
    return x.amax(-1, keepdim=True) if FRAMEWORK == "torch" else x.max(-1, keepdims=True)


def in_tensorflow_xla() -> bool:
    """Whether TensorFlow is tracing a function that XLA will compile."""
    return FRAMEWORK == "tensorflow" and GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a pure function of tensors under XLA, even if its caller is not compiled.

    Tensors go by position, and hashable settings by keyword. On torch it runs as it is.
    """
    if FRAMEWORK == "torch":
        return function

    @functools.cache
    def specialised(**settings: Any) -> Callable[..., Any]:
        def bound(*tensors: Tensor) -> Any:
            return function(*tensors, **settings)

        if FRAMEWORK == "jax":
            return jax.jit(bound)
        return tf.function(bound, jit_compile=True, autograph=False)

    @functools.wraps(function)
    def run(*tensors: Tensor, **settings: Any) -> Any:
        if in_tensorflow_xla():
            return function(*tensors, **settings)
        return specialised(**settings)(*tensors)

    return run
