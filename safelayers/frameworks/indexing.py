"""Indexing within each row of a batch. Indices must be in range.

Keras's own operations broadcast the indices first, or order ties differently on each backend.
"""

from typing import Any

from safelayers.frameworks.config import FRAMEWORK, Tensor, ops

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch

_IN_BOUNDS = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def take(x: Tensor, indices: Tensor) -> Tensor:
    """`x[..., indices[..., k]]`: `(..., N)` and `(..., K)` give `(..., K)`."""
    if FRAMEWORK == "tensorflow":
        return tf.gather(x, indices, batch_dims=len(x.shape) - 1)
    if FRAMEWORK == "jax":
        return jax.numpy.take_along_axis(x, indices, -1, **_IN_BOUNDS)
    return torch.gather(x, -1, indices.long())


def add_at(values: Tensor, indices: Tensor, size: Any) -> Tensor:
    """Sums of `values` `(B, K, ...)` by their `indices` `(B, K)`, as `(B, size, ...)`."""
    batch, _, *rest = ops.shape(values)
    flat = indices + size * ops.arange(batch, dtype="int32")[:, None]
    if FRAMEWORK == "tensorflow":
        sums = tf.math.unsorted_segment_sum(values, flat, batch * size)
    elif FRAMEWORK == "jax":
        sums = jax.numpy.zeros((batch * size, *rest), values.dtype)
        sums = sums.at[flat].add(values, **_IN_BOUNDS)
    else:
        sums = values.new_zeros((batch * size, *rest))
        sums.index_add_(0, flat.flatten(), values.flatten(0, 1))
    return ops.reshape(sums, (batch, size, *rest))


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis, and their indices. Of equals, the first comes first."""
    if FRAMEWORK != "torch":
        return ops.top_k(x, k)
    values, indices = torch.sort(x, descending=True, stable=True)
    return values[..., :k], indices[..., :k].int()
