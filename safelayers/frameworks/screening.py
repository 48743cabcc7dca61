"""Copies of many tensors, and whether they are finite."""

from collections.abc import Sequence
from typing import Any

from safelayers.frameworks.config import FRAMEWORK, Tensor, ops
from safelayers.frameworks.tensors import to_float

if FRAMEWORK == "torch":
    import torch


def total(x: Tensor, axes: Any = None) -> Tensor:
    """Finite just when all of `x` is, for one pass and no second tensor."""
    return ops.sum(ops.stop_gradient(to_float(ops.convert_to_tensor(x))), axes)


def not_finite(tensors: Sequence[Tensor]) -> Tensor:
    """For each tensor, whether it holds NaN or inf."""
    if FRAMEWORK == "torch":
        wide = (x.dtype if x.dtype == torch.float64 else torch.float32 for x in tensors)
        sums = [x.detach().sum(dtype=dtype) for x, dtype in zip(tensors, wide, strict=True)]
        return ~torch.stack(sums).isfinite()
    sums = list(map(total, tensors))
    if len({x.dtype for x in sums}) > 1:
        return ~ops.stack(list(map(ops.isfinite, sums)))
    return ~ops.isfinite(ops.stack(sums))


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    """For each tensor, its largest magnitude. On a CPU, XLA's maximum may pass over NaN."""
    return ops.stack([ops.max(ops.abs(x), initial=0.0) for x in tensors])


def spoilt(before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
    """For each pair, whether it has come to hold NaN or inf. A mask's -inf was there before."""
    if FRAMEWORK == "torch":
        return not_finite(after) & ~not_finite(before)
    pairs = zip(before, after, strict=True)
    return not_finite([ops.where(ops.equal(new, old), 0.0, new) for old, new in pairs])


def value_of(variable: Any) -> Tensor:
    return variable.value if FRAMEWORK == "torch" else ops.convert_to_tensor(variable)


def copies(variables: Sequence[Any]) -> list[Tensor]:
    """Their values, safe from later updates. Only torch updates a tensor in place."""
    values = list(map(value_of, variables))
    if FRAMEWORK != "torch" or not values:
        return values
    return list(torch._foreach_mul([x.detach() for x in values], 1))
