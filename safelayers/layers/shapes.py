"""These functions reshape without touching the batch axis, and line labels up with predictions."""

from collections.abc import Sequence
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Tensor,
    dtype_of,
    get_mask,
    is_symbolic,
    ops,
    restore_weights_on_error,
    set_mask,
    to_tensor,
)
from safelayers.layers.reshape import SafeReshape
from safelayers.layers.reshaping import Reshaping, read_target
from safelayers.reading.broadcasting import fits, known_shape


@restore_weights_on_error()
def reshape(x: Any, shape: Sequence[int], check_axes: bool = True) -> Tensor:
    """Reshape each sample of `x`, `(B, ...)`, to give `(B, *shape)`, and carry its mask.

    `shape` leaves out the batch axis and may hold one -1. A target that looks like moved axes
    raises and gives the `Permute` to use; `check_axes=False` accepts it.

    Examples:
        >>> tuple(reshape(np.zeros((5, 28, 28)), (-1, 7)).shape)
        (5, 112, 7)
        >>> reshape(np.zeros((5, 2, 3)), (3, 2))
        Traceback (most recent call last):
        safelayers.SafeLayersError: Cannot reshape (5, 2, 3) to (3, 2) ...Permute((2, 1))...
    """
    if is_symbolic(x):
        return SafeReshape(shape, check_axes)(x)
    mask, x = get_mask(x), to_tensor(x)
    return Reshaping(known_shape(x), read_target(shape), check_axes).apply(x, mask)


def flatten(x: Any) -> Tensor:
    """One row a sample: `(B, ...)` to `(B, N)`, whichever sizes are unknown.

    Examples:
        >>> tuple(flatten(np.zeros((5, 28, 28, 1))).shape)
        (5, 784)
    """
    return reshape(x, (-1,))


@restore_weights_on_error()
def align(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    """Labels and predictions with one shape and one dtype, for a hand-written loss.

    `(...)` against `(..., 1)`, either way round, gives two `(..., 1)`. Shapes that differ in any
    other way raise, where arithmetic would have broadcast them.

    Examples:
        >>> y_true, y_pred = align([1, 2, 3], [[1.0], [2.0], [3.0]])
        >>> float(ops.mean((y_true - y_pred) ** 2))
        0.0
    """
    mask, pair = get_mask(y_pred), [to_tensor(y_true), to_tensor(y_pred)]
    shapes = [known_shape(y) for y in pair]
    rank = max(map(len, shapes))
    padded = [(*shape, 1) if 0 < len(shape) == rank - 1 else shape for shape in shapes]
    if not fits(*padded):
        raise SafeLayersError(
            f"align got labels of shape {shapes[0]} and predictions of shape {shapes[1]}. They "
            "must be equal, but for a last axis of size 1. Change the labels or the model's last "
            "layer so that they agree (class ids need ops.one_hot).",
            "broadcast",
        )
    pair = [ops.expand_dims(y, -1) if len(y.shape) < rank else y for y in pair]
    dtypes = {dtype_of(y) for y in pair}
    if len(dtypes) > 1:
        pair = [ops.cast(y, "float64" if "float64" in dtypes else "float32") for y in pair]
    y_true, y_pred = pair
    if None in padded[0] + padded[1] and not any(map(is_symbolic, pair)):
        # Fails when the step runs, should an unknown size turn out to broadcast.
        y_true = ops.reshape(y_true, ops.shape(y_pred))
    if mask is not None:
        set_mask(y_pred, mask)
    return y_true, y_pred
