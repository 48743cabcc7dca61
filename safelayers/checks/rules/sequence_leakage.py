"""These rules find a sequence model that is scored on steps which it has seen."""

import contextlib
from collections.abc import Iterator

import numpy as np

from safelayers.checks import pass_comparison, row_hashes, slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.rules.invariance import require_repeatable
from safelayers.checks.scored_output import ScoredOutput
from safelayers.frameworks import tree

_MAX_SHIFT, _MIN_MATCHES = 24, 12
_MAX_STEPS = 2**24  # No more steps of the training windows are searched.


def _as_steps(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:2], -1)


def _scored_steps(scored: ScoredOutput) -> np.ndarray:
    real = np.ones(scored.labels.shape[:2], bool)
    for flags in scored.mask, scored.weights:
        if flags is not None and flags.size == real.size:
            real &= flags.reshape(real.shape) != 0
    if scored.spec.has_ids and scored.labels.size == real.size:
        ids = scored.labels.reshape(real.shape)
        real &= (ids >= 0) & (ids != scored.spec.ignore_class)
    return real


def _is_periodic(x: np.ndarray) -> bool:
    """Tell whether every row repeats itself. Labels from beyond its end then lie inside it too."""
    rows = x[:8]
    periods = range(1, min(x.shape[1] - 1, 1024))
    return any(np.allclose(rows[:, n:], rows[:, :-n], atol=1e-5) for n in periods)


def _shift(x: np.ndarray, scored: ScoredOutput, real: np.ndarray) -> int | None:
    """Return by how many steps the labels are these inputs shifted, if they are."""
    inputs, labels = _as_steps(x), _as_steps(scored.labels)
    if scored.family == "categorical" and inputs.shape[2] == 1:
        labels = labels.argmax(-1, keepdims=True)
    # The targets of a forecast may be only one of the input's columns.
    columns = [inputs] if labels.shape[2] > 1 else np.split(inputs, inputs.shape[2], 2)[:64]
    for column in (x for x in columns if x.shape == labels.shape):
        for shift in range(1, min(x.shape[1], _MAX_SHIFT + 1)):
            where = real[:, :-shift]
            is_equal = (column[:, shift:] == labels[:, :-shift]).all(-1)[where]
            is_news = (column[:, :-shift] != labels[:, :-shift]).any(-1)[where]
            if (is_equal & is_news).sum() >= max(_MIN_MATCHES, 0.7 * is_news.sum()) and (
                np.unique(labels[:, :-shift][where][is_equal & is_news]).size > 1
            ):
                return None if _is_periodic(column) else shift
    return None


def _with_other_future(x: np.ndarray, cut: int) -> np.ndarray:
    """Replace the steps from `cut` on by others of the batch. Zeros may be padding, and stay."""
    steps = _as_steps(x).copy()
    is_chosen = np.count_nonzero(steps, axis=-1) > 0
    pool = steps[is_chosen]
    is_chosen[:, :cut] = False
    steps[is_chosen] = pool[np.random.default_rng(0).integers(len(pool), size=is_chosen.sum())]
    return steps.reshape(x.shape)


def future_leak(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        if scored.values.ndim < 2 or scored.labels.shape[:2] != scored.values.shape[:2]:
            continue
        if scored.labels.dtype.kind not in "iuf":
            continue
        real = _scored_steps(scored)
        for x in slicing.leaves(context.batch.x):
            is_sequence = isinstance(x, np.ndarray) and x.ndim <= 3 and x.dtype.kind in "iuf"
            if is_sequence and x.shape[:2] == real.shape and (shift := _shift(x, scored, real)):
                yield from _sees_its_labels(context, scored, x, real, shift)


def _sees_its_labels(
    context: CheckContext, scored: ScoredOutput, x: np.ndarray, real: np.ndarray, shift: int
) -> Iterator[Finding]:
    require_repeatable(context)
    before, steps = context.inference_pass, np.flatnonzero(real[:, :-shift].any(axis=0))
    values = before.outputs[scored.index].astype("float64")
    # An untrained model's outputs differ little, so a change is measured against their spread.
    least = 10 * pass_comparison.tolerance(context) * (values - values.mean(axis=(0, 1))).std()
    # Chunks or windows may hide the future at some steps, and not at others.
    for step in dict.fromkeys(steps[[len(steps) // 2, 0, len(steps) // 2 - 1, -1]].tolist()):
        other = _with_other_future(x, step + shift)
        after = context.forward(
            tree.map_structure(lambda leaf, new=other: new if leaf is x else leaf, context.batch.x)
        )
        rows = real[:, step]
        change = np.abs(after.outputs[scored.index] - values)[rows, step].max()
        if change > max(least, 1e-6 * np.abs(values).max()):

            def differ(a: np.ndarray, b: np.ndarray, step: int = step) -> float:
                has_steps = a.shape[:2] == real.shape
                return has_steps and pass_comparison.max_difference(a[:, step], b[:, step], 1e-6)

            call = pass_comparison.first_divergence(before, after, differ)
            yield error(
                f"The labels of the {scored.name} are the inputs shifted by {shift}, but the "
                f"prediction at step {step} changes with the inputs from step {step + shift} on: "
                f"{pass_comparison.describe_call(call)} sees ahead. The model can copy its labels.",
                "Give attention use_causal_mask=True (in a mask of your own, True means that a "
                'step may be seen), give Conv1D padding="causal", and use no Bidirectional.',
            )
            return


def _is_windows(x: object) -> bool:
    is_numbers = isinstance(x, np.ndarray) and x.dtype.kind in "iuf"
    return is_numbers and x.ndim in (2, 3) and x.shape[1] >= 4  # type: ignore[attr-defined]


def overlapping_windows(context: CheckContext) -> Iterator[Finding]:
    training, validation = context.both_splits
    context.skip_if_found("shared_rows")
    held_out = slicing.leaves(slicing.joined(validation.some_rows()).x)
    for place, x in enumerate(held_out):
        if not _is_windows(x) or len(x) < 10:
            continue
        # A few steps of amounts are unique, but it takes many tokens or counts.
        lengths = sorted({min(4, x.shape[1] // 2), x.shape[1] // 2})
        ends = [row_hashes.of_runs(x[:, -length:], length)[:, 0] for length in lengths]
        searches = [_Search(each) for each in ends]
        is_late, searched = context.clock.share(1 / 8), 0
        with contextlib.closing(batch for batch in training.walk()) as batches:
            for batch in batches:
                windows = slicing.leaves(batch.x)[place]
                if _is_windows(windows) and windows.shape[1] > lengths[-1]:
                    for length, search in zip(lengths, searches, strict=True):
                        search.add(row_hashes.of_runs(windows, length))
                searched += max(slicing.count_values(windows), 2**12)
                if searched > _MAX_STEPS or is_late():
                    break
        if count := max(search.excess(x.shape[1]) for search in searches):
            yield warning(
                f"The rows are windows of one series, and {count} of the {len(x)} validation "
                "windows that were tried end inside a training window. So training has seen their "
                "steps and what follows them, and the validation score will be too good.",
                "Cut the series in two by time, and only then make windows of each part.",
            )
            return


class _Search:
    """This notes which ends of validation windows occur in the training windows, and where."""

    def __init__(self, ends: np.ndarray) -> None:
        self._ends, self._rows = np.unique(ends, return_inverse=True)
        self._inside, self._at_end = np.zeros((2, len(self._ends)), bool)

    def add(self, runs: np.ndarray) -> None:
        for found, keys in (self._inside, runs[:, :-1].ravel()), (self._at_end, runs[:, -1]):
            places = np.searchsorted(self._ends, keys).clip(max=len(self._ends) - 1)
            found[places[self._ends[places] == keys]] = True

    def excess(self, steps: int) -> int:
        """Return how many windows end inside a training window, or 0 if chance may explain it.

        A run of steps that can recur does so at the end of a window as often as at any other place.
        """
        chance = steps * self._at_end[self._rows].mean()
        count = int((self._inside & ~self._at_end)[self._rows].sum())
        is_various = len(self._ends) > len(self._rows) / 2
        return count if is_various and count >= (0.25 + chance) * len(self._rows) >= 2.5 else 0
