"""`SafeReshape` is the layer form of `reshape`."""

from collections.abc import Sequence
from typing import Any

from safelayers.frameworks import Tensor, dtype_of, is_symbolic, register
from safelayers.layers import axes
from safelayers.layers.masking_base import MaskingLayer, placeholder
from safelayers.layers.reshaping import Reshaping, Shape, read_target
from safelayers.reading.broadcasting import known_shape


@register
class SafeReshape(MaskingLayer):
    """A `Reshape` that carries the mask, and refuses to scramble axes.

    Takes `(B, ...)` and gives `(B, *target_shape)`. `target_shape` leaves out the batch axis and
    may hold one -1. With `check_axes=False`, a target that looks like moved axes is accepted.

    Examples:
        >>> tuple(SafeReshape((-1, 4 * 8))(keras.Input((None, 4, 8))).shape)
        (None, None, 32)
    """

    def __init__(self, target_shape: Sequence[int], check_axes: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_shape = read_target(target_shape)
        self.check_axes = check_axes
        self._open_axes: frozenset[int] = frozenset()

    def build(self, input_shape: Shape) -> None:
        self._open_axes = frozenset(i for i, size in enumerate(input_shape) if size is None)

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return self._reshaping(known_shape(inputs)).apply(inputs, mask)

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        if mask is None:
            return None
        reshaping = self._reshaping(known_shape(inputs))
        if is_symbolic(inputs):
            return placeholder(reshaping.output_shape[: reshaping.mask_rank(mask)], "bool")
        return reshaping.carry(inputs, mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = tuple(input_shape)
        return Reshaping(shape, self.target_shape, check_axes=False).output_shape

    def compute_output_spec(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        self._reshaping(inputs.shape)
        return placeholder(self.compute_output_shape(inputs.shape), dtype_of(inputs))

    def get_config(self) -> dict[str, Any]:
        own = {"target_shape": list(self.target_shape), "check_axes": self.check_axes}
        return {**super().get_config(), **own}

    def _reshaping(self, shape: Shape) -> Reshaping:
        # The declared sizes decide, so that no batch is refused by coincidence.
        declared = tuple(None if i in {0, *self._open_axes} else n for i, n in enumerate(shape))
        if axes.solve(shape[1:], self.target_shape) is None:
            declared = shape  # The error shows the real sizes.
        return Reshaping(declared, self.target_shape, self.check_axes)
