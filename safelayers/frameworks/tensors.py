"""These functions convert the tensors of any framework, and read their masks and values."""

import functools
import math
from typing import Any

import keras as keras3
import numpy as np
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from safelayers.frameworks.active import native, ops
from safelayers.frameworks.config import Tensor


def get_mask(x: Any) -> Tensor | None:
    return get_keras_mask(x)


def set_mask(x: Tensor, mask: Tensor | None) -> None:
    set_keras_mask(x, mask)


def attached_logits(y_pred: Tensor) -> Tensor | None:
    """Return the logits that Keras attaches to a softmax or a sigmoid, or None.

    On torch they are also found through a view of that output.
    """
    logits = getattr(y_pred, "_keras_logits", None)
    base: Any = getattr(y_pred, "_base", None)
    if logits is None and hasattr(base, "_keras_logits") and base.is_contiguous():
        logits = base._keras_logits.contiguous().clone()
        logits = logits.as_strided(y_pred.shape, y_pred.stride(), y_pred.storage_offset())
    return None if logits is None else to_float(ops.convert_to_tensor(logits))


# An eager step asks for dozens of names, and Keras works each one out from strings.
_dtype_name = functools.lru_cache(maxsize=None, typed=True)(keras3.backend.standardize_dtype)


def dtype_of(x: Tensor) -> str:
    return _dtype_name(x.dtype)


def compute_dtype(dtype: Any) -> str:
    """Return the name of a dtype, or of the one in which a policy of either generation computes."""
    dtype = getattr(dtype, "compute_dtype", dtype)
    return keras3.backend.standardize_dtype(
        dtype.removeprefix("mixed_") if isinstance(dtype, str) else dtype
    )


def static_size(x: Tensor) -> int | None:
    """Return the number of elements, or None if a size is not known until the step runs."""
    shape = tuple(x.shape)
    return math.prod(shape) if all(isinstance(size, int) for size in shape) else None


def is_symbolic(x: Any) -> bool:
    """Return whether `x` is a functional model's placeholder, of either generation."""
    cls: type = type(x)
    return _is_placeholder_class(cls)


@functools.lru_cache(maxsize=256)
def _is_placeholder_class(cls: type) -> bool:
    return any(base.__name__ == "KerasTensor" for base in cls.__mro__)


def is_dense(x: Any) -> bool:
    """Return whether `x` is a plain tensor or array: not sparse, not ragged."""
    return isinstance(x, np.ndarray) or (
        ops.is_tensor(x) and type(x).__name__ not in ("SparseTensor", "RaggedTensor", "BCOO")
    )


def is_concrete(x: Any) -> bool:
    """Return whether Python can read the values of `x` now."""
    return not is_symbolic(x) and native.has_values(x)


def to_numpy(x: Any) -> np.ndarray:
    return ops.convert_to_numpy(native.primal(x)) if ops.is_tensor(x) else np.asarray(x)


def to_tensor(x: Any) -> Tensor:
    """Return a dense tensor for a tensor, an array or a list. A tensor comes back as it is."""
    if is_symbolic(x):
        return x
    if not ops.is_tensor(x) and not isinstance(x, keras3.Variable):
        x = np.asarray(x)
        if x.dtype == object:  # A pandas column of mixed origin has this dtype.
            x = np.array(x.tolist())
        if x.dtype.kind == "u" and x.itemsize > 1:  # torch has few kernels for these dtypes.
            x = x.astype("int64")
        if x.dtype == "int64":
            # Keras narrows this to int32, where a huge id must not wrap into range.
            x = x.clip(-(2**31), 2**31 - 1)
        return native.from_array(np.require(x, requirements=["C", "W"]))
    return ops.convert_to_tensor(x, sparse=False)


def to_float(x: Tensor) -> Tensor:
    """Return `x` in float32, or in float64 if it is that wide already."""
    return x if dtype_of(x) in ("float32", "float64") else ops.cast(x, "float32")
