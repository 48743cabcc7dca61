"""The crossentropies of logits, as plain functions. Classes lie along the last axis."""

import math

from safelayers.backend import Tensor, ops
from safelayers.backend.tensors import row_max


def _normaliser(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The largest logit, and `-log p` of its class. Their sum would round away a small loss.

    A row that is not finite gives inf, and a gradient of 0 once the caller drops it. Choosing by
    the row's mask would do the same, at half the speed for few classes.
    """
    largest = ops.stop_gradient(row_max(logits))
    shifted = logits - largest
    powers = ops.exp(ops.where(shifted <= 0, shifted, math.inf))
    return largest[..., 0], ops.log(ops.sum(powers, -1))


def sparse(logits: Tensor, ids: Tensor, smoothing: float) -> Tensor:
    """`-(1 - s) log p[id] - s mean(log p)`, with no one-hot tensor."""
    largest, least_loss = _normaliser(logits)
    chosen = ops.take_along_axis(logits, ids[..., None], -1)[..., 0]
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * ops.mean(logits, -1)
    return least_loss + (largest - chosen)


def categorical(logits: Tensor, mass: Tensor, smoothing: float) -> Tensor:
    """The sum over classes of `mass` times that class's `sparse` loss."""
    largest, least_loss = _normaliser(logits)
    total = ops.sum(mass, -1)
    # A class with no mass may have a logit of -inf.
    gap = ops.sum(mass * ops.where(mass > 0, largest[..., None] - logits, 0.0), -1)
    if smoothing:
        gap = (1 - smoothing) * gap + smoothing * total * (largest - ops.mean(logits, -1))
    return total * least_loss + gap


def binary(logits: Tensor, yes: Tensor, no: Tensor, scored: Tensor, smoothing: float) -> Tensor:
    """`-yes log p - no log(1 - p)`, after each has given `s / 2` of itself to the other."""
    logits = ops.where(scored, logits, 0.0)
    moved = smoothing / 2 * (yes - no)
    return (yes - moved) * ops.softplus(-logits) + (no + moved) * ops.softplus(logits)
