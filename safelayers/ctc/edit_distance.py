"""This module computes edit distances between labellings, by symbol or by word, in tensors of fixed
shape.
"""

from safelayers.ctc import hashes
from safelayers.ctc.decoding import greedy, pack
from safelayers.ctc.transcripts import PAD, count
from safelayers.frameworks import Tensor, Tensors, native, ops

_FAR = 2**29


@native.compiled
def greedy_edits(
    logits: Tensor, real: Tensor, labels: Tensor, *, blank: int, separator: int | None
) -> tuple[Tensor, Tensor]:
    """Count each row's edits from the greedy reading to `labels`, and the length of `labels`.

    With a `separator` both count words.
    """
    readings = greedy(logits, real, blank)
    (truth, length), (guess, guessed) = (_tokens(ids, separator) for ids in (labels, readings))
    return _distance(truth, length, guess, guessed), length


def _tokens(ids: Tensor, separator: int | None) -> tuple[Tensor, Tensor]:
    """Return each row's symbols or words as `(B, N, parts)` integers, and how many there are."""
    # The padding ensures that no axis is empty.
    ids = ops.pad(ids, [(0, 0), (0, 1)], constant_values=PAD)
    letters = ids != PAD
    if separator is None:
        return ids[..., None], count(letters)
    letters &= ids != separator
    starts = letters & ~ops.pad(letters, [(0, 0), (1, 0)], constant_values=False)[:, :-1]
    word = ops.maximum(ops.cumsum(ops.cast(starts, "int32"), axis=1, dtype="int32") - 1, 0)
    positions = ops.zeros_like(ids) + ops.arange(ops.shape(ids)[1], dtype="int32")
    offsets = positions - native.take(pack(positions, starts), word)
    prints = hashes.extend(hashes.extend(0, offsets), ids)
    return native.add_at(ops.where(letters[..., None], prints, 0), word, ops.shape(ids)[1]), count(
        starts
    )


def _distance(truth: Tensor, length: Tensor, guess: Tensor, guessed: Tensor) -> Tensor:
    """Fill Levenshtein's table by anti-diagonals, whose cells do not depend on each other.

    Cell `i` of diagonal `d` compares the first `i` of `truth` with the first `d - i` of `guess`.
    """
    width = ops.shape(truth)[1]
    cells = ops.arange(width, dtype="int32")
    truth = _push(truth[:, 0], truth)
    incoming = ops.swapaxes(ops.pad(guess, [(0, 0), (0, width), (0, 0)]), 0, 1)
    diagonals = ops.arange(ops.shape(incoming)[0], dtype="int32") + 1
    far = ops.zeros_like(truth[..., 0]) + _FAR

    def step(state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        older, old, facing, result = state
        token, diagonal = inputs
        facing = _push(token, facing)
        replaced = _push(far[:, 0], older) + ops.cast(ops.any(truth != facing, axis=-1), "int32")
        new = ops.minimum(replaced, ops.minimum(old, _push(far[:, 0], old)) + 1)
        corner = (cells == length[:, None]) & (diagonal == length + guessed)[:, None]
        return (old, new, facing, ops.where(corner, new, result)), ()

    start = far, ops.where(cells == 0, 0, far), ops.zeros_like(truth), ops.zeros_like(far)
    (*_, result), _ = native.scan(step, start, (incoming, diagonals))
    return ops.sum(result, axis=1)


def _push(first: Tensor, rows: Tensor) -> Tensor:
    return ops.concatenate([first[:, None], rows[:, :-1]], axis=1)
