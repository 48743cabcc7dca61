"""This module makes 64-bit fingerprints, by which sequences of any length are compared in one step.

A fingerprint is two int32 on a last axis, since JAX has no int64 by default.
"""

import numpy as np

from safelayers.frameworks import Tensor, ops, to_tensor

# The multipliers are odd, with evenly spread bits. Products wrap round.
_FACTORS = np.array([[0x2C1B3C6D, 0x6B43A9B5], [0x297A2D39, 0x4F6CDD1D]], "int32")


def extend(fingerprint: Tensor | int, ids: Tensor) -> Tensor:
    """Return the fingerprint of a sequence with `ids` appended. The empty sequence has 0."""
    mixed = fingerprint + ids[..., None] + 1
    for factors in _FACTORS:
        mixed = mixed * to_tensor(factors)
        mixed = mixed ^ (ops.right_shift(mixed, 15) & 0x1FFFF)
    return mixed


def same(first: Tensor, second: Tensor) -> Tensor:
    return (first[..., 0] == second[..., 0]) & (first[..., 1] == second[..., 1])
