"""This module lines up sample weights and masks with the positions that a loss or a
metric scores.
"""

from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, ops, to_float, to_tensor
from safelayers.guarding import faults

NUMBER_THEM = "Number the classes from 0: y = np.unique(y, return_inverse=True)[1]"


def holds_text(y: Any) -> bool:
    """Tell whether an array, a tensor or a list of rows of one length holds strings."""
    if ops.is_tensor(y):
        return "string" in str(y.dtype)
    return any(isinstance(value, str | bytes) for value in np.asarray(y).flat[:1])


def known_shape(x: Tensor) -> tuple[int | None, ...]:
    """Return the static shape, with None for each size that is not yet known."""
    if getattr(x.shape, "rank", 0) is None:
        raise SafeLayersError(
            "Got a tensor of unknown rank, as tf.numpy_function and tf.py_function give. Use "
            "safelayers.data.py_map, or call tf.ensure_shape(x, shape) in the dataset's map.",
            "unknown_rank",
        )
    return tuple(size if isinstance(size, int) else None for size in x.shape)


def fits(shape: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Tell whether two static shapes can be the same."""
    return len(shape) == len(other) and all(
        a is None or b is None or a == b for a, b in zip(shape, other, strict=True)
    )


def _leading_shape(x: Tensor, rank: int) -> tuple[Any, ...]:
    """Return the shape of `x` without trailing axes of size 1 beyond `rank`."""
    shape = tuple(x.shape)
    while len(shape) > rank and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def can_spread(x: Tensor, like: Tensor) -> bool:
    sizes = tuple(None if size == 1 else size for size in _leading_shape(x, len(like.shape)))
    return fits(sizes, tuple(like.shape)[: len(sizes)])


def spread(x: Tensor, like: Tensor, what: str) -> Tensor:
    """Broadcast `x` over the shape of `like`, lined up from the batch axis (NumPy would use the
    last).
    """
    wanted = tuple(like.shape)
    if not can_spread(x, like):
        raise SafeLayersError(
            f"{what} has shape {tuple(x.shape)}, but the scored positions have shape {wanted}. "
            f"Give one value a sample, {wanted[:1]}, or one a position.",
            "weight_shape",
        )
    sizes = tuple(ops.shape(x))[: len(wanted)]
    x = ops.reshape(x, sizes + (1,) * (len(wanted) - len(sizes)))
    return ops.broadcast_to(x, ops.shape(like))


def sample_weights(sample_weight: Any, like: Tensor, owner: str) -> Tensor | None:
    """Return the user's weights as floats of the shape of `like`."""
    if sample_weight is None:
        return None
    return spread(to_float(to_tensor(sample_weight)), like, f"{owner}'s sample_weight")


def padding_by_weights(step_weights: Tensor | None, like: Tensor, invalid: Tensor) -> Tensor | None:
    """Flag the positions that a step's weights of 0 mark as padding, even for a plain metric.

    Weights for each position mark padding wherever they are 0. A weight for a whole sample does so
    only if the label is `invalid`, since Keras's plain metrics count the samples of weight 0.
    """
    if step_weights is None or not can_spread(step_weights, like):
        return None
    zeros = ops.equal(spread(step_weights, like, "sample_weight"), 0)
    sizes = list(zip(step_weights.shape, like.shape, strict=False))[1:]
    per_position = any(own != 1 for own, _ in sizes) or (sizes and all(n == 1 for _, n in sizes))
    return zeros if per_position else zeros & invalid


def fit_labels(y: Tensor, like: Tensor, owner: str) -> tuple[Tensor, Tensor]:
    """Return `y` in the shape of `like`, and the flag for sizes that turn out to differ at run
    time.
    """
    shape = tuple(ops.shape(like))
    if None not in (*y.shape, *like.shape):
        return y if tuple(y.shape) == shape else ops.reshape(y, shape), False
    given, wanted = ops.size(y), ops.size(like)

    def describe(given: float, wanted: float) -> str:
        return (
            f"{owner} got {int(given)} label values in a batch whose output needs {int(wanted)}. "
            "Pad the labels to the length of the output."
        )

    misfit = faults.report(
        ops.not_equal(given, wanted), describe, lambda: [given, wanted], code="shape_mismatch"
    )
    flat = ops.pad(ops.reshape(y, (-1,)), [[0, ops.maximum(wanted - given, 0)]])
    return ops.reshape(flat[:wanted], shape), misfit


def dense_labels(y: Any, output: Tensor, owner: str) -> tuple[Tensor, Tensor | None]:
    """Return labels as a tensor. Rows of unequal length are padded to the output's, and
    get a mask.
    """
    if hasattr(y, "row_lengths"):  # Only a tf.RaggedTensor has this.
        steps = ops.shape(output)[1]
        shape = [None, steps] + [None] * (len(y.shape) - 2)
        return y.to_tensor(shape=shape), ops.arange(steps) < ops.cast(y.row_lengths(), "int32")[
            :, None
        ]
    rows = isinstance(y, (list, tuple)) or (isinstance(y, np.ndarray) and y.dtype == object)
    lengths = [len(row) for row in y if np.ndim(row)] if rows else []
    if len(set(lengths)) < 2:
        if holds_text(y):
            raise SafeLayersError(f"{owner} got labels that are text. {NUMBER_THEM}", "label_form")
        return to_tensor(y), None
    if len(output.shape) < 2 or max(lengths) > output.shape[1]:
        raise SafeLayersError(
            f"{owner} got rows of {min(lengths)} to {max(lengths)} labels for an output of shape "
            f"{tuple(output.shape)}. Give one label a step.",
            "label_form",
        )
    real = np.arange(output.shape[1]) < np.array(lengths)[:, None]
    flat = np.concatenate([row for row in y if len(row)])
    padded = np.zeros(real.shape + flat.shape[1:], flat.dtype)
    padded[real] = flat
    return to_tensor(padded), to_tensor(real)
