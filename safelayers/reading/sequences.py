"""This module moves the steps of `(B, T, ...)` tensors about, by their `(B, T)` masks."""

from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, ops
from safelayers.reading.broadcasting import fits, known_shape


def step_mask(x: Tensor, mask: Tensor, owner: str) -> Tensor:
    """Return the mask of axis 1. Under a mask of pixels, a step is real if any of it is."""
    if len(mask.shape) < 2 or not fits(known_shape(mask)[:2], known_shape(x)[:2]):
        raise SafeLayersError(
            f"{owner} got a mask of shape {known_shape(mask)} for an input of shape "
            f"{known_shape(x)}. The steps must be on axis 1 of both. Attach the mask after any "
            "layer that moves or resizes that axis.",
            "shape_mismatch",
        )
    mask = ops.cast(mask, "bool")
    return ops.any(mask, axis=tuple(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


def over(flags: Tensor, x: Tensor) -> Tensor:
    """Reshape `flags`, which have the leading axes of `x`, to broadcast over the others."""
    return flags[(..., *[None] * (len(x.shape) - len(flags.shape)))]


def fill(x: Tensor, mask: Tensor, value: float = 0) -> Tensor:
    """Return `x` with `value` for its padding, whose contents then reach no result and no
    gradient.
    """
    return ops.where(over(mask, x), x, ops.cast(value, x.dtype))


def count(mask: Tensor) -> Tensor:
    """Return the number of real steps of each row, `(B, 1)`."""
    return ops.sum(ops.cast(mask, "int32"), axis=1, keepdims=True)


def positions(width: Any) -> Tensor:
    return ops.arange(0, width, 1, dtype="int32")[None]


def take(x: Tensor, index: Tensor) -> Tensor:
    """Return `x[b, index[b, i]]`. An index out of range gives some step of the same row."""
    batch, width, *rest = ops.shape(x)
    rows = ops.clip(index, 0, width - 1) + ops.arange(0, batch, 1, dtype="int32")[:, None] * width
    return ops.take(ops.reshape(x, (batch * width, *rest)), rows, axis=0)


def real_first(mask: Tensor) -> Tensor:
    """Return, for each row, the positions of its real steps in order, and then those of its
    padding.
    """
    width = ops.shape(mask)[1]
    keys = ops.where(mask, positions(width), positions(width) + width)
    return ops.cast(ops.argsort(keys, axis=1), "int32")


def ranks(mask: Tensor) -> Tensor:
    """Count how many real steps come before each real step."""
    return ops.cumsum(ops.cast(mask, "int32"), axis=1) - 1
