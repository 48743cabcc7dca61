"""`SequenceMask` makes a mask from lengths."""

from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, dtype_of, get_mask, ops, register, set_mask, to_tensor
from safelayers.guarding import faults
from safelayers.layers.masking_base import MaskingLayer, placeholder
from safelayers.layers.reshaping import Shape
from safelayers.reading import sequences
from safelayers.reading.broadcasting import fits, known_shape


@register
class SequenceMask(MaskingLayer):
    """Marks the first `lengths` steps of each sample as real, and the rest as padding.

    Takes `x`, `(B, T, ...)`, and `lengths`, `(B,)`, `(B, 1)` or a scalar. Gives `x` with a
    `(B, T)` mask; NaN and inf in its padding become 0. Steps that were masked stay so. A length
    that is negative, fractional or beyond T is a fault.

    Examples:
        >>> x = SequenceMask()(np.array([[[2.0], [4.0], [9.0], [9.0]]]), [2])
        >>> ops.convert_to_numpy(keras.layers.GlobalAveragePooling1D()(x)).tolist()
        [[3.0]]
    """

    def __init__(self, **kwargs: Any) -> None:
        # Half precision would round the lengths.
        super().__init__(autocast=False, **kwargs)

    def __call__(self, inputs: Any, lengths: Any, **kwargs: Any) -> Tensor:
        return super().__call__(inputs, to_tensor(lengths), **kwargs)

    def call(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        _check_shapes(inputs, lengths)
        batch, width = ops.shape(inputs)[:2]
        lengths = ops.reshape(ops.cast(lengths, "float32"), (-1, 1))
        limit = ops.cast(width, "float32")
        bad = ~((lengths >= 0) & (lengths <= limit) & (lengths == ops.floor(lengths)))
        faults.report(
            ops.any(bad),
            _describe,
            lambda *x: [faults.first(*x), limit],
            bad,
            lengths,
            assertion=False,
            code="length_range",
        )
        # Nothing is masked in a row that is at fault, so that its NaN reaches the result.
        mask = (ops.cast(sequences.positions(width), "float32") < lengths) | bad
        mask = ops.broadcast_to(mask, (batch, width))
        if (earlier := get_mask(inputs)) is not None:
            mask = mask & sequences.step_mask(inputs, earlier, "SequenceMask")
        if "float" in dtype_of(inputs):
            x = ops.cast(inputs, self.compute_dtype)
            x = sequences.fill(x, sequences.over(mask, x) | ops.isfinite(x))
            x = faults.poison(x, sequences.over(bad, x))
        else:
            x = ops.copy(inputs)  # The caller's tensor keeps its own mask.
        set_mask(x, mask)
        return x

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> None:
        """Return None, since the mask needs the lengths, and so `call` attaches it."""
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def compute_output_spec(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        _check_shapes(inputs, lengths)
        dtype = self.compute_dtype if "float" in dtype_of(inputs) else dtype_of(inputs)
        outputs = placeholder(inputs.shape, dtype)
        set_mask(outputs, placeholder(inputs.shape[:2], "bool"))
        return outputs


def _check_shapes(inputs: Tensor, lengths: Tensor) -> None:
    shape, given = known_shape(inputs), known_shape(lengths)
    if len(shape) < 2 or not any(fits(given, form) for form in [(), shape[:1], (shape[0], 1)]):
        raise SafeLayersError(
            f"SequenceMask got an input of shape {shape} and lengths of shape {given}. Pass "
            "(batch, steps, ...) and one length a sample: (batch,), (batch, 1) or a scalar.",
            "shape_mismatch",
        )


def _describe(length: float, width: float) -> str:
    return (
        f"SequenceMask got the length {faults.number(length)}, but the input has "
        f"{faults.number(width)} steps, so a length is a whole number from 0 to that. Count the "
        "steps of this very tensor: attach the mask before any strided layer, and wrap that layer "
        "in KeepMask."
    )
