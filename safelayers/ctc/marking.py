"""This module marks padded frames as certain blanks, for predictions that are about to lose their
mask.

Any decoder reads such a frame as nothing. Ours also know it for padding, and skip it as they would
under the mask: a blank would part two equal symbols, and count as time left to finish a word. It is
marked by a negative zero, which equals 0 and which no softmax gives.
"""

from typing import Any

import numpy as np

from safelayers.frameworks import Tensor, dtype_of, ops, to_float
from safelayers.reading.output_logits import SUM_TOLERANCE

# These are the blank's value and that of the other classes. Each is finite and exact in every float
# type.
_AS_LOGITS, _AS_PROBABILITIES = (-0.0, -9984.0), (1.0, -0.0)


def with_certain_blanks(output: Tensor, real: Tensor, blank: int, from_logits: Any) -> Tensor:
    """Return `output`, `(B, T, C)`, with a certain blank wherever it is not `real`."""
    real, classes = ops.cast(real, "bool"), output.shape[-1]
    is_blank = np.arange(classes) == blank % classes
    logits, probabilities = (
        ops.cast(np.where(is_blank, *pair).astype("float32"), dtype_of(output))
        for pair in (_AS_LOGITS, _AS_PROBABILITIES)
    )
    if from_logits is None:  # The values decide, as they will have to for the reader of the array.
        values = to_float(output)
        sums = ops.sum(ops.where(values < 0, 2.0, values), -1)
        odd = (ops.abs(sums - 1) > SUM_TOLERANCE) & (real | ~ops.any(real))
        frame = ops.where(ops.any(odd), logits, probabilities)
    else:
        frame = logits if from_logits else probabilities
    return ops.where(real[..., None], output, frame)


def marked(output: Any, blank: int) -> Tensor:
    """Return which frames `with_certain_blanks` has filled, `(B, T)`."""
    on_host = isinstance(output, np.ndarray)
    own, other = (output[..., n] for n in (blank, 0 if blank else 1))
    own, other = (x.astype("float32") if on_host else ops.cast(x, "float32") for x in (own, other))
    signbit = np.signbit if on_host else ops.signbit
    as_logits = (own == 0) & signbit(own) & (other == _AS_LOGITS[1])
    return as_logits | ((own == 1) & (other == 0) & signbit(other))
