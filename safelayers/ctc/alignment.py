"""Forced alignment finds the likeliest path that spells given labels."""

from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc import viterbi
from safelayers.ctc.frames import read_frames
from safelayers.ctc.host import on_host
from safelayers.ctc.lattice import BEST_PATH, Lattice
from safelayers.ctc.loss import read_targets
from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, native, ops, restore_weights_on_error, to_tensor
from safelayers.guarding import faults
from safelayers.reading.log_softmax import below, largest_of, log_sum

# The lattice needs about 24 bytes for each frame and label of a sample. So a sample with more of
# those cells than this is aligned on the host.
_HOST_CELLS = 2**22
# A trace cannot use the host, so there a sample is refused past this many cells, or 3 GB.
_MAX_TRACED_CELLS = 2**27


class Alignment(NamedTuple):
    path: Tensor
    first: Tensor
    last: Tensor
    log_probability: Tensor


@native.uncompiled
@restore_weights_on_error()
def ctc_align(
    labels: Any,
    logits: Any,
    blank: int = 0,
    label_length: Any = None,
    input_length: Any = None,
    infeasible: str = "raise",
    from_logits: bool | None = None,
) -> Alignment:
    """The likeliest path that spells each row of `labels`. The arguments are `ctc_loss`'s.

    It aligns up to 5e10 frames times labels a sample, which is about two hours of speech. Inside a
    compiled function with fixed shapes the limit is 1.3e8, about six minutes.

    Returns:
        `path`, `(B, T)`: the class of each frame, and -1 in padded frames.
        `first` and `last`, `(B, L)`: each label's first and last frame, and -1 for padding.
        `log_probability`, `(B,)`: that of the path. A row with no path has -inf here, and -1
        everywhere else.

    Examples:
        >>> aligned = ctc_align([[1, 2]], 5.0 * np.eye(3)[[[0, 1, 1, 0, 2]]])
        >>> [ops.convert_to_numpy(x).tolist() for x in (aligned.path, aligned.first, aligned.last)]
        [[[0, 1, 1, 0, 2]], [[1, 4]], [[2, 4]]]
    """
    frames = read_frames(logits, blank, input_length, from_logits, "ctc_align", predicted=True)
    ids, real, fits, fault = read_targets(
        labels, frames, label_length, infeasible, None, "ctc_align"
    )
    path, first, last, score = _align(ops.stop_gradient(frames.logits), real, ids, frames.blank)
    score = faults.poison(ops.where(fits, score, float("-inf")), fault)

    def trim(x: Tensor, like: Tensor) -> Tensor:
        return ops.where(ops.isfinite(score)[:, None], x[:, : ops.shape(like)[1]], PAD)

    return Alignment(trim(path, real), trim(first, ids), trim(last, ids), score)


def _align(logits: Tensor, real: Tensor, ids: Tensor, blank: int) -> tuple[Tensor, ...]:
    """Return the fields of an `Alignment`, which may be wider than `real` and `ids`."""
    frames, labels = real.shape[1], ids.shape[1]
    if isinstance(frames, int) and isinstance(labels, int) and frames * labels > _HOST_CELLS:
        xp, arrays = on_host(logits, real, ids)
        if xp is np:
            return tuple(map(to_tensor, _align_on_host(*arrays, blank=blank)))
        if frames * labels > _MAX_TRACED_CELLS:
            raise SafeLayersError(
                f"ctc_align got {frames:,} frames and {labels:,} labels a sample inside a compiled "
                f"function, where memory grows with their product, whose limit is "
                f"{_MAX_TRACED_CELLS:.1e}. Call it on the predictions, where it needs far less.",
                "too_large",
            )
    # One more frame, which is skipped, spares the lattice an empty sequence.
    return _align_on_device(
        native.pad_for_reuse(ops.pad(logits, [(0, 0), (0, 1), (0, 0)]), 1, 0),
        native.pad_for_reuse(ops.pad(real, [(0, 0), (0, 1)], constant_values=False), 1, False),
        native.pad_for_reuse(ids, 1, PAD),
        blank=blank,
    )


def _align_on_host(
    logits: np.ndarray, real: np.ndarray, ids: np.ndarray, *, blank: int
) -> tuple[np.ndarray, ...]:
    rows = [(np.flatnonzero(keep), row[row != PAD]) for keep, row in zip(real, ids, strict=True)]
    for frames, labels in rows:
        viterbi.refuse_too_large(len(frames), len(labels), "ctc_align")
    path, first, last = (np.full(x.shape, PAD, "int32") for x in (real, ids, ids))
    scores = np.zeros(len(ids), logits.dtype)
    for sample, (frames, labels) in enumerate(rows):
        row = logits[sample, frames]
        places, scores[sample] = viterbi.best_path(row, viterbi.log_norms(row), labels, blank)
        if np.isfinite(scores[sample]):
            path[sample, frames] = np.r_[labels, blank][places]
            emitting, places = frames[places != PAD], places[places != PAD]
            first[sample, : len(labels)] = emitting[np.diff(places, prepend=PAD) != 0]
            last[sample, : len(labels)] = emitting[np.diff(places, append=PAD) != 0]
    return path, first, last, scores


@native.compiled
def _align_on_device(
    logits: Tensor, real: Tensor, ids: Tensor, *, blank: int
) -> tuple[Tensor, ...]:
    lattice, largest = Lattice(ids), largest_of(logits)
    norm = log_sum(below(logits, largest))
    score, leans = lattice.forward(logits, largest, norm, real, blank, BEST_PATH)
    emits = (ops.swapaxes(lattice.laid(lattice.backward(leans)), 0, 1) > 0) & real[..., None]
    path = ops.max(ops.where(emits, lattice.labels[:, None], PAD), axis=2)
    path = ops.where(real & (path == PAD), blank, path)
    frames = ops.arange(ops.shape(real)[1], dtype="int32")[:, None]
    last = ops.max(ops.where(emits, frames, PAD), axis=1)
    return path, ops.min(ops.where(emits, frames, last[:, None]), axis=1), last, score
