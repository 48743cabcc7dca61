"""From logits to labels."""

from typing import Any, NamedTuple

from safelayers.ctc.beam import beam_search
from safelayers.ctc.frames import integer, read_frames
from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, keeping_weights, native, ops
from safelayers.guarding import faults
from safelayers.reading.shifting import log_sum, shifted

# Each prefix is compared with every other, so a frame's work grows with the square of the width.
MAX_BEAM_WIDTH = 4096


class Decoded(NamedTuple):
    labels: Tensor
    log_probability: Tensor


@keeping_weights()
def ctc_decode(
    logits: Any,
    blank: int = 0,
    input_length: Any = None,
    beam_width: int = 1,
    from_logits: bool | None = None,
) -> Decoded:
    """Read labels from `(B, T, C)` logits or probabilities. It also runs inside a compiled step.

    With `beam_width=1` it takes the likeliest class of each frame, and the log-probability is that
    one path's. A wider beam is a prefix search, which adds up the paths of each labelling, and
    finds the likeliest labelling once it is wide enough; the widest is 4096. The other arguments
    are `ctc_loss`'s.

    Returns:
        `labels`, `(B, T)` int32 padded with -1, and `log_probability`, `(B,)`.

    >>> logits = 5.0 * np.eye(3)[[[0, 0, 2, 0, 1]]]
    >>> labels, log_probability = ctc_decode(logits, blank=-1, beam_width=4)
    >>> ops.convert_to_numpy(labels).tolist()
    [[0, 0, 1, -1, -1]]
    """
    if not 1 <= integer(beam_width, "beam_width", "ctc_decode") <= MAX_BEAM_WIDTH:
        raise SafeLayersError(
            f"ctc_decode got beam_width={beam_width}. Give 1 or more, and at most "
            f"{MAX_BEAM_WIDTH}: time and memory grow with its square. 10 to 100 is usual."
        )
    logits, real, blank, fault = read_frames(logits, blank, input_length, from_logits, "ctc_decode")
    logits = ops.stop_gradient(logits)
    if 0 in tuple(logits.shape):
        return Decoded(ops.full(ops.shape(real), PAD, "int32"), ops.sum(logits, axis=(1, 2)))
    labels, score = _decode(
        native.pad_for_reuse(logits, 1, 0),
        native.pad_for_reuse(real, 1, False),
        blank=blank,
        width=beam_width,
    )
    labels = ops.where(fault, PAD, labels[:, : ops.shape(real)[1]])
    return Decoded(labels, faults.poison(score, fault))


@native.compiled
def _decode(logits: Tensor, real: Tensor, *, blank: int, width: int) -> tuple[Tensor, Tensor]:
    logits = shifted(logits)
    norm = log_sum(logits)
    best = ops.sum(ops.where(real, 0.0 - norm, 0.0), axis=1)
    if width == 1:
        labels, score = greedy(logits, real, blank), best
    else:
        symbols, score = beam_search(logits - norm[..., None], real, blank, width)
        labels = pack(symbols, symbols != PAD)
    broken = ops.isnan(best)
    return ops.where(broken[:, None], PAD, labels), ops.where(broken, best, score)


def greedy(logits: Tensor, real: Tensor, blank: int) -> Tensor:
    """The labels along the likeliest path, `(B, T)`."""
    path = pack(ops.cast(ops.argmax(logits, axis=-1), "int32"), real)
    before = ops.pad(path, [(0, 0), (1, 0)], constant_values=PAD)[:, :-1]
    return pack(path, (path != before) & (path != blank) & (path != PAD))


def pack(ids: Tensor, keep: Tensor) -> Tensor:
    """The `ids` to `keep`, moved to the front of their rows, and -1 after them."""
    places = ops.maximum(ops.cumsum(ops.cast(keep, "int32"), axis=1, dtype="int32") - 1, 0)
    return native.add_at(ops.where(keep, ids - PAD, 0), places, ops.shape(ids)[1]) + PAD
