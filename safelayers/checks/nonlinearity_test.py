"""This module tests, by small fits in NumPy, whether the targets curve in a way that no linear
model can follow.
"""

import itertools
from collections.abc import Iterator

import numpy as np

_COMPONENTS, _FEW_ROWS = 16, 20


def fit_errors(
    x: np.ndarray, y: np.ndarray, classes: bool, monotonic_head: bool
) -> tuple[float, float] | None:
    """Return the errors of a linear fit and of a curved one, if the second is clearly less.

    `y` has a column for each target or class. The linear fit is scored on the rows that it was
    fitted to, and the curved ones with each row left out, so chance favours the linear. With
    `monotonic_head` it may end in any rising function.
    """
    x, spread = x[:, x.std(axis=0) > 0], y.var(axis=0).sum()
    columns = (x - x.mean(axis=0)) / x.std(axis=0)
    x = _components(columns)
    if not x.size or not spread:
        return None

    def wrong(guess: np.ndarray) -> np.ndarray:
        if classes:
            return 1.0 * (guess.argmax(1) != y.argmax(1))
        return np.square(guess - y).sum(1) / spread

    design = np.column_stack([x, np.ones(len(x))])
    fitted = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    # These rows are too few to leave one out. They count only if no line explains anything, as in
    # XOR.
    if len(x) < _FEW_ROWS:
        is_function = len(np.unique(x, axis=0)) == len(x) > 3
        flat = is_function and np.square(fitted - y.mean(0)).mean() < 1e-9 * spread
        return (float(1 - y.mean(0).max()) if classes else 1.0, 0.0) if flat else None
    linear = wrong(fitted)
    if classes:
        linear = min(linear, wrong(_logistic(design, y)), key=np.mean)
    elif monotonic_head:
        ranks = fitted.argsort(axis=0).argsort(axis=0)
        linear = min(linear, wrong(np.take_along_axis(np.sort(y, axis=0), ranks, 0)), key=np.mean)
    views = [x[:, :_COMPONENTS]]
    # A curve in a few columns would be lost among the principal components.
    if _COMPONENTS < columns.shape[1] < len(x) / 5:
        bends = np.abs(columns) - np.abs(columns).mean(axis=0)
        informative = np.square(bends.T @ (y - fitted)).sum(axis=1).argsort()[-4:]
        views.append(np.column_stack([columns[:, informative], fitted[:, :4] / np.sqrt(spread)]))
    curved = min((wrong(fit) for view in views for fit in _curved_fits(view, y)), key=np.mean)
    gain = linear - curved
    is_sure = gain.mean() > 3 * gain.std() / np.sqrt(len(gain))
    is_large = gain.mean() > 0.02 and curved.mean() < 0.7 * linear.mean()
    return (float(linear.mean()), float(curved.mean())) if is_sure and is_large else None


def _components(x: np.ndarray) -> np.ndarray:
    """Many columns are turned into their principal components, the largest first."""
    if x.shape[1] <= _COMPONENTS:
        return x
    sizes, vectors = np.linalg.eigh(x @ x.T)
    return vectors[:, sizes > 1e-6 * sizes[-1]][:, ::-1] * np.sqrt(len(x))


def _logistic(design: np.ndarray, y: np.ndarray) -> np.ndarray:
    basis = np.linalg.qr(design)[0]
    logits, velocity = np.zeros_like(y), np.zeros_like(y)
    for _ in range(200):
        odds = np.exp(logits - logits.max(1, keepdims=True))
        velocity = 0.95 * velocity + basis @ (basis.T @ (y - odds / odds.sum(1, keepdims=True)))
        logits += 2 * velocity
    return logits


def _curved_fits(x: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
    """Predict each row from the others, by its neighbours, and by hinges and products."""
    lengths = np.square(x).sum(1)
    distances = lengths[:, None] + lengths - 2 * x @ x.T
    np.fill_diagonal(distances, np.inf)
    yield y[np.argpartition(distances, 3)[:, :3]].mean(1)
    hinges = [np.abs(x - knot) for knot in np.quantile(x, [0.2, 0.4, 0.6, 0.8], axis=0)]
    products = [a * b for a, b in itertools.combinations(x.T, 2)]
    for extras in hinges, hinges + products:
        design = np.column_stack([np.ones(len(x)), x, *extras])
        hat = design @ np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T)
        yield y - (y - hat @ y) / (1 - hat.diagonal()[:, None])
