"""This module tests whether two samples of one array differ by more than chance or drift can
explain.
"""

import math

import numpy as np

_SURE = 4.5  # A difference must exceed this many standard deviations.


def between(parts: list[list[np.ndarray]], is_split: bool) -> str | None:
    """Describe how an array differs between training and validation, or return None.

    `parts` holds its batches in each.
    """
    by_column = len({x.shape[-1] for side in parts for x in side}) == 1 and parts[0][0].ndim > 1
    (means, squares), (other_means, other_squares) = (_moments(x, by_column) for x in parts)
    if min(len(means), len(other_means)) < 2:
        return None
    centre, other_centre = np.median(means, axis=0), np.median(other_means, axis=0)
    gaps, other_gaps = (
        _distance(means, squares, centre),
        _distance(other_means, other_squares, other_centre),
    )
    sizes, other_sizes = np.sqrt(squares), np.sqrt(other_squares)
    found = _apart(sizes, other_sizes, 20) | _rows_are_apart(squares, other_squares)
    # The end of a series may drift by itself, and one array that is split has one preparation.
    if not found.any() and not is_split:
        spread = np.quantile(gaps, 0.75, axis=0)
        moved = (np.abs(centre - other_centre) > 1.2 * spread) & (spread > 0)
        found = _apart(gaps, other_gaps, 1.8) | _ranks_differ(means, other_means, moved)
        found &= ~is_series(other_means)
        found &= found.sum() >= min(2, len(found))
    if found.any():
        column = int(found.argmax())
        is_one = by_column and parts[0][0].ndim == 2 and not found.all()
        (low, high), (other_low, other_high) = (
            _ends([x[:, column] if is_one else x for x in side]) for side in parts
        )
        return (
            f"{f'column {column} runs' if is_one else 'they run'} from {other_low:.3g} to "
            f"{other_high:.3g}, but from {low:.3g} to {high:.3g} in training"
        )
    if parts[0][0].ndim == 4 and means.shape[1] == 3 and _is_reversed(means, other_means):
        return "their channels match those of training only in reverse, as BGR does RGB"
    return None


def _moments(parts: list[np.ndarray], by_column: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the mean square of each row and column (or channel)."""
    rows = [x.reshape(len(x), -1, x.shape[-1] if by_column else 1) for x in parts if x.size]
    means = np.concatenate([x.mean(axis=1, dtype="float64") for x in rows])
    squares = np.concatenate([np.square(x, dtype="float64").mean(axis=1) for x in rows])
    finite = np.isfinite(squares).all(axis=1)
    return means[finite], squares[finite]


def _distance(means: np.ndarray, squares: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(squares - means**2, 0) + (means - centre) ** 2)


def _ends(parts: list[np.ndarray]) -> tuple[float, float]:
    return min(float(np.nanmin(x)) for x in parts), max(float(np.nanmax(x)) for x in parts)


def _apart(a: np.ndarray, b: np.ndarray, factor: float) -> np.ndarray:
    """Flag the columns in which one side's usual size is `factor` times the other's."""
    less, more = np.sort([np.quantile(x, 0.75, axis=0) for x in (a, b)], axis=0)
    return _ranks_differ(a, b, (more > factor * less) & (less > 0))


def _rows_are_apart(squares: np.ndarray, other_squares: np.ndarray) -> bool:
    """Compare the sizes of whole rows, which works for sparse columns and for few rows too."""
    a, b = sorted(
        (np.sqrt(x.mean(axis=1, keepdims=True)) for x in (squares, other_squares)), key=np.median
    )
    return bool(_apart(a, b, 20)[0] or (b.min() > 20 * a.max() > 0 and len(a) + len(b) >= 20))


def _ranks_differ(a: np.ndarray, b: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Flag those of these columns that the Mann-Whitney test tells apart. Outliers cannot
    sway it.
    """
    found, n, m = np.zeros_like(columns), len(a), len(b)
    for column in np.flatnonzero(columns)[:256]:
        ordered = np.sort(a[:, column])
        wins = sum(np.searchsorted(ordered, b[:, column], side).sum() for side in ("left", "right"))
        found[column] = abs(wins - n * m) / 2 > _SURE * math.sqrt(n * m * (n + m + 1) / 12)
    return found


def is_series(x: np.ndarray) -> np.ndarray:
    """Flag the columns in which a row is much like the one before."""
    return np.square(np.diff(x, axis=0)).mean(axis=0) <= x.var(axis=0)


def _is_reversed(means: np.ndarray, other_means: np.ndarray) -> bool:
    tint, other = (x[:, :1] - x[:, 2:] for x in (means, other_means))
    mirrored = abs(tint.mean() + other.mean()) < 0.25 * abs(tint.mean() - other.mean())
    return bool(_ranks_differ(tint, other, np.array([mirrored]))[0])
