"""The forward-backward pass over the CTC lattice.

Slot `l` of a row has two states: the blank before label `l`, and that label. A row of L labels has
L + 1 slots, and each state has at most two ways in, if the slot's blank is taken first:

    arrived[l] = blank[l] + label[l - 1]
    blank[l]  <- arrived[l] * p(blank)
    label[l]  <- (label[l] + (blank[l] if it repeats label l - 1, else arrived[l])) * p(label l)

`forward` works in logarithms, and keeps for each sum the margin between its two terms. `backward`
then pours a mass of 1 from the final state to the first, splitting it at each sum by that margin.
It needs no logarithm, no emission and no difference of large numbers, and loses no mass.
"""

from collections.abc import Callable
from typing import NamedTuple

from safelayers.backend import Tensor, ops
from safelayers.backend.indexing import take
from safelayers.backend.loops import Tensors, scan
from safelayers.ctc.labels import PAD

# The logarithm of 0. It is finite, so that differences are numbers.
NEVER = -1e30


class Paths(NamedTuple):
    """How two sets of paths join, given the margin between their log-probabilities."""

    gain: Callable[[Tensor], Tensor | float]  # over the likelier set
    share: Callable[[Tensor], Tensor]  # of the first set


ALL_PATHS = Paths(lambda d: ops.log(1 + ops.exp(-ops.abs(d))), lambda d: 1 / (1 + ops.exp(-d)))
BEST_PATH = Paths(lambda d: 0.0, lambda d: ops.cast(d >= 0, d.dtype))


def slots(ids: Tensor) -> Tensor:
    """Labels `(B, L)` with the last slot, which holds none."""
    return ops.pad(ids, [(0, 0), (0, 1)], constant_values=PAD)


def forward(
    logits: Tensor, norm: Tensor, real: Tensor, labels: Tensor, blank: int, paths: Paths
) -> tuple[Tensor, Tensors]:
    """Each row's log-probability, and the margins for `backward`.

    `logits - norm` are the log-probabilities, and `labels` come from `slots`.
    """
    dtype = logits.dtype
    repeats = _repeats(labels)
    present = labels != PAD

    def log_probs(chosen: Tensor) -> Tensor:
        return ops.where(real[..., None], ops.maximum(chosen - norm[..., None], NEVER), 0.0)

    def join(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        margin = first - second
        return ops.where(margin > 0, first, second) + paths.gain(margin), margin

    def step(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        blanks, emitted = state
        of_blank, of_labels, closed = frame
        arrived, blank_margin = join(blanks, _previous(emitted, NEVER) + closed)
        ready, label_margin = join(emitted, ops.where(repeats, blanks, arrived) + closed)
        # Precision is best near 0, so that is where the likeliest state is kept.
        peak = ops.max(arrived, axis=1, keepdims=True)
        state = arrived + (of_blank - peak), ready + (of_labels - peak)
        return state, (peak, blank_margin, label_margin)

    of_labels = ops.where(present[:, None], log_probs(take(logits, ops.maximum(labels, 0))), NEVER)
    # A frame that is skipped lets no path move, and costs nothing.
    closed = ops.cast(ops.where(real, 0.0, NEVER), dtype)[..., None]
    frames = log_probs(logits[..., blank : blank + 1]), of_labels, closed
    nowhere = ops.full(ops.shape(labels), NEVER, dtype)
    (blanks, emitted), (peaks, *margins) = scan(
        step, (_previous(nowhere, 0.0), nowhere), [ops.swapaxes(x, 0, 1) for x in frames]
    )
    arrived, last_margin = join(blanks, _previous(emitted, NEVER))
    total = ops.sum(ops.where(_final(labels), arrived, 0.0), axis=1) + ops.sum(peaks, axis=(0, 2))
    total = ops.where(total < NEVER / 10, float("-inf"), ops.minimum(total, 0.0))
    broken = ops.any(real & ops.isnan(norm), axis=1)
    return ops.where(broken, float("nan"), total), (*margins, last_margin)


def backward(labels: Tensor, margins: Tensors, paths: Paths) -> Tensor:
    """The probability that each frame emits each slot's label, `(B, T, L + 1)`.

    The rest of a frame's probability is the blank's. Skipped frames hold no meaning.
    """
    *frames, last_margin = margins
    repeats = _repeats(labels)

    def split(arrived: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
        blanks = arrived * paths.share(margin)
        return blanks, ops.pad((arrived - blanks)[:, 1:], [(0, 0), (0, 1)])

    def step(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        blanks, emitted = state
        blank_margin, label_margin = frame
        stayed = emitted * paths.share(label_margin)
        entered = emitted - stayed
        blanks, left = split(blanks + ops.where(repeats, 0.0, entered), blank_margin)
        return (blanks + ops.where(repeats, entered, 0.0), stayed + left), (emitted,)

    end = split(ops.cast(_final(labels), last_margin.dtype), last_margin)
    _, (emitted,) = scan(step, end, frames, reverse=True)
    return ops.swapaxes(emitted, 0, 1)


def _previous(x: Tensor, first: float) -> Tensor:
    return ops.pad(x[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def _repeats(labels: Tensor) -> Tensor:
    return labels == _previous(labels, PAD)


def _final(labels: Tensor) -> Tensor:
    """The slot after each row's last label."""
    return (labels == PAD) & (_previous(labels, 0) != PAD)
