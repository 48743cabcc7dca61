"""This module finds the best CTC path on the host, in float64 and in little memory.

The states are those of `lattice.py`, which keeps a choice for each frame and label. An hour of
speech has 1e10 of those. So the first pass here keeps only the scores of every so many frames, as
checkpoints. The way back then computes one stretch at a time again. A path passes one label a
frame at most, so it needs only as many labels as the stretch has frames.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError

# This many frames times labels are about two hours of speech, and take a few minutes.
MAX_CELLS = 5 * 10**10
_BLOCK = 2**20  # So many logits are held in float64 at once.

# A state has the scores of the slots' blanks and of their labels.
_State = tuple[np.ndarray, np.ndarray]


class BestPath(NamedTuple):
    places: np.ndarray  # For each frame, this is the place of the label that it emits, or -1.
    log_probability: float  # Unless this is finite, there is no path.


def refuse_too_large(frames: int, labels: int, owner: str) -> None:
    if frames * labels > MAX_CELLS:
        raise SafeLayersError(
            f"{owner} got {frames:,} frames and {labels:,} symbols in one sample, but time grows "
            f"with their product, whose limit is {MAX_CELLS:.0e}. Cut the recording and its text "
            "into parts of an hour or less.",
            "too_large",
        )


def log_norms(logits: np.ndarray) -> np.ndarray:
    """Return what turns each frame of `(T, C)` logits into log-probabilities when subtracted.

    It is not finite in a frame that has no probabilities.
    """
    blocks = np.array_split(logits, 1 + logits.size // _BLOCK)
    with np.errstate(invalid="ignore"):
        return np.concatenate([np.logaddexp.reduce(x, axis=1, dtype="float64") for x in blocks])


def best_path(
    logits: np.ndarray,
    norms: np.ndarray,
    labels: np.ndarray,
    blank: int,
    separator: int | None = None,
) -> BestPath:
    """Return the likeliest path through `(T, C)` logits that spells `labels`, `(L,)`.

    `norms` are the logits' `log_norms`. With a `separator`, more of them may stand at either end,
    and after each one of the labels.
    """
    frames, places = len(logits), np.full(len(logits), PAD, "int32")
    if not np.isfinite(norms).all():
        return BestPath(places, math.nan)
    lattice = _HostLattice(logits, norms, labels, blank, separator)
    # With stretches of this length, the checkpoints and one stretch need the least memory.
    stride = max(round((frames * len(labels) / 2) ** (1 / 3)), 16)
    state, checkpoints = lattice.start(), []
    for begin in range(0, frames, stride):
        checkpoints.append(state)
        for state in lattice.states(checkpoints[-1], range(frames)[begin : begin + stride], 0):  # noqa: B007
            pass

    slot, is_label = lattice.way_into(state, len(labels), 0)
    score = float(state[is_label][slot])
    if score == -math.inf:
        return BestPath(places, score)
    for begin in reversed(range(0, frames, stride)):
        stretch, low = range(frames)[begin : begin + stride], max(slot - stride - 1, 0)
        blanks, emitted = checkpoints.pop()
        first = blanks[low : slot + 1], emitted[low : slot + 1]
        states = [first, *lattice.states(first, stretch[:-1], low)]
        for frame, earlier in zip(reversed(stretch), reversed(states), strict=True):
            places[frame] = slot if is_label else PAD
            slot, is_label = lattice.step_back(earlier, slot, is_label, low)
    return BestPath(places, score)


class _HostLattice:
    """This holds the slots of one row of labels. A state may cover only those from `low` on."""

    def __init__(
        self,
        logits: np.ndarray,
        norms: np.ndarray,
        labels: np.ndarray,
        blank: int,
        separator: int | None,
    ) -> None:
        self.logits, self.norms = logits, norms
        # A frame gets two more columns: one for a blank that may be a separator, and one of -inf
        # for the last slot, which holds no label.
        classes = logits.shape[1]
        self.blank_or_separator = [blank, blank if separator is None else separator]
        self.label_columns = np.r_[labels, classes + 1].astype(np.intp)
        self.blank_columns = np.full(len(labels) + 1, blank, np.intp)
        self.blank_columns[np.r_[True, labels == separator]] = self.blank_columns[-1] = classes
        # A label cannot follow its own repeat without a blank.
        self.barred = np.where(np.diff(self.label_columns, prepend=PAD) == 0, -np.inf, 0.0)

    def start(self) -> _State:
        nowhere = np.full(len(self.barred), -np.inf)
        return np.r_[0.0, nowhere[1:]], nowhere

    def states(self, state: _State, frames: range, low: int) -> Iterator[_State]:
        """Yield the state after each of these frames."""
        blanks, emitted = state
        slots = slice(low, low + len(blanks))
        barred = self.barred[slots][1:]
        blank_columns, label_columns = self.blank_columns[slots], self.label_columns[slots]
        row = np.full(self.logits.shape[1] + 2, -np.inf)
        for frame in frames:
            np.subtract(self.logits[frame], self.norms[frame], out=row[:-2], dtype="float64")
            row[-2] = max(row[self.blank_or_separator])
            arrived, ready = blanks.copy(), np.maximum(emitted, blanks)
            np.maximum(arrived[1:], emitted[:-1], out=arrived[1:])
            np.maximum(ready[1:], emitted[:-1] + barred, out=ready[1:])
            arrived += row.take(blank_columns, mode="clip")
            ready += row.take(label_columns, mode="clip")
            blanks, emitted = arrived, ready
            yield blanks, emitted

    def way_into(self, state: _State, slot: int, low: int) -> tuple[int, bool]:
        """Return the likelier way to arrive at a slot: by its blank, or by the label before it."""
        blanks, emitted = state
        by_label = slot > low and emitted[slot - low - 1] > blanks[slot - low]
        return (slot - 1, True) if by_label else (slot, False)

    def step_back(self, earlier: _State, slot: int, is_label: bool, low: int) -> tuple[int, bool]:
        """Return where the best path was a frame earlier. Ties fall as in `Lattice`."""
        if not is_label:
            return self.way_into(earlier, slot, low)
        source, by_label = (slot, False) if self.barred[slot] else self.way_into(earlier, slot, low)
        stays = earlier[1][slot - low] >= earlier[by_label][source - low]
        return (slot, True) if stays else (source, by_label)
