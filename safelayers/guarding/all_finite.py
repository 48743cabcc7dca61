"""This module tests whether each of many tensors is finite, in one pass and few kernels."""

import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from safelayers.frameworks import (
    Tensor,
    Tensors,
    internals,
    native,
    ops,
    static_size,
    to_float,
    to_tensor,
)

# Terms are shrunk by this, so that no sum of finite ones overflows.
SHRINK = 2.0**-40
# Tensors of one shape up to this size are stacked, since a kernel costs more than its work.
_SMALL = 4096
# On a GPU, one kernel reads up to so many tensors, with up to so many numbers between them.
_MOST_TENSORS, _MOST_NUMBERS = 48, 2**25


class FirstBad(NamedTuple):
    """This tells in one number which of `size` tensors is the first at fault, if any is.

    `code` is the index of the first that is not finite. If all are, it is `size` plus the index of
    the first that is too large. If none is, it is twice `size`.
    """

    code: Tensor
    size: int

    @classmethod
    def among(cls, screened: Tensor) -> "FirstBad":
        """Read a vector that has NaN for a tensor that is not finite, and inf for one too large."""
        count = screened.shape[0]
        index = to_tensor(np.arange(count, dtype="float32"))
        return cls(ops.min(_codes(~ops.isnan(screened), screened, index, count)), count)

    def is_not_finite(self) -> Tensor:
        return self.code < self.size

    def is_bad(self) -> Tensor:
        return self.code < 2 * self.size


def _codes(is_finite: Tensor, squares: Tensor, index: Tensor, count: int) -> Tensor:
    return ops.where(is_finite, ops.where(squares < math.inf, 2.0 * count, index + count), index)


def first_bad(tensors: Tensors, factor: Tensor = 0.0) -> FirstBad:
    """Find the first tensor `x` that is not finite, or for which a `(factor * x)^2` overflows."""

    def one_by_one(factor: Tensor, *tensors: Tensor) -> Tensor:
        return FirstBad.among(screen(tensors, factor)).code

    # To join tensors that are sharded would gather them.
    if not native.in_xla() or None in map(static_size, tensors) or internals.shards_weights():
        return FirstBad(one_by_one(factor, *tensors), len(tensors))
    factor = ops.convert_to_tensor(factor, "float32")
    return FirstBad(native.by_platform(one_by_one, _joined, factor, *tensors), len(tensors))


def _joined(factor: Tensor, *tensors: Tensor) -> Tensor:
    """Return the code of a `FirstBad`. XLA reads joined tensors where they lie, in one kernel."""
    flat = [ops.reshape(x, (-1,)) for x in _floats(tensors)]
    groups: list[list[int]] = [[]]
    for index, x in enumerate(flat):
        size = sum(flat[i].shape[0] for i in groups[-1]) + x.shape[0]
        if groups[-1] and (len(groups[-1]) == _MOST_TENSORS or size > _MOST_NUMBERS):
            groups.append([])
        groups[-1].append(index)

    def code_of(group: list[int]) -> Tensor:
        x = ops.concatenate([flat[i] for i in group])
        index = ops.concatenate([ops.full(flat[i].shape, i, "float32") for i in group])
        codes = _codes(ops.isfinite(x), ops.square(x * ops.cast(factor, x.dtype)), index, len(flat))
        return ops.min(codes, initial=2.0 * len(flat))

    return functools.reduce(ops.minimum, map(code_of, groups))


def _floats(tensors: Tensors) -> list[Tensor]:
    floats = list(map(to_float, tensors))
    is_mixed = len({x.dtype for x in floats}) > 1
    return [ops.cast(x, "float64") for x in floats] if is_mixed else floats


def screen(tensors: Tensors, factor: Tensor = 0.0) -> Tensor:
    """Return one number for each tensor `x`, which shows whether it is finite.

    The number is NaN if an element is not finite, inf if a `(factor * x)^2` overflows, and else
    finite.
    """
    floats = _floats(tensors)

    def terms(x: Tensor) -> Tensor:
        scaled = x * (factor if isinstance(factor, float) else ops.cast(factor, x.dtype))
        return scaled * scaled + (x - x)

    if not native.in_xla():
        peaks = native.peaks(floats)
        # A graph would optimise `x - x` away.
        return ops.where(ops.isfinite(peaks), terms(peaks), math.nan)

    groups: dict[Any, list[int]] = defaultdict(list)
    for index, x in enumerate(floats):
        is_small = (size := static_size(x)) is not None and size <= _SMALL
        groups[tuple(x.shape) if is_small else index].append(index)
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
