"""When two results count as the same."""

import numpy as np


class Disagreement(AssertionError):
    pass


class StockIsWrong(Exception):
    """Stock Keras fails on the program, or misses float64, so the program proves nothing."""


def same_values(what, ours, expected, tolerance):
    ours, expected = np.asarray(ours, "float64"), np.asarray(expected, "float64")
    if ours.shape != expected.shape:
        raise Disagreement(f"{what}: the shape is {ours.shape}, and should be {expected.shape}")
    excess = np.abs(ours - expected) - tolerance * (1 + np.abs(expected).max())
    if not (excess <= 0).all():
        worst = np.argmax(excess)
        raise Disagreement(f"{what}: {ours.flat[worst]:.7g}, not {expected.flat[worst]:.7g}")


def same_training(ours, stock, initial, tolerance):
    """Weights are judged by how far they moved, which is far less than their size."""
    moves = [np.abs(after - before).max() for after, before in zip(stock, initial, strict=True)]
    for index, (mine, theirs, move) in enumerate(zip(ours, stock, moves, strict=True)):
        # A weight whose gradients cancel still gets the rounding of the others.
        allowed = tolerance * (move + 0.1 * max(moves)) + 1e-6 * np.abs(theirs).max()
        if not (gap := np.abs(mine - theirs).max()) <= allowed:
            raise Disagreement(
                f"weight {index} {mine.shape}: off by {gap:.3g}, after a move of {move:.3g}"
            )
