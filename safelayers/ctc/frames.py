"""This module reads the model's side of CTC: its logits, the blank, and which frames are real."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc import marking
from safelayers.ctc.host import cast, on_host
from safelayers.ctc.label_faults import report_first
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, is_symbolic, ops, to_float, to_tensor
from safelayers.guarding import faults
from safelayers.inputs.ragged import in_foreign_graph
from safelayers.reading.broadcasting import fits, sample_weights
from safelayers.reading.output_logits import Undecided, class_logits
from safelayers.reading.outputs import output_mask


class Frames(NamedTuple):
    logits: Tensor  # These are (B, T, C), in float32 or wider.
    real: Tensor  # This is (B, T), and false where a frame is to be skipped.
    blank: int  # This runs from 0 to C - 1.
    fault: Tensor
    undecided: Undecided | None


def read_frames(
    outputs: Any,
    blank: int,
    input_length: Any,
    from_logits: bool | None,
    owner: str,
    order_only: bool = False,
    predicted: bool = False,
) -> Frames:
    """Check a model's `outputs`, and take the real frames from `input_length`, else the mask.

    With neither, an array, or a tensor that may have been `predicted`, can have its padding marked.
    """
    tensor = frame_tensor(outputs, owner)
    blank = class_id(blank, "blank", tensor.shape[-1], owner)
    mask, is_array = output_mask(outputs), isinstance(outputs, np.ndarray)
    if mask is None and input_length is None and (predicted or is_array):
        mask = to_tensor(~marking.marked(outputs if is_array else tensor, blank))
    real, bad_length = real_frames(tensor, mask, input_length, owner)
    real = to_tensor(real)
    logits, bad_values, undecided = class_logits(outputs, from_logits, owner, real, order_only)
    return Frames(logits, real, blank, faults.either(bad_length, bad_values), undecided)


def frame_tensor(outputs: Any, owner: str) -> Tensor:
    """Return `outputs` as a tensor of rank 3 with a known number of classes."""
    if is_symbolic(outputs):
        raise SafeLayersError(
            f"{owner} got a functional model's placeholder, but it needs values. "
            "Call it inside a layer (Lambda will do), or on the model's predictions.",
            "invalid_argument",
        )
    if isinstance(outputs, list | tuple) and len({_length_of(row) for row in outputs}) > 1:
        raise SafeLayersError(
            f"{owner} got a list of logits of unequal lengths, but it needs one array of shape "
            "(batch, frames, classes). Pad them and give input_length, or pass one at a time as "
            "logits[None].",
            "shape_mismatch",
        )
    tensor = to_tensor(outputs)
    shape = tuple(tensor.shape)
    if len(shape) != 3:
        raise SafeLayersError(
            f"{owner} got logits of shape {shape}, but it needs (batch, frames, classes). "
            "One sample is logits[None]; an RNN needs return_sequences=True; "
            "an image's height belongs with its features.",
            "shape_mismatch",
        )
    if shape[-1] is None or shape[-1] < 2:
        raise SafeLayersError(
            f"{owner} got logits of shape {shape}, but it needs a known number of classes: one "
            "for each symbol and one for the blank. End the model in Dense(symbols + 1).",
            "shape_mismatch",
        )
    return tensor


def _length_of(row: Any) -> Any:
    return (
        len(row) if isinstance(row, list | tuple) else next(iter(getattr(row, "shape", ())), None)
    )


def integer(value: Any, name: str, owner: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SafeLayersError(
            f"{owner} got {name}={value!r}, but it needs an integer.", "invalid_argument"
        )
    return int(value)


def class_id(value: int, name: str, classes: int, owner: str) -> int:
    """Return a class that may count from the end, as one from 0 to `classes - 1`."""
    if not -classes <= integer(value, name, owner) < classes:
        raise SafeLayersError(
            f"{owner} got {name}={value}, but the model has {classes} outputs, so classes run "
            f"from 0 to {classes - 1}. Give the model one more output, or use -1 for the last.",
            "invalid_argument",
        )
    return int(value) % classes


def real_frames(
    logits: Tensor, mask: Tensor | None, input_length: Any, owner: str
) -> tuple[Tensor, Tensor]:
    """Return which frames count, `(B, T)`, and whether `input_length` is at fault."""
    batch, frames, _ = ops.shape(logits)
    if input_length is None:
        if mask is None:
            return ops.ones((batch, frames), "bool"), False
        if not fits(tuple(mask.shape), tuple(logits.shape[:2])):
            raise SafeLayersError(
                f"{owner} got logits of shape {tuple(logits.shape)} with a mask of shape "
                f"{tuple(mask.shape)}, but it needs one flag a frame. Wrap the layers that "
                "shorten the sequence in KeepMask.",
                "shape_mismatch",
            )
        return cast(mask, "bool"), False

    def describe(row: float, length: float, frames: float) -> str:
        return (
            f"{owner} got an input_length of {faults.number(length)} for sample {row:.0f}, but "
            f"the logits have {frames:.0f} frames, so it must be a whole number from 0 to "
            f"{frames:.0f}. Count the frames that the model puts out, after any stride or pooling."
        )

    lengths = one_a_row(input_length, logits.shape[0], "input_length", owner)
    return leading(lengths, batch, frames, describe)


def one_a_row(lengths: Any, batch: int | None, name: str, owner: str) -> Tensor:
    """Return lengths given as a scalar, `(B,)` or `(B, 1)`, as a scalar or `(B,)`."""
    if not ops.is_tensor(lengths) and not in_foreign_graph(lengths):
        lengths = np.asarray(lengths, "float64")
    shape = tuple(lengths.shape)
    if not any(fits(shape, form) for form in [(), (batch,), (batch, 1)]):
        raise SafeLayersError(
            f"{owner} got {name} of shape {shape} for a batch of {batch}. "
            "Give one number, or one a sample.",
            "shape_mismatch",
        )
    return lengths[:, 0] if len(shape) == 2 else lengths


def leading(
    lengths: Tensor, batch: Any, size: Any, describe: faults.Describe
) -> tuple[Tensor, Tensor]:
    """Flag the first `lengths` of `size` positions in each row, and whether a length is
    impossible.
    """
    static = isinstance(batch, int) and isinstance(size, int)
    xp, (lengths,) = on_host(lengths) if static else (ops, [to_tensor(lengths)])
    lengths = xp.broadcast_to(cast(lengths, "float32"), (batch,))
    limit = xp.zeros_like(lengths) + cast(xp.array(size), "float32")
    bad = ~((lengths >= 0) & (lengths <= limit) & (lengths == xp.floor(lengths)))
    fault = report_first(bad, describe, lengths, limit, code="length_range")
    return cast(xp.arange(0, size, 1, dtype="int32"), "float32") < lengths[:, None], fault


def row_weights(sample_weight: Any, real: Tensor, owner: str) -> tuple[Tensor | None, Tensor]:
    """Return one weight a row, and the fault flag. tf_keras spreads a row's weight over
    its mask.
    """
    if sample_weight is None:
        return None, False
    weights = to_float(to_tensor(sample_weight))
    if len(weights.shape) < 2:
        return sample_weights(weights, ops.any(real, axis=1), owner), False
    weights = sample_weights(weights, real, owner)
    first = real & (ops.cumsum(ops.cast(real, "int32"), axis=1) == 1)
    of_row = ops.sum(ops.where(first, weights, 0.0), axis=1)
    message = (
        f"{owner} got a sample_weight that differs between the frames of a sample, but it scores "
        "whole sequences. Give one weight a sample."
    )
    fault = faults.report(
        ops.any(real & (weights != of_row[:, None])), lambda: message, code="weight_shape"
    )
    return ops.where(ops.any(real, axis=1), of_row, 1.0), fault
