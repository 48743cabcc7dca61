"""This module reads the data's side of CTC: labels in any form, checked and padded with -1."""

import reprlib
from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc.frames import leading, one_a_row
from safelayers.ctc.host import cast, on_host
from safelayers.ctc.label_faults import report_first
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, dtype_of, ops, to_numpy
from safelayers.guarding import faults
from safelayers.inputs.ragged import fill_rows, in_foreign_graph
from safelayers.reading.broadcasting import fits
from safelayers.reading.labels import EXACT_UP_TO

PAD = -1


class Labels(NamedTuple):
    """Checked labels are arrays if their values are at hand, and else tensors."""

    ids: Tensor  # These are (B, L) int32, with -1 after each row's length.
    lengths: Tensor  # These are (B,) int32.
    sound: Tensor  # This is (B,), and false for a row with a bad label, which is given as empty.
    fault: Tensor


def dense_rows(labels: Any, owner: str, pad: int = PAD) -> Tensor:
    """Return dense, ragged, sparse or listed labels as a numeric array or tensor."""
    labels = fill_rows(labels, pad)
    if not ops.is_tensor(labels) and not in_foreign_graph(labels):
        labels = _from_host(labels, pad, owner)
    if "str" in str(labels.dtype):
        raise _not_ids("text", owner)
    return labels


def as_rows(labels: Any, owner: str, pad: int = PAD) -> Tensor:
    """Return labels in any form as `(B, L)`. A vector holds one label a sample."""
    labels = dense_rows(labels, owner, pad)
    shape = tuple(labels.shape)
    if len(shape) == 1:
        return labels[:, None]
    if len(shape) == 3 and shape[-1] == 1:
        return labels[..., 0]
    if len(shape) != 2:
        raise SafeLayersError(
            f"{owner} got labels of shape {shape}, but it needs class ids of shape (batch, "
            "length). If they are one-hot, take their argmax, and pad with -1.",
            "ctc_targets",
        )
    return labels


def _from_host(labels: Any, pad: int, owner: str) -> np.ndarray:
    if not isinstance(labels, list | tuple):
        labels = np.asarray(labels)
        if labels.dtype.kind not in "OUS":
            return labels
    try:
        rows = [to_numpy(row) for row in labels]
        if any(row.dtype.kind in "US" for row in rows):
            raise TypeError("digits would pass for numbers")
        if len({row.shape for row in rows}) == 1:
            return np.array(rows, "float64")
        dense = np.full((len(rows), max((row.size for row in rows), default=0)), pad, "float64")
        for target, row in zip(dense, rows, strict=True):
            target[: row.size] = row.reshape(row.shape[:1])
        return dense
    except (TypeError, ValueError) as error:
        raise _not_ids(reprlib.repr(labels), owner) from error


def _not_ids(what: str, owner: str) -> SafeLayersError:
    return SafeLayersError(
        f"{owner} got {what} as labels, but it needs a row of class ids for each sample. "
        "Alphabet(symbols).encode(texts) makes them.",
        "ctc_targets",
    )


def read_labels(
    labels: Any, logits: Tensor, blank: int, label_length: Any, checked: Tensor | None, owner: str
) -> Labels:
    """Check `labels` against `logits`. Only a row that is `checked`, `(B,)`, can be at fault."""
    rows = as_rows(labels, owner)
    batch, _, classes = logits.shape
    if not fits(rows.shape[:1], (batch,)):
        raise SafeLayersError(
            f"{owner} got labels for {rows.shape[0]} samples, but logits of shape "
            f"{tuple(logits.shape)}. Give one row of labels a sample, as in [[1, 2]], and "
            "logits of shape (batch, frames, classes).",
            "ctc_targets",
        )
    if classes - 1 > EXACT_UP_TO.get(dtype_of(rows), classes):
        raise SafeLayersError(
            f"{owner} got labels in {dtype_of(rows)}, which cannot tell {classes} classes "
            "apart. Keep them in int32.",
            "ctc_targets",
        )

    def describe(row: float, position: float, value: float) -> str:
        got = f"{owner} got the label {faults.number(value)} at position {position:.0f} of sample "
        return f"{got}{row:.0f}, {_complaint(value, blank, classes, label_length is not None)}"

    values = cast(on_host(rows)[1][0], "float32")
    padding = (values < 0) | (values == blank)
    inside, bad_length = extent(padding, label_length, owner)
    xp, (values, padding, inside, checked) = on_host(values, padding, inside, checked)
    bad = inside & ~(~padding & (values < classes) & (values == xp.floor(values)))
    fault = report_first(bad if checked is None else bad & checked[:, None], describe, values)
    sound = ~xp.any(bad, axis=1)
    inside = inside & sound[:, None]
    ids = cast(xp.where(inside, values, float(PAD)), "int32")
    return Labels(ids, count(inside), sound, bad_length | fault)


def count(flags: Tensor) -> Tensor:
    """Return how many of each row's `flags` are true, as int32."""
    xp, (flags,) = on_host(flags)
    return cast(xp.sum(cast(flags, "int32"), axis=1), "int32")


def extent(padding: Tensor, lengths: Any, owner: str) -> tuple[Tensor, Tensor]:
    """Return the positions within each row's length, and whether a length is at fault.

    Without `lengths`, a row ends where nothing but `padding` follows.
    """
    xp, (padding,) = on_host(padding)
    batch, width = xp.shape(padding)
    if lengths is None:
        filled = cast(~padding, "int32")
        return xp.cumsum(filled, axis=1) - filled < count(filled)[:, None], False

    def describe(row: float, length: float, width: float) -> str:
        return (
            f"{owner} got a label length of {faults.number(length)} for sample {row:.0f}, but "
            f"the labels are {width:.0f} wide, so it must be a whole number from 0 to "
            f"{width:.0f}. Leave the lengths out to read them from the padding."
        )

    lengths = one_a_row(lengths, padding.shape[0], "label lengths", owner)
    return leading(lengths, batch, width, describe)


def _complaint(value: float, blank: int, classes: int, has_lengths: bool) -> str:
    where = "within its label_length" if has_lengths else "before a real label"
    if value == blank:
        fix = (
            "If 0 is one of your symbols, pass blank=-1 to make the last class the blank, and "
            "pad with -1."
            if blank == 0
            else "If it is one of your symbols, give the model one more output and pass blank=-1. "
            "If Alphabet(symbols) made the labels, pass blank=0, since it numbers them from 1."
        )
        return f"{where}, but {blank} is the blank, which may only pad the end of a row. {fix}"
    if value == PAD:
        return (
            f"{where}, but -1 may only pad the end of a row. If it stands for a label 0 that a "
            "sparse tensor dropped, use dense_to_sparse, and pass blank=-1."
        )
    if value < 0:
        return f"{where}, but a negative label is padding, which may only end a row. Take it out."
    if not value.is_integer():
        return "but labels are whole class ids. Pad with -1, and do not scale the labels."
    fix = (
        "Give the model one output for each symbol and one more for the blank."
        if value == classes
        else "Pad with -1, and give the model an output for each symbol and for the blank."
    )
    return f"but the model has {classes} outputs, so labels run from 0 to {classes - 1}. {fix}"


def too_long(labels: Labels, real: Tensor, checked: Any, owner: str) -> tuple[Tensor, Tensor]:
    """Return which rows have too few `real` frames for their labels, and whether a `checked` one
    has.
    """
    _, (ids, lengths, real, checked) = on_host(labels.ids, labels.lengths, real, checked)
    repeats = count((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != PAD))
    given = count(real)
    short = lengths + repeats > given
    bad = short if checked is None else short & checked

    def describe(row: float, length: float, repeats: float, given: float) -> str:
        return (
            f"{owner} got a label that cannot fit sample {row:.0f}: {length + repeats:.0f} frames "
            f"needed, {given:.0f} given. Each of its {length:.0f} symbols needs a frame, and each "
            f"of its {repeats:.0f} adjacent repeats one more. Let the model put out more frames "
            '(less stride or pooling), or leave such samples out with infeasible="skip".'
        )

    return short, report_first(bad, describe, lengths, repeats, given)
