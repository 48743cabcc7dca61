"""This module holds the crossentropies of logits, as plain functions.

Classes lie along the last axis.
"""

import math
from collections.abc import Callable

from safelayers.frameworks import Tensor, native, ops, static_size
from safelayers.reading.log_softmax import below, largest_of, shifted

_FEW = 2**14  # To store so many logits once more costs less than a kernel does.


def _least_loss(shifted: Tensor) -> Tensor:
    """Return `-log p` of the likeliest class.

    Adding the largest logit would round away a small loss.
    """
    return ops.log(ops.sum(ops.exp(shifted), -1))


def sparse(logits: Tensor, ids: Tensor, smoothing: float) -> Tensor:
    """Return `-(1 - s) log p[id] - s mean(log p)`, with no one-hot tensor."""

    def value(logits: Tensor, ids: Tensor) -> Tensor:
        return sparse_with_gradient(logits, ids, smoothing)[0]

    def gradient(upstream: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
        # XLA shares this work with the forward pass.
        return sparse_with_gradient(logits, ids, smoothing)[1](upstream)

    return native.with_row_gradients(value, gradient, logits, ids)


def sparse_with_gradient(
    logits: Tensor, ids: Tensor, smoothing: float
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return `sparse`, and its gradient as a function of the upstream one, for a caller that does
    both.
    """
    largest, classes = largest_of(logits), logits.shape[-1]
    lowered = below(logits, largest)
    powers = ops.exp(lowered)
    total = ops.sum(powers, -1)
    # To gather from `lowered` saves operations, but may make XLA store it.
    is_large = (size := static_size(logits)) is None or size > _FEW
    source = logits if native.in_xla() and is_large else lowered
    chosen = native.take(source, ids[..., None])
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * ops.mean(source, -1, keepdims=True)
    chosen = below(chosen, largest) if source is logits else chosen

    def gradient(upstream: Tensor) -> Tensor:
        is_label = ops.equal(ops.arange(classes, dtype="int32"), ids[..., None])
        shares = (upstream[..., None] * (own + smoothing / classes) for own in (1 - smoothing, 0))
        # An inf is left out, since its scale is 0.
        finite = ops.where(powers < math.inf, powers, 0.0)
        return finite * (upstream / total)[..., None] - ops.where(is_label, *shares)

    return ops.log(total) - chosen[..., 0], gradient


def categorical(logits: Tensor, mass: Tensor, smoothing: float) -> Tensor:
    """Return the sum over classes of `mass` times that class's `sparse` loss."""
    logits, total = shifted(logits), ops.sum(mass, -1)
    # A class with no mass may have a logit of -inf.
    chosen = ops.sum(mass * ops.where(mass > 0, logits, 0.0), -1)
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * total * ops.mean(logits, -1)
    return total * _least_loss(logits) - chosen


def binary(logits: Tensor, yes: Tensor, no: Tensor, scored: Tensor, smoothing: float) -> Tensor:
    """Return `-yes log p - no log(1 - p)`, after each has given `s / 2` of itself to the other."""
    logits = ops.where(scored, logits, 0.0)
    moved = smoothing / 2 * (yes - no)
    return (yes - moved) * ops.softplus(-logits) + (no + moved) * ops.softplus(logits)
