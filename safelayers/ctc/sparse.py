"""This module puts labels and lengths in the form that TensorFlow's own CTC functions want."""

from typing import Any, NamedTuple

from safelayers.ctc.frames import class_id, frame_tensor, integer, real_frames
from safelayers.ctc.host import cast, on_host
from safelayers.ctc.label_faults import report_first
from safelayers.ctc.transcripts import PAD, as_rows, count, extent, read_labels, too_long
from safelayers.frameworks import Tensor, ops
from safelayers.guarding import faults
from safelayers.inputs.ragged import call_from_graph, in_foreign_graph, to_tensorflow
from safelayers.reading.outputs import output_mask


class CTCInputs(NamedTuple):
    labels: Any
    label_length: Tensor
    sequence_length: Tensor


def dense_to_sparse(labels: Any, pad: int = PAD, lengths: Any = None) -> Any:
    """`(B, L)` labels as an int32 `tf.SparseTensor`. Unlike `tf.sparse.from_dense`, it keeps 0.

    Each row ends at its length in `lengths` (a scalar, `(B,)` or `(B, 1)`), or else at a trailing
    run of `pad` and negative labels. It works in a `tf.data` map on every backend.

    Examples:
        >>> dense_to_sparse([[0, 1, -1], [2, -1, -1]]).values.numpy().tolist()
        [0, 1, 2]
    """
    import tensorflow as tf

    rows = as_rows(labels, "dense_to_sparse", integer(pad, "pad", "dense_to_sparse"))
    given = [rows] if lengths is None else [rows, lengths]

    def checked_lengths(rows: Tensor, lengths: Any = None) -> Tensor:
        values = cast(on_host(rows)[1][0], "float32")
        inside, _ = extent((values == pad) | (values < 0), lengths, "dense_to_sparse")
        xp, (values, inside) = on_host(values, inside)
        good = (values >= 0) & (values < 2**31) & (values == xp.floor(values))
        if lengths is None:
            good &= values != pad
        report_first(inside & ~good, describe, values)
        return count(inside)

    def describe(row: float, position: float, value: float) -> str:
        return (
            f"dense_to_sparse got the label {faults.number(value)} at position {position:.0f} of "
            f"sample {row:.0f}, but labels are whole numbers from 0, and the padding, {pad}, may "
            "only end a row. Pad with -1, or give the right pad or lengths."
        )

    if any(map(in_foreign_graph, given)):
        counts = call_from_graph(checked_lengths, *map(to_tensorflow, given))
    else:
        counts = to_tensorflow(checked_lengths(*given))
    rows = to_tensorflow(rows)
    indices = tf.where(tf.sequence_mask(counts, tf.shape(rows)[1]))
    values = tf.cast(tf.gather_nd(rows, indices), "int32")
    return tf.SparseTensor(indices, values, tf.shape(rows, "int64"))


def ctc_inputs(
    labels: Any,
    logits: Any,
    blank: int = 0,
    label_length: Any = None,
    input_length: Any = None,
    time_major: bool = False,
) -> CTCInputs:
    """Checked arguments for `tf.nn.ctc_loss`. The arguments here are those of our `ctc_loss`.

    With `time_major`, `logits` are `(T, B, C)`.

    Returns:
        `labels`, a `tf.SparseTensor`; `label_length`, `(B,)`; and `sequence_length`, `(B,)`, the
        real frames of the logits. Pass that as `logit_length`, with `blank_index=blank` and
        `logits_time_major=time_major`.

    Examples:
        >>> inputs = ctc_inputs([[3, 3, 1, -1]], np.zeros((1, 25, 4)))
        >>> inputs.label_length.numpy().tolist(), inputs.sequence_length.numpy().tolist()
        ([3], [25])
    """
    mask, logits = output_mask(logits), frame_tensor(logits, "ctc_inputs")
    if time_major:
        logits = ops.swapaxes(logits, 0, 1)
        mask = None if mask is None else ops.swapaxes(mask, 0, 1)
    blank = class_id(blank, "blank", logits.shape[-1], "ctc_inputs")
    real, _ = real_frames(logits, mask, input_length, "ctc_inputs")
    read = read_labels(labels, logits, blank, label_length, None, "ctc_inputs")
    too_long(read, real, None, "ctc_inputs")
    xp, (real,) = on_host(real)
    gaps = xp.any(real[:, 1:] & ~real[:, :-1], axis=1)
    report_first(gaps, _describe_gap)
    frames = count(real)
    return CTCInputs(dense_to_sparse(read.ids), to_tensorflow(read.lengths), to_tensorflow(frames))


def _describe_gap(row: float) -> str:
    return (
        f"ctc_inputs got a masked frame before a real one in sample {row:.0f}, but a length can "
        "only describe padding at the end. Pad at the end, or use ctc_loss, which takes any mask."
    )
