"""This module works out a reshape's sizes and mask, and refuses the reshapes that are mistakes."""

import math
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, is_concrete, ops, set_mask, to_numpy
from safelayers.layers import axes
from safelayers.reading.broadcasting import known_shape

Shape = tuple[int | None, ...]


def read_target(shape: Any) -> tuple[Any, ...]:
    """Convert a target shape to ints, except for sizes that are known only at run time."""
    if ops.is_tensor(shape):
        shape = ops.unstack(shape) if len(shape.shape) else [shape]
    sizes = [shape] if isinstance(shape, int | np.integer) else list(shape)
    sizes = [to_numpy(n).item() if ops.is_tensor(n) and is_concrete(n) else n for n in sizes]
    target = tuple(size.item() if isinstance(size, np.generic) else size for size in sizes)
    plain = [size for size in target if isinstance(size, int | float | str | None)]
    if not all(type(n) is int and (n > 0 or n == -1) for n in plain) or plain.count(-1) > 1:
        raise SafeLayersError(
            f"The target shape is {target}, but it must hold positive integers and at most one -1. "
            "Leave out the batch axis, and write -1 for a size that is unknown.",
            "invalid_argument",
        )
    return target


class Reshaping:
    """This is a reshape that has been checked against the sizes that are known."""

    def __init__(self, shape: Shape, target: tuple[Any, ...], check_axes: bool) -> None:
        self.shape, self.target = shape, target
        if not shape:
            raise self._error("a scalar has no batch axis. Pass a batch.")
        self.solved = None
        if all(isinstance(size, int) for size in target):
            self.solved = axes.solve(shape[1:], target)
            if self.solved is None:
                raise self._wrong_size()
            self._refuse_leading_one(self.solved[1])
            if check_axes and 0 not in shape[1:]:
                self._refuse_moved_axes(*self.solved)

    @property
    def output_shape(self) -> Shape:
        assert self.solved is not None
        unknown = None in self.shape[1:]
        pairs = zip(self.target, self.solved[1], strict=True)
        return self.shape[0], *(None if asked == -1 and unknown else n for asked, n in pairs)

    def mask_rank(self, mask: Tensor) -> int:
        """Return the rank of the mask after the reshape."""
        masked = len(mask.shape) - 1
        count = masked if self.solved is None else axes.masked_axes(*self.solved, masked)
        if count is None:
            raise self._error(
                f"the input has a mask of shape {known_shape(mask)}, and the reshape would mix "
                "padding with real steps. Keep the steps on an axis of their own, pool them first "
                "with KeepMask(GlobalAveragePooling1D()), or attach the mask after the reshape."
            )
        return count + 1

    def apply(self, x: Tensor, mask: Tensor | None) -> Tensor:
        y = ops.reshape(x, self._sizes(x))
        if mask is not None:
            set_mask(y, self.carry(x, mask))
        return y

    def carry(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the mask of the reshaped `x`. A step that is split gives its flag to each part."""
        rank, sizes = self.mask_rank(mask), self._sizes(x)
        parts = math.prod(ops.shape(x)[len(mask.shape) :]) // math.prod(sizes[rank:])
        repeated = ops.broadcast_to(ops.expand_dims(mask, -1), (*ops.shape(mask), parts))
        return ops.reshape(repeated, sizes[:rank])

    def _sizes(self, x: Tensor) -> tuple[Any, ...]:
        """Return the result's shape with no -1, which an empty batch would leave open."""
        batch, *rest = ops.shape(x)
        free = [isinstance(size, int) and size == -1 for size in self.target]
        pairs = list(zip(self.target, free, strict=True))
        left = math.prod(rest) // math.prod(size for size, is_free in pairs if not is_free)
        return batch, *(left if is_free else size for size, is_free in pairs)

    def _error(self, reason: str, code: str = "shape_mismatch") -> SafeLayersError:
        return SafeLayersError(
            f"Cannot reshape {self.shape} to {self.target} a sample: {reason}", code
        )

    def _batch_in_target(self, reason: str) -> SafeLayersError:
        return self._error(f"{reason} The target leaves out the batch axis: use {self.target[1:]}.")

    def _wrong_size(self) -> SafeLayersError:
        known = math.prod(size for size in self.shape[1:] if size is not None)
        wanted = math.prod(size for size in self.target if size != -1)
        reason = (
            f"a sample holds {'a multiple of ' * (None in self.shape[1:])}{known} values, and the "
            f"target {'a multiple of ' * (-1 in self.target)}{wanted}."
        )
        rest = self.target[1:]
        could_be_batch = bool(rest) and (self.target[0] == self.shape[0] or -1 not in self.target)
        if could_be_batch and axes.solve(self.shape[1:], rest):
            return self._batch_in_target(reason)
        return self._error(f"{reason} Change the target so that the sizes agree.")

    def _refuse_leading_one(self, after: axes.Sizes) -> None:
        # A sequence that has a single step may well keep it.
        if len(after) > 1 and (self.target[0], after[0]) == (-1, 1) and self.shape[1:2] != (1,):
            raise self._batch_in_target("the leading -1 comes to 1, so it stands for the batch.")

    def _refuse_moved_axes(self, before: axes.Sizes, after: axes.Sizes) -> None:
        if order := axes.permutation(before, after):
            raise self._error(
                "that looks like moved axes, and a reshape would scramble the values. Move them "
                f"first with keras.layers.Permute({order}). If the values are meant to stay in "
                "their order, pass check_axes=False.",
                "moved_axes",
            )
        if self.target == (self.shape[0], -1) and any(
            border % after[0] and after[0] % border for border in axes.borders(before)
        ):
            raise self._batch_in_target(f"{after[0]} is the batch size, and cuts across the axes.")
