"""This module computes edit distances between labellings, by symbol or by word, in tensors of fixed
shape.
"""

import numpy as np

from safelayers.ctc import hashes
from safelayers.ctc.decoding import greedy, pack, stripped
from safelayers.ctc.transcripts import PAD, count
from safelayers.ctc.unrolling import rounded_up
from safelayers.frameworks import Tensor, Tensors, native, ops, to_tensor

# A word of this many bits can be added to another with no overflow of an int32.
_BITS = 30
_FULL = 2**_BITS - 1
_UNROLL = 4


@native.compiled
def greedy_edits(
    logits: Tensor,
    real: Tensor,
    labels: Tensor,
    *,
    blank: int,
    separator: int | None,
    by_word: bool,
) -> tuple[Tensor, Tensor]:
    """Count each row's edits from the greedy reading to `labels`, and the length of `labels`.

    Both count words or symbols. A `separator` at either end counts as neither.
    """
    readings = greedy(logits, real, blank)
    (truth, length), (guess, guessed) = (
        _tokens(ids, separator, by_word) for ids in (labels, readings)
    )
    return _distance(truth, to_tensor(length), guess, to_tensor(guessed)), length


def _tokens(ids: Tensor, separator: int | None, by_word: bool) -> tuple[Tensor, Tensor]:
    """Return each row's symbols or words as `(B, N, parts)` integers, and how many there are."""
    # The padding ensures that no axis is empty.
    ids = ops.pad(ids, [(0, 0), (0, 1)], constant_values=PAD)
    if not by_word:
        ids = ids if separator is None else stripped(ids, separator)
        return ids[..., None], count(ids != PAD)
    letters = (ids != PAD) & (ids != separator)
    starts = letters & ~ops.pad(letters, [(0, 0), (1, 0)], constant_values=False)[:, :-1]
    word = ops.maximum(ops.cumsum(ops.cast(starts, "int32"), axis=1, dtype="int32") - 1, 0)
    positions = ops.zeros_like(ids) + ops.arange(ops.shape(ids)[1], dtype="int32")
    offsets = positions - native.take(pack(positions, starts), word)
    prints = hashes.extend(hashes.extend(0, offsets), ids)
    return native.add_at(ops.where(letters[..., None], prints, 0), word, ops.shape(ids)[1]), count(
        starts
    )


def _distance(truth: Tensor, length: Tensor, guess: Tensor, guessed: Tensor) -> Tensor:
    """Return Levenshtein's distance, by Myers's bit-vector algorithm (J. ACM 46, 1999).

    A row of the table belongs to a token of `truth`. It is held as the steps from cell to cell,
    in two bits for each token of `guess`: one for a rise by 1, and one for a fall. The bits lie in
    words, and each word needs a result of the one before it. So word `w` runs `w` rows behind the
    first, and all words advance at once.
    """
    batch, size, _ = ops.shape(guess)
    words = ops.arange(0, rounded_up(size, _BITS) // _BITS, 1, dtype="int32")
    places = _BITS * words[:, None] + ops.arange(_BITS, dtype="int32")
    guess = ops.take(guess, ops.minimum(places, size - 1), axis=1)
    values = to_tensor(2 ** np.arange(_BITS, dtype="int32"))
    last_row = ops.shape(truth)[1] - 1

    def steps(state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        rows = inputs[0] + ops.arange(_UNROLL, dtype="int32")[:, None] - words
        tokens = ops.take(truth, ops.clip(rows, 0, last_row), axis=1)
        are_equal = ops.all(tokens[..., None, :] == guess[:, None], axis=-1)
        matches = ops.cast(ops.sum(ops.where(are_equal, values, 0), axis=-1), "int32")
        for n in range(_UNROLL):
            is_due = (rows[n] >= 0) & (rows[n] < length[:, None])
            state = _next_row(state, matches[:, n], is_due)
        return state, ()

    zeros = ops.zeros((batch, ops.shape(words)[0]), "int32")
    firsts = ops.arange(0, last_row + ops.shape(words)[0], _UNROLL, dtype="int32")
    (rises, falls, _), _ = native.scan(steps, (zeros + _FULL, zeros, zeros), [firsts])
    rises, falls = (ops.cast((x[..., None] & values) > 0, "int32") for x in (rises, falls))
    is_guessed = places < guessed[:, None, None]
    return length + ops.sum(ops.where(is_guessed, rises - falls, 0), axis=(1, 2))


def _next_row(state: Tensors, matches: Tensor, is_due: Tensor) -> Tensors:
    """Advance the words that are due by one row.

    Beside its rises and falls, each word passes on by how much its last cell has grown: -1, 0 or 1.
    """
    rises, falls, passed = state
    # The table's first column counts the rows, so it grows by 1.
    growth = ops.pad(passed[:, :-1], [(0, 0), (1, 0)], constant_values=1)
    grew, shrank = ops.cast(growth > 0, "int32"), ops.cast(growth < 0, "int32")
    # A cell equals its upper left neighbour if its bit is set in either of these two.
    level, matches = matches | falls, matches | shrank
    diagonal = ((((matches & rises) + rises) ^ rises) | matches) & _FULL
    grown, shrunk = falls | (_FULL ^ (diagonal | rises)), rises & diagonal
    top = 2 ** (_BITS - 1)
    passed = ops.cast(grown >= top, "int32") - ops.cast(shrunk >= top, "int32")
    grown, shrunk = (2 * grown + grew) & _FULL, (2 * shrunk + shrank) & _FULL
    after = shrunk | (_FULL ^ (level | grown)), grown & level
    return ops.where(is_due, after[0], rises), ops.where(is_due, after[1], falls), passed
