"""The crossentropies of logits, as plain functions. Classes lie along the last axis."""

import math

from safelayers.backend import Tensor, ops
from safelayers.backend.loops import with_row_slopes
from safelayers.backend.tensors import row_max


def _powers(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The largest logit, and the exponential of each logit less that.

    A row that is not finite sums to inf, and has a gradient of 0 once the caller drops it. Choosing
    by the row's mask would do the same, at half the speed for few classes.
    """
    largest = ops.stop_gradient(row_max(logits))
    shifted = logits - largest
    return largest[..., 0], ops.exp(ops.where(shifted <= 0, shifted, math.inf))


def _normaliser(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The largest logit, and `-log p` of its class. Their sum would round away a small loss."""
    largest, powers = _powers(logits)
    return largest, ops.log(ops.sum(powers, -1))


def sparse(logits: Tensor, ids: Tensor, smoothing: float) -> Tensor:
    """`-(1 - s) log p[id] - s mean(log p)`, with no one-hot tensor."""

    def value(logits: Tensor, ids: Tensor) -> Tensor:
        largest, least_loss = _normaliser(logits)
        chosen = ops.take_along_axis(logits, ids[..., None], -1)[..., 0]
        if smoothing:
            chosen = (1 - smoothing) * chosen + smoothing * ops.mean(logits, -1)
        return least_loss + (largest - chosen)

    def slope(upstream: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
        (_, powers), classes = _powers(logits), logits.shape[-1]
        scale = upstream / ops.sum(powers, -1)
        is_label = ops.equal(ops.arange(classes, dtype="int32"), ids[..., None])
        shares = (upstream[..., None] * (own + smoothing / classes) for own in (1 - smoothing, 0))
        finite = ops.where(powers > 2, 0.0, powers)  # not inf, whose scale is 0
        return finite * scale[..., None] - ops.where(is_label, *shares)

    return with_row_slopes(value, slope, logits, ids)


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
