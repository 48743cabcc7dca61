"""The forward-backward pass over the CTC lattice.

Slot `l` of a row has two states: the blank before label `l`, and that label. A row of L labels has
L + 1 slots, and each state has at most two ways in, if the slot's blank is taken first:

    arrived[l] = blank[l] + label[l - 1]
    blank[l]  <- arrived[l] * p(blank)
    label[l]  <- (label[l] + (blank[l] if it repeats label l - 1, else arrived[l])) * p(label l)

`forward` works in logarithms, and keeps for each sum how it leans between its terms. `backward`
then pours a mass of 1 from the final state to the first, splitting it at each sum by that lean.
It needs no logarithm, no emission and no difference of large numbers, and loses no mass.
"""

from collections.abc import Callable
from typing import NamedTuple

from safelayers.ctc.transcripts import PAD
from safelayers.frameworks import Tensor, Tensors, dtype_of, native, ops

# The logarithm of 0. It is finite, so that differences are numbers.
NEVER = -1e30


class Paths(NamedTuple):
    """How two sets of paths join."""

    # From the gap between their log-probabilities: 1 if the first is all, -1 if it is nothing.
    lean: Callable[[Tensor], Tensor]
    # From the lean: the log-probability of both, less that of the likelier.
    gain: Callable[[Tensor], Tensor | float]


def _gain(lean: Tensor) -> Tensor:
    """-log(1 - u / 2) for u in [0, 1]. The minimax fit is within 1e-7, and spares a logarithm.

    Keep it this short: XLA on a CPU spreads a kernel with more operations than bytes over
    threads, at a cost in every frame.
    """
    u = 1 - ops.abs(lean)
    if dtype_of(u) == "float64":
        return -ops.log1p(-u / 2)
    top = (0.07686609467 * u - 2.130341173) * u + 5.191046271
    return u * top / ((u - 6.855465896) * u + 10.38202494)


ALL_PATHS = Paths(lambda gap: ops.tanh(0.5 * gap), _gain)
BEST_PATH = Paths(lambda gap: 2 * ops.cast(gap >= 0, gap.dtype) - 1, lambda lean: 0.0)


def slots(ids: Tensor) -> Tensor:
    """Labels `(B, L)` with the last slot, which holds none."""
    return ops.pad(ids, [(0, 0), (0, 1)], constant_values=PAD)


def forward(
    logits: Tensor, norm: Tensor, real: Tensor, labels: Tensor, blank: int, paths: Paths
) -> tuple[Tensor, Tensors]:
    """Each row's log-probability, and the leans for `backward`.

    `logits - norm` are the log-probabilities, and `labels` come from `slots`.
    """
    repeats = _repeats(labels)
    nowhere = ops.full(ops.shape(labels), NEVER, logits.dtype)
    absent = ops.where(labels == PAD, nowhere, 0.0)

    def join(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        lean = paths.lean(first - second)
        return ops.where(lean >= 0, first, second) + paths.gain(lean), lean

    def step(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        blanks, emitted = state
        of_labels, of_blank, norm, closed = frame

        def log_prob(logit: Tensor) -> Tensor:
            return ops.where(logit - norm > NEVER, logit - norm, NEVER - closed)

        arrived, blank_lean = join(blanks, _previous(emitted, NEVER) + closed)
        ready, label_lean = join(emitted, ops.where(repeats, blanks, arrived) + closed)
        # Precision is best near 0, so that is where the likeliest state is kept.
        peak = ops.max(arrived, axis=1, keepdims=True)
        blanks = arrived + (log_prob(of_blank) - peak)
        emitted = ready + (log_prob(of_labels) - peak + absent)
        return (blanks, emitted), (peak, blank_lean, label_lean)

    # A skipped frame lets no path move, and its log-probabilities come to 0 whatever it holds.
    # Numbers say so, since flags would keep XLA from vectorising the step.
    skipping = ops.where(real, norm, float("inf")), ops.where(real, ops.zeros_like(norm), NEVER)
    by_frame = [ops.transpose(x)[..., None] for x in (logits[..., blank], *skipping)]
    # With an index for every element, XLA writes the result in order and transposes nothing.
    columns = ops.maximum(labels, 0) + ops.zeros_like(by_frame[0], "int32")
    of_labels = native.take(ops.swapaxes(logits, 0, 1), columns)
    start = _previous(nowhere, 0.0), nowhere
    (blanks, emitted), (peaks, *leans) = native.scan(step, start, [of_labels, *by_frame])
    arrived, last_lean = join(blanks, _previous(emitted, NEVER))
    total = ops.sum(ops.where(_final(labels), arrived, 0.0), axis=1) + ops.sum(peaks, axis=(0, 2))
    total = ops.where(total < NEVER / 10, float("-inf"), ops.where(total > 0, 0.0, total))
    broken = ops.any(real & ops.isnan(norm), axis=1)
    return ops.where(broken, float("nan"), total), (*leans, last_lean)


def backward(labels: Tensor, leans: Tensors, digest: Callable[[Tensor], Tensors]) -> Tensors:
    """`digest(emitted)` for each frame, stacked along axis 1. A skipped frame's has no meaning.

    `emitted`, `(B, L + 1)`, is the probability that the frame emits each slot's label. The rest is
    the blank's.
    """
    *by_frame, last_lean = leans
    repeats = ops.cast(_repeats(labels), last_lean.dtype)

    def split(arrived: Tensor, lean: Tensor) -> tuple[Tensor, Tensor]:
        blanks = arrived * (0.5 + 0.5 * lean)
        return blanks, ops.pad((arrived - blanks)[:, 1:], [(0, 0), (0, 1)])

    def step(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        blanks, emitted = state
        blank_lean, label_lean = frame
        stayed = emitted * (0.5 + 0.5 * label_lean)
        entered = emitted - stayed
        repeated = entered * repeats
        blanks, left = split(blanks + (entered - repeated), blank_lean)
        return (blanks + repeated, stayed + left), digest(emitted)

    end = split(ops.cast(_final(labels), last_lean.dtype), last_lean)
    _, digests = native.scan(step, end, by_frame, reverse=True)
    return [ops.swapaxes(x, 0, 1) for x in digests]


def _previous(x: Tensor, first: float) -> Tensor:
    return ops.pad(x[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def _repeats(labels: Tensor) -> Tensor:
    return labels == _previous(labels, PAD)


def _final(labels: Tensor) -> Tensor:
    """The slot after each row's last label."""
    return (labels == PAD) & (_previous(labels, 0) != PAD)
