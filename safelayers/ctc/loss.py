"""This module computes the CTC loss, with its gradient in closed form."""

import functools
from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc.blocked_lattice import BlockedLattice
from safelayers.ctc.frames import Frames, read_frames
from safelayers.ctc.host import on_host
from safelayers.ctc.lattice import ALL_PATHS, Lattice
from safelayers.ctc.transcripts import PAD, read_labels, too_long
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, Tensors, native, ops, restore_weights_on_error, to_tensor
from safelayers.guarding import faults
from safelayers.reading.log_softmax import below, largest_of, log_of


class Targets(NamedTuple):
    """Targets are labels and the frames to fit them to. A row that does not fit has neither."""

    ids: Tensor
    real: Tensor
    fits: Tensor  # This has the shape (B,).
    fault: Tensor


@native.uncompiled
@restore_weights_on_error()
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

    Examples:
        >>> logits = 5.0 * np.eye(4)[[[1, 0, 2, 0]]]
        >>> round(float(ctc_loss([[1, 2, -1, -1]], logits)[0]), 4)
        0.0598
    """
    frames = read_frames(logits, blank, input_length, from_logits, "ctc_loss")
    targets = read_targets(labels, frames, label_length, infeasible, None, "ctc_loss")
    return faults.poison(row_losses(frames, targets), targets.fault)


def check_infeasible(infeasible: str, owner: str) -> str:
    if infeasible not in ("raise", "skip"):
        raise SafeLayersError(
            f'{owner} got infeasible={infeasible!r}. Choose "raise" or "skip".', "invalid_argument"
        )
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
    losses = functools.partial(_row_losses, blank=frames.blank)
    if frames.undecided is not None:
        return frames.undecided.rows(losses, targets.real, targets.ids)
    return losses(frames.logits, targets.real, targets.ids)


def _row_losses(logits: Tensor, real: Tensor, ids: Tensor, blank: int) -> Tensor:
    if 0 in tuple(logits.shape):
        return ops.sum(logits, axis=(1, 2))
    if native.ctc_kernel is not None:
        halves = native.ctc_kernel(logits, blank)
        return native.with_gradient(*halves, logits, real, ids)

    def losses(kind: type[Lattice], *tensors: Tensor) -> Tensor:
        halves = (functools.partial(x, blank=blank, kind=kind) for x in (_forward, _backward))
        return native.with_gradient(*halves, *tensors)

    return native.by_platform(
        functools.partial(losses, Lattice),
        functools.partial(losses, BlockedLattice),
        native.pad_for_reuse(logits, 1, 0),
        native.pad_for_reuse(real, 1, False),
        native.pad_for_reuse(ids, 1, PAD),
    )


@native.compiled
def _forward(
    logits: Tensor, real: Tensor, ids: Tensor, *, blank: int, kind: type[Lattice]
) -> tuple[Tensor, Tensors]:
    largest = largest_of(logits)
    powers = ops.exp(below(logits, largest))  # XLA makes the gradient in their place.
    sums = ops.sum(powers, -1)
    total, saved = kind(ids).forward(logits, largest, log_of(sums), real, blank, ALL_PATHS)
    return 0.0 - total, (total, powers, sums, *saved)


@native.compiled
def _backward(
    upstream: Tensor,
    _: Tensor,
    real: Tensor,
    ids: Tensor,
    *saved: Tensor,
    blank: int,
    kind: type[Lattice],
) -> Tensor:
    """Return the gradient of a frame's logits: their softmax, less what the alignments
    emit there.
    """
    total, powers, sums, *of_lattice = saved
    lattice, (batch, frames, classes) = kind(ids), ops.shape(powers)
    used = real & ~ops.isinf(total)[:, None]
    # Empty slots add 0, each to another class: sums into one place would wait for each other.
    places = ops.arange(ops.shape(lattice.labels)[1], dtype="int32")
    columns = lattice.laid(ops.where(lattice.labels == PAD, places % classes, lattice.labels))
    rows = lattice.laid(ops.arange(batch, dtype="int32")[:, None])

    def gradient(of_labels: Tensor, in_all: Tensor) -> Tensor:
        of_blank, scale = 1 - ops.transpose(in_all)[..., None], upstream[:, None, None]
        emitted = ops.where(ops.arange(classes) == blank, of_blank, of_labels)
        return ops.where(used[..., None], powers * (scale / sums[..., None]) - scale * emitted, 0.0)

    slots = lattice.labels.shape[1]
    is_sparse = classes > 8 * (slots if isinstance(slots, int) else 64)  # Few classes are emitted.
    if is_sparse or kind is BlockedLattice:
        emitted = lattice.backward(of_lattice)
        scales = lattice.laid(ops.transpose(ops.where(used, -upstream[:, None], 0.0))[..., None])
        index = rows, ops.arange(frames, dtype="int32")[:, None, None], columns
        less = ops.where(scales == 0, 0.0, scales * emitted)
        return native.add_to(gradient(0.0, ops.sum(emitted, 1 + lattice.axis)), index, less)

    def by_class(emitted: Tensor) -> Tensor:
        return native.segment_sum(emitted, rows * classes + columns, batch * classes)

    emitted = ops.reshape(lattice.backward_through(by_class, of_lattice), (frames, batch, classes))
    return gradient(ops.swapaxes(emitted, 0, 1), ops.sum(emitted, -1))
