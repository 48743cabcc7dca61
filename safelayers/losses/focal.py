"""This module computes the focal crossentropies of logits: each term times `(1 - p) ** gamma`, for
its own `p`.
"""

from safelayers.frameworks import Tensor, ops
from safelayers.losses import kernels
from safelayers.reading.log_softmax import log_sum, shifted


def _focus(miss: Tensor, gamma: float) -> Tensor:
    """Return `miss ** gamma`. At 0 itself, a gamma below 1 would have no finite gradient."""
    return ops.power(ops.where(miss < 1e-30, ops.cast(1e-30, miss.dtype), miss), gamma)


def _focused(neg_log_p: Tensor, gamma: float) -> Tensor:
    """Return the focal loss, given `-log p`."""
    return _focus(-ops.expm1(-neg_log_p), gamma) * neg_log_p


def _surprises(logits: Tensor) -> Tensor:
    logits = shifted(logits)
    return log_sum(logits)[..., None] - logits


def sparse(logits: Tensor, ids: Tensor, smoothing: float, gamma: float) -> Tensor:
    own = _focused(kernels.sparse(logits, ids, 0.0), gamma)
    if not smoothing:
        return own
    return (1 - smoothing) * own + smoothing * ops.mean(_focused(_surprises(logits), gamma), -1)


def categorical(logits: Tensor, mass: Tensor, smoothing: float, gamma: float) -> Tensor:
    if smoothing:
        mass = (1 - smoothing) * mass + smoothing * ops.mean(mass, -1, keepdims=True)
    # A class with no mass may have a logit of -inf.
    return ops.sum(mass * _focused(ops.where(mass <= 0, 0.0, _surprises(logits)), gamma), -1)


def binary_focus(
    logits: Tensor, targets: Tensor, scored: Tensor, smoothing: float, gamma: float
) -> Tensor:
    """Return the factor of `kernels.binary`. As in Keras, a soft target mixes the two misses."""
    logits, yes = ops.where(scored, logits, 0.0), targets * (1 - smoothing) + smoothing / 2
    return _focus(yes * ops.sigmoid(-logits) + (1 - yes) * ops.sigmoid(logits), gamma)
