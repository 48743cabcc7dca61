"""This module runs the forward-backward pass over the CTC lattice.

Slot `l` of a row has two states: the blank before label `l`, and that label. A row of L labels has
L + 1 slots, and each state has at most two ways in, if the slot's blank is taken first:

    arrived[l] = blank[l] + label[l - 1]
    blank[l]  <- arrived[l] * p(blank)
    label[l]  <- (label[l] + (blank[l] if it repeats label l - 1, else arrived[l])) * p(label l)

`forward` works in logarithms, and keeps for each sum how it leans between its terms. `backward`
then pours a mass of 1 from the final state to the first, splitting it at each sum by that lean.
It needs no logarithm, no emission and no difference of large numbers, and loses no mass.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from safelayers.ctc.transcripts import PAD
from safelayers.frameworks import Tensor, Tensors, dtype_of, native, ops

# This stands for the logarithm of 0. It is finite, so that differences are numbers.
NEVER = -1e30


class Paths(NamedTuple):
    """`Paths` says how two sets of paths join."""

    # This maps the gap between their log-probabilities to the lean: 1 if the first is all, -1 if it
    # is nothing.
    lean: Callable[[Tensor], Tensor]
    # This maps the lean to the log-probability of both, less that of the likelier.
    gain: Callable[[Tensor], Tensor | float]


def _gain(lean: Tensor) -> Tensor:
    """Return -log(1 - u / 2) for u in [0, 1].

    The minimax fit is within 1e-7, and spares a logarithm.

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


def _join(first: Tensor, second: Tensor, paths: Paths) -> tuple[Tensor, Tensor]:
    lean = paths.lean(first - second)
    return ops.where(lean >= 0, first, second) + paths.gain(lean), lean


def log_probability(logit: Tensor, largest: Tensor, norm: Tensor, closed: Tensor) -> Tensor:
    """Return a logit's log-probability, given the rest of its frame from `Lattice.frames`."""
    # The choice keeps XLA from fusing the difference with a product: see `log_softmax.py`.
    value = ops.where(logit <= largest, logit, largest) - largest - norm
    return ops.where(value > NEVER, value, NEVER - closed)


class Lattice:
    """A lattice holds the slots of a batch of labels, `(B, L)`.

    A state is a pair of tensors, for the blanks and for the labels. XLA vectorises along the last
    axis alone. So each is `(B, L + 1)`, but for a wide batch `(L + 1, B)`, which on a CPU is up to
    a quarter faster.
    """

    transposes_wide_batches = True

    def __init__(self, ids: Tensor) -> None:
        # The last slot holds no label.
        self.labels = ops.pad(ids, [(0, 0), (0, 1)], constant_values=PAD)
        batch = ids.shape[0]
        is_wide = isinstance(batch, int) and batch >= 32
        self.axis = 0 if is_wide and self.transposes_wide_batches else 1
        labels = self.laid(self.labels)
        self.empty = labels == PAD
        self.repeats = labels == self._previous(labels, PAD)
        # The final state comes after the last label.
        self.final = self.empty & (self._previous(labels, 0) != PAD)

    def laid(self, x: Tensor) -> Tensor:
        """Transpose `(..., B, L + 1)` into the layout of the states, or back."""
        return x if self.axis else ops.swapaxes(x, -1, -2)

    def forward(
        self, logits: Tensor, largest: Tensor, norm: Tensor, real: Tensor, blank: int, paths: Paths
    ) -> tuple[Tensor, Tensors]:
        """Return each row's log-probability, and the leans for `backward`.

        `logits - largest - norm` are the log-probabilities.
        """
        absent = ops.where(self.empty, ops.cast(NEVER, logits.dtype), 0.0)

        def step(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
            of_labels, of_blank, *rest = frame
            (arrived, ready), leans = self.joined(state, rest[-1], paths)
            # Precision is best near 0, so that is where the likeliest state is kept.
            peak = self._peak(arrived)
            blanks = arrived + (log_probability(of_blank, *rest) - peak)
            emitted = ready + (log_probability(of_labels, *rest) - peak + absent)
            return (blanks, emitted), (peak, *leans)

        frames = self.frames(logits, largest, norm, real, blank)
        state, (peaks, *leans) = native.scan(step, self.start(logits.dtype), frames)
        offset = ops.sum(peaks, axis=(0, 1 + self.axis))
        total, last_lean = self.total(state, offset, norm, real, paths)
        return total, (*leans, last_lean)

    def backward(self, saved: Tensors) -> Tensor:
        """Return the probability that each frame emits each slot's label: states, stacked by frame.

        The rest is the blank's, and a skipped frame's has no meaning.
        """
        return self.backward_through(lambda emitted: emitted, saved)

    def backward_through(self, digest: Callable[[Tensor], Tensor], saved: Tensors) -> Tensor:
        """Do as `backward` does, but stack what `digest` makes of each frame's probabilities."""
        *leans, last_lean = saved
        repeats = ops.cast(self.repeats, last_lean.dtype)

        def step(mass: Tensors, leans: Tensors) -> tuple[Tensors, Tensors]:
            return self.poured(mass, leans, repeats), [digest(mass[1])]

        _, (stacked,) = native.scan(step, self.final_mass(last_lean), leans, reverse=True)
        return stacked

    # These are the parts of a pass. A state may have more axes in front.

    def frames(
        self, logits: Tensor, largest: Tensor, norm: Tensor, real: Tensor, blank: int
    ) -> Tensors:
        """Return, frame by frame, the logits of the labels and of the blank, `largest`, `norm`,
        and `closed`, which is NEVER in a skipped frame and else 0.
        """
        # A skipped frame lets no path move, and its log-probabilities come to 0 whatever it holds.
        # Numbers say so, since flags would keep XLA from vectorising the step.
        skipping = ops.where(real, norm, float("inf")), ops.where(real, ops.zeros_like(norm), NEVER)
        by_frame = [
            ops.transpose(x)[..., None] for x in (logits[..., blank], largest[..., 0], *skipping)
        ]
        # With an index for every element, XLA writes the result in order and transposes nothing.
        columns = ops.maximum(self.labels, 0) + ops.zeros_like(by_frame[0], "int32")
        of_labels = native.take(ops.swapaxes(logits, 0, 1), columns)
        return [self.laid(x) for x in (of_labels, *by_frame)]

    def start(self, dtype: str) -> Tensors:
        nowhere = ops.full(ops.shape(self.empty), NEVER, dtype)
        return self._previous(nowhere, 0.0), nowhere

    def joined(self, state: Tensors, closed: Tensor, paths: Paths) -> tuple[Tensors, Tensors]:
        """Return the next state before its frame's log-probabilities are added, and its leans."""
        blanks, emitted = state
        arrived, blank_lean = _join(blanks, self._previous(emitted, NEVER) + closed, paths)
        entering = ops.where(self.repeats, blanks, arrived) + closed
        ready, label_lean = _join(emitted, entering, paths)
        return (arrived, ready), (blank_lean, label_lean)

    def total(
        self, state: Tensors, offset: Tensor, norm: Tensor, real: Tensor, paths: Paths
    ) -> tuple[Tensor, Tensor]:
        """Return each row's log-probability, from the last state and what has been taken from it,
        and the last lean.
        """
        arrived, last_lean = _join(state[0], self._previous(state[1], NEVER), paths)
        total = ops.sum(ops.where(self.final, arrived, 0.0), axis=self.axis) + offset
        total = ops.where(total < NEVER / 10, float("-inf"), ops.where(total > 0, 0.0, total))
        broken = ops.any(real & ops.isnan(norm), axis=1)
        return ops.where(broken, float("nan"), total), last_lean

    def final_mass(self, last_lean: Tensor) -> Tensors:
        return self._split(ops.cast(self.final, last_lean.dtype), last_lean)

    def poured(self, mass: Tensors, leans: Tensors, repeats: Tensor) -> Tensors:
        """Return the mass one frame earlier. `repeats` is `self.repeats` as numbers."""
        (blanks, emitted), (blank_lean, label_lean) = mass, leans
        stayed = emitted * (0.5 + 0.5 * label_lean)
        entered = emitted - stayed
        repeated = entered * repeats
        blanks, left = self._split(blanks + (entered - repeated), blank_lean)
        return blanks + repeated, stayed + left

    def _split(self, arrived: Tensor, lean: Tensor) -> tuple[Tensor, Tensor]:
        blanks = arrived * (0.5 + 0.5 * lean)
        return blanks, self._moved(arrived - blanks, slice(1, None), (0, 1), 0.0)

    def _previous(self, x: Tensor, first: float) -> Tensor:
        return self._moved(x, slice(-1), (1, 0), first)

    def _moved(self, x: Tensor, kept: slice, widths: tuple[int, int], value: float) -> Tensor:
        if self.axis:
            others = [(0, 0)] * (len(x.shape) - 1)
            return ops.pad(x[..., kept], [*others, widths], constant_values=value)
        return ops.pad(x[kept], [widths, (0, 0)], constant_values=value)

    def _peak(self, x: Tensor) -> Tensor:
        """Return each row's maximum by folding it, since along the last axis XLA takes one element
        at a time.
        """
        slots = x.shape[self.axis]
        if self.axis and isinstance(slots, int) and slots > 32:
            part = -(-slots // 8)
            starts = (min(n * part, slots - part) for n in range(8))
            x = functools.reduce(ops.maximum, (x[:, n : n + part] for n in starts))
        return ops.max(x, axis=self.axis, keepdims=True)
