"""The CTC loss, with its gradient in closed form."""

import functools
from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc import lattice
from safelayers.ctc.frames import Frames, read_frames
from safelayers.ctc.host import on_host
from safelayers.ctc.transcripts import PAD, read_labels, too_long
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, Tensors, keeping_weights, native, ops, to_tensor
from safelayers.guarding import faults
from safelayers.reading.shifting import below, largest_of, log_sum


class Targets(NamedTuple):
    """Labels and the frames to fit them to. A row that does not fit has neither."""

    ids: Tensor
    real: Tensor
    fits: Tensor  # (B,)
    fault: Tensor


@keeping_weights()
def ctc_loss(
    labels: Any,
    logits: Any,
    blank: int = 0,
    label_length: Any = None,
    input_length: Any = None,
    infeasible: str = "raise",
    from_logits: bool | None = None,
) -> Tensor:
    """Minus the log-probability of each row of `labels`, summed over all its alignments.

    Args:
        labels: `(B, L)` class ids, padded at the end with -1 or the blank. Ragged and sparse
            tensors and lists of unequal length will do.
        logits: `(B, T, C)`, or a softmax's output.
        blank: the blank's class. -1 is the last one, which frees label 0.
        label_length: a scalar, `(B,)` or `(B, 1)`. By default it is read from the padding.
        input_length: the real frames of `logits`, likewise. By default their mask, else T.
        infeasible: a label needs a frame for each symbol and for each adjacent repeat. With
            fewer it is a fault (`"raise"`), or has a loss and a gradient of 0 (`"skip"`).
        from_logits: whether `logits` are logits. By default that is found out.

    Returns:
        `(B,)`, in float32 or wider. After a fault inside XLA, all of it is NaN.

    >>> logits = 5.0 * np.eye(4)[[[1, 0, 2, 0]]]
    >>> round(float(ctc_loss([[1, 2, -1, -1]], logits)[0]), 4)
    0.0598
    """
    frames = read_frames(logits, blank, input_length, from_logits, "ctc_loss")
    targets = read_targets(labels, frames, label_length, infeasible, None, "ctc_loss")
    return faults.poison(row_losses(frames, targets), targets.fault)


def check_infeasible(infeasible: str, owner: str) -> str:
    if infeasible not in ("raise", "skip"):
        raise SafeLayersError(f'{owner} got infeasible={infeasible!r}. Choose "raise" or "skip".')
    return infeasible


def read_targets(
    labels: Any,
    frames: Frames,
    label_length: Any,
    infeasible: str,
    wanted: Tensor | None,
    owner: str,
) -> Targets:
    """Check that `labels` suit `frames`, in the `wanted` rows."""
    strict = check_infeasible(infeasible, owner) == "raise"
    read = read_labels(labels, frames.logits, frames.blank, label_length, wanted, owner)
    short, misfit = too_long(read, frames.real, wanted if strict else np.False_, owner)
    xp, (ids, real, short, wanted) = on_host(read.ids, frames.real, short, wanted)
    used = (~short if wanted is None else ~short & wanted)[:, None]
    ids, real, fits = map(to_tensor, [xp.where(used, ids, PAD), real & used, ~short])
    return Targets(ids, real, fits, frames.fault | read.fault | misfit)


def row_losses(frames: Frames, targets: Targets) -> Tensor:
    logits, blank = frames.logits, frames.blank
    if 0 in tuple(logits.shape):
        return ops.sum(logits, axis=(1, 2))
    if native.ctc_kernel is not None:
        halves = native.ctc_kernel(logits, blank)
        return native.with_gradient(*halves, logits, targets.real, targets.ids)
    return native.with_gradient(
        functools.partial(_forward, blank=blank),
        functools.partial(_backward, blank=blank),
        native.pad_for_reuse(logits, 1, 0),
        native.pad_for_reuse(targets.real, 1, False),
        native.pad_for_reuse(targets.ids, 1, PAD),
    )


@native.compiled
def _forward(logits: Tensor, real: Tensor, ids: Tensor, *, blank: int) -> tuple[Tensor, Tensors]:
    largest = largest_of(logits)
    logits = below(logits, largest)
    norm = log_sum(logits)
    total, leans = lattice.forward(logits, norm, real, lattice.slots(ids), blank, lattice.ALL_PATHS)
    return 0.0 - total, (total, largest, norm, *leans)


@native.compiled
def _backward(
    upstream: Tensor, logits: Tensor, real: Tensor, ids: Tensor, *saved: Tensor, blank: int
) -> Tensor:
    """The gradient of a frame's logits: their softmax, less what the alignments emit there."""
    total, largest, norm, *leans = saved
    labels, classes = lattice.slots(ids), logits.shape[-1]
    # Empty slots add 0, each to another class: sums into one place would wait for each other.
    places = ops.arange(ops.shape(labels)[1], dtype="int32")
    columns = ops.where(labels == PAD, places % classes, labels)

    def by_class(emitted: Tensor) -> Tensors:
        return native.add_at(emitted, columns, classes), 1 - ops.sum(emitted, axis=1, keepdims=True)

    of_labels, of_blank = lattice.backward(labels, leans, by_class)
    emitted = ops.where(ops.arange(classes) == blank, of_blank, of_labels)
    softmax = ops.exp(below(logits, largest) - norm[..., None])
    gradient = upstream[:, None, None] * (softmax - emitted)
    return ops.where((real & ~ops.isinf(total)[:, None])[..., None], gradient, 0.0)
