"""Forced alignment finds the likeliest path that spells given labels."""

from typing import Any, NamedTuple

from safelayers.ctc.frames import read_frames
from safelayers.ctc.lattice import BEST_PATH, Lattice
from safelayers.ctc.loss import read_targets
from safelayers.ctc.transcripts import PAD
from safelayers.frameworks import Tensor, native, ops, restore_weights_on_error
from safelayers.guarding import faults
from safelayers.reading.log_softmax import below, largest_of, log_sum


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

    Returns:
        `path`, `(B, T)`: the class of each frame, and -1 in padded frames.
        `first` and `last`, `(B, L)`: each label's first and last frame, and -1 for padding.
        `log_probability`, `(B,)`: that of the path. A row with no path has -inf here, and -1
        everywhere else.

    >>> aligned = ctc_align([[1, 2]], 5.0 * np.eye(3)[[[0, 1, 1, 0, 2]]])
    >>> [ops.convert_to_numpy(x).tolist() for x in (aligned.path, aligned.first, aligned.last)]
    [[[0, 1, 1, 0, 2]], [[1, 4]], [[2, 4]]]
    """
    frames = read_frames(logits, blank, input_length, from_logits, "ctc_align", predicted=True)
    ids, real, fits, fault = read_targets(
        labels, frames, label_length, infeasible, None, "ctc_align"
    )
    # One more frame, which is skipped, spares the lattice an empty sequence.
    logits = ops.pad(ops.stop_gradient(frames.logits), [(0, 0), (0, 1), (0, 0)])
    path, first, last, score = _align(
        native.pad_for_reuse(logits, 1, 0),
        native.pad_for_reuse(ops.pad(real, [(0, 0), (0, 1)], constant_values=False), 1, False),
        native.pad_for_reuse(ids, 1, PAD),
        blank=frames.blank,
    )
    score = faults.poison(ops.where(fits, score, float("-inf")), fault)

    def trim(x: Tensor, like: Tensor) -> Tensor:
        return ops.where(ops.isfinite(score)[:, None], x[:, : ops.shape(like)[1]], PAD)

    return Alignment(trim(path, real), trim(first, ids), trim(last, ids), score)


@native.compiled
def _align(logits: Tensor, real: Tensor, ids: Tensor, *, blank: int) -> tuple[Tensor, ...]:
    lattice, largest = Lattice(ids), largest_of(logits)
    norm = log_sum(below(logits, largest))
    score, leans = lattice.forward(logits, largest, norm, real, blank, BEST_PATH)
    emits = (ops.swapaxes(lattice.laid(lattice.backward(leans)), 0, 1) > 0) & real[..., None]
    path = ops.max(ops.where(emits, lattice.labels[:, None], PAD), axis=2)
    path = ops.where(real & (path == PAD), blank, path)
    frames = ops.arange(ops.shape(real)[1], dtype="int32")[:, None]
    last = ops.max(ops.where(emits, frames, PAD), axis=1)
    return path, ops.min(ops.where(emits, frames, last[:, None]), axis=1), last, score
