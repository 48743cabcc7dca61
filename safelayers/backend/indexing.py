"""Indexing within each row of a batch. Indices must be in range.

Keras's own operations broadcast the indices first, or order ties differently on each backend.
"""

from typing import Any

from safelayers.backend.config import FRAMEWORK, Tensor, ops

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch


def take(x: Tensor, indices: Tensor) -> Tensor:
    """`x[b, ..., indices[b, k]]`: `(B, ..., N)` and `(B, K)` give `(B, ..., K)`."""
    if FRAMEWORK == "tensorflow":
        return tf.gather(x, indices, axis=len(x.shape) - 1, batch_dims=1)
    if FRAMEWORK == "jax":
        return jax.vmap(lambda row, i: row.at[..., i].get(mode="promise_in_bounds"))(x, indices)
    return torch.take_along_dim(x, indices.long()[:, *[None] * (x.ndim - 2)], -1)


def add_at(values: Tensor, indices: Tensor, size: Any) -> Tensor:
    """Sums of `values` `(B, K, ...)` by their `indices` `(B, K)`, as `(B, size, ...)`."""
    if FRAMEWORK == "jax":
        return jax.vmap(lambda row, i: jax.ops.segment_sum(row, i, size))(values, indices)
    batch, _, *rest = ops.shape(values)
    flat = indices + size * ops.arange(batch, dtype="int32")[:, None]
    if FRAMEWORK == "tensorflow":
        sums = tf.math.unsorted_segment_sum(values, flat, batch * size)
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
