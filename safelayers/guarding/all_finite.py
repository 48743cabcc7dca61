"""This module tests whether each of many tensors is finite, in one pass and few kernels."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from safelayers.frameworks import Tensor, Tensors, native, ops, to_float

# Terms are shrunk by this, so that no sum of finite ones overflows.
SHRINK = 2.0**-40
# Tensors of one shape up to this size are stacked, since a kernel costs more than its work.
_SMALL = 4096


def screen(tensors: Tensors, factor: Tensor = 0.0) -> Tensor:
    """Return one number for each tensor `x`, which shows whether it is finite.

    The number is NaN if an element is not finite, inf if a `(factor * x)^2` overflows, and else
    finite.
    """
    floats = list(map(to_float, tensors))
    if len({x.dtype for x in floats}) > 1:
        floats = [ops.cast(x, "float64") for x in floats]

    def terms(x: Tensor) -> Tensor:
        scaled = x * (factor if isinstance(factor, float) else ops.cast(factor, x.dtype))
        return scaled * scaled + (x - x)

    if not native.in_xla():
        peaks = native.peaks(floats)
        # A graph would optimise `x - x` away.
        return ops.where(ops.isfinite(peaks), terms(peaks), math.nan)

    groups: dict[Any, list[int]] = defaultdict(list)
    for index, x in enumerate(floats):
        shape = tuple(x.shape)
        groups[shape if None not in shape and math.prod(shape) <= _SMALL else index].append(index)
    sums = [
        _row_sums(terms(ops.stack([ops.reshape(floats[i], (-1,)) for i in group])))
        if len(group) > 1
        else ops.sum(_row_sums(terms(floats[group[0]])))[None]
        for group in groups.values()
    ]
    order = np.argsort([index for group in groups.values() for index in group])
    return ops.take(ops.concatenate(sums), order.astype("int32"))


def _row_sums(x: Tensor) -> Tensor:
    """Return the sums over the last axis, times `SHRINK`, as a matrix product.

    On a CPU, XLA does this product in a third of the time of a sum, and fuses `x` into it.
    """
    if len(x.shape) < 2 or not x.shape[-1]:
        return x * SHRINK
    return ops.matmul(ops.reshape(x, (-1, x.shape[-1])), ops.full(x.shape[-1:], SHRINK, x.dtype))
