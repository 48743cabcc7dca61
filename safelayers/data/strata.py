"""Which rows to hold out, so that classes keep their shares and groups stay whole."""

from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import to_numpy

_ROUNDS, _CANDIDATES = 200, 128  # These bound the search for groups to exchange.


def numbered(name: str, values: Any, count: int) -> np.ndarray:
    """Number the distinct values from 0. A sample's value may be a row, such as a one-hot label."""
    try:
        array = to_numpy(values) if hasattr(values, "shape") else np.asarray(values)
    except ValueError:  # The rows are of unequal length.
        array = np.empty(())
    if array.shape[:1] != (count,):
        raise SafeLayersError(
            f"split got {name} of shape {array.shape}, but the source has {count} samples. Pass "
            "one value for each sample, in the source's order.",
            "invalid_argument",
        )
    rows = array.reshape(count, -1)
    missing = (rows != rows) | (rows == np.array(None) if rows.dtype == object else False)
    if missing.any():
        raise SafeLayersError(
            f"split got {name} with no value for sample {missing.any(axis=1).argmax()}. Give it "
            "one, or leave it out.",
            "invalid_argument",
        )
    if rows.dtype == object:
        seen: dict[Any, int] = {}
        return np.array([seen.setdefault(tuple(row), len(seen)) for row in rows])
    return np.unique(rows[:, 0] if rows.shape[1] == 1 else rows, axis=0, return_inverse=True)[
        1
    ].ravel()


def check_classes(classes: np.ndarray, size: int) -> None:
    counts = np.bincount(classes)
    if counts.min() < 2:
        raise SafeLayersError(
            f"split cannot stratify: sample {(counts[classes] < 2).argmax()} is alone in its "
            "class, which cannot be on both sides. Merge such classes, or put continuous targets "
            "in bins.",
            "invalid_argument",
        )
    if min(size, len(classes) - size) < len(counts):
        raise SafeLayersError(
            f"split cannot stratify {len(counts)} classes over parts of {len(classes) - size} and "
            f"{size} samples. Choose a fraction that leaves each part a sample of each class.",
            "invalid_argument",
        )


def stratified(classes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a flag for `size` rows.

    Each class has its share, and the largest remainders round up.
    """
    counts = np.bincount(classes)
    quotas, remainders = np.divmod(counts * size, len(classes))
    remainders[quotas + 1 == counts] = -1  # A class's last sample stays for training.
    quotas[np.lexsort((rng.random(len(counts)), -remainders))[: size - quotas.sum()]] += 1
    order = np.lexsort((rng.random(len(classes)), classes))
    places = np.arange(len(classes)) - np.repeat(counts.cumsum() - counts, counts)
    held = np.zeros(len(classes), bool)
    held[order] = places < np.repeat(quotas, counts)
    return held


class _Groups:
    """A sparse table of how many samples of each class each group has."""

    def __init__(self, groups: np.ndarray, classes: np.ndarray) -> None:
        width = classes.max() + 1
        pairs, self._counts = np.unique(groups * width + classes, return_counts=True)
        self._classes = pairs % width
        self._starts = np.searchsorted(pairs // width, np.arange(groups.max() + 2))

    def __getitem__(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        part = slice(self._starts[group], self._starts[group + 1])
        return self._classes[part], self._counts[part]

    def table(self, groups: np.ndarray, width: int) -> np.ndarray:
        """Return a row for each of these groups, and a last one for none."""
        table = np.zeros((len(groups) + 1, width))
        for row, group in zip(table, groups, strict=False):
            classes, counts = self[group]
            row[classes] = counts
        return table


def grouped(
    groups: np.ndarray, classes: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a flag for the rows of whole groups, which hold about `fraction` of each class.

    Groups are taken in a random order while they help, and then exchanged while that helps.
    """
    count, totals, parts = groups.max() + 1, np.bincount(classes), _Groups(groups, classes)
    if count < 2:
        raise SafeLayersError(
            "split needs at least 2 groups, but all samples are of one group.", "invalid_argument"
        )
    held, lacking = np.zeros(count, bool), totals * fraction
    for group in rng.permutation(count):
        its, counts = parts[group]
        if (counts * (2 * lacking[its] - counts) / totals[its]).sum() > 0:
            held[group] = True
            lacking[its] -= counts
    for _ in range(_ROUNDS):
        if (np.abs(lacking) <= np.maximum(0.02 * totals * min(fraction, 1 - fraction), 0.5)).all():
            break
        sides = [rng.permutation(np.flatnonzero(side))[:_CANDIDATES] for side in (held, ~held)]
        given, taken = (parts.table(side, len(totals)) for side in sides)
        a, b = (lacking + given) / np.sqrt(totals), taken / np.sqrt(totals)
        errors = (a**2).sum(1)[:, None] - 2 * a @ b.T + (b**2).sum(1)
        i, j = np.unravel_index(errors.argmin(), errors.shape)
        if errors[i, j] < errors[-1, -1] - 1e-9:
            held[sides[0][i : i + 1]], held[sides[1][j : j + 1]] = False, True
            lacking += given[i] - taken[j]
        elif count <= _CANDIDATES:
            break
    if held.all() or not held.any():  # No group is small enough, so the smallest must do.
        held[np.lexsort((rng.random(count), np.bincount(groups)))[0]] ^= True
    return held[groups]
