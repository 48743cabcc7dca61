"""This module subtracts the largest logit in a way that XLA cannot spoil.

XLA may work out one expression several times, and fuse `a * b - largest` into one operation that
never rounds the product. The largest logit less itself is then not 0: for logits of 1e8 it is up
to 8. A choice between the product and the difference keeps them apart on every processor, which
an optimisation barrier does not.
"""

import math

from safelayers.frameworks import Tensor, native, ops


def largest_of(logits: Tensor) -> Tensor:
    """Return the maximum over the last axis, which is kept. No gradient passes."""
    return ops.stop_gradient(native.row_max(logits))


def below(logits: Tensor, largest: Tensor) -> Tensor:
    """Return `logits - largest`. A row whose largest is not finite is all inf, and has no
    gradient.
    """
    finite = ops.isfinite(largest)
    # A number says so, since a flag for each row would halve the speed for few classes.
    bound = ops.where(finite, ops.ones_like(largest) * math.inf, math.nan)
    return ops.where(logits <= bound, logits, math.inf) - ops.where(finite, largest, 0.0)


def shifted(logits: Tensor) -> Tensor:
    return below(logits, largest_of(logits))


def log_sum(shifted: Tensor) -> Tensor:
    """Return what turns `shifted` logits into log-probabilities when subtracted.

    It is NaN in a row that is not finite.
    """
    return log_of(ops.sum(ops.exp(shifted), -1))


def log_of(total: Tensor) -> Tensor:
    return ops.where(ops.isfinite(total), ops.log(total), math.nan)
