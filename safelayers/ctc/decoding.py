"""This module decodes logits into labels."""

import math
from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc.beam import AnySymbol, InLexicon, beam_search
from safelayers.ctc.frames import class_id, frame_tensor, integer, read_frames
from safelayers.ctc.host_frames import is_eager, read_frames_on_host
from safelayers.ctc.lexicon import Trie, read_lexicon
from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, native, ops, restore_weights_on_error, to_numpy, to_tensor
from safelayers.guarding import faults
from safelayers.reading.log_softmax import log_sum, shifted

# Each prefix is compared with every other, so a frame's work grows with the square of the width.
MAX_BEAM_WIDTH = 4096
# An eager call pads its frames to a power of 2, and to at least this many.
_FEWEST_FRAMES = 32


class Decoded(NamedTuple):
    labels: Tensor
    log_probability: Tensor


class Search:
    """A search holds the decoder's settings, checked as far as they can be without the model."""

    def __init__(self, owner: str, width: Any, results: Any, lexicon: Any, separator: Any) -> None:
        separator = None if separator is False else separator
        self.owner, self.lexicon, self.separator = owner, lexicon, separator
        self.width = integer(width, "beam_width", owner)
        self.results = integer(results, "top_paths", owner)
        if not 1 <= self.width <= MAX_BEAM_WIDTH:
            raise SafeLayersError(
                f"{owner} got beam_width={width}. Give 1 or more, and at most "
                f"{MAX_BEAM_WIDTH}: time and memory grow with its square. 10 to 100 is usual.",
                "invalid_argument",
            )
        if not 1 <= self.results <= self.width:
            raise SafeLayersError(
                f"{owner} got top_paths={results} and beam_width={width}, but the results are "
                "taken from the beam. Give 1 or more, and a beam_width of at least as many.",
                "invalid_argument",
            )
        if separator is not None and lexicon is None:
            raise SafeLayersError(
                f"{owner} got a separator but no lexicon, whose words it would part. Pass "
                "lexicon too, or leave separator out.",
                "invalid_argument",
            )


def check_separator(given: Any, owner: str) -> int:
    if isinstance(given, str):
        raise SafeLayersError(
            f"{owner} got separator={given!r}, but it needs a class id. "
            f"Pass alphabet.index({given!r}).",
            "invalid_argument",
        )
    return integer(given, "separator", owner)


def separator_id(given: Any, classes: int, blank: int, owner: str) -> int | None:
    """Return the separator as a class from 0 to `classes - 1`, or None if there is none."""
    if given is None:
        return None
    separator = class_id(check_separator(given, owner), "separator", classes, owner)
    if separator == blank:
        raise SafeLayersError(
            f"{owner} got separator={given}, but that class is the blank, which no reading holds. "
            "Pass the class of the space.",
            "invalid_argument",
        )
    return separator


@native.uncompiled
@restore_weights_on_error()
def ctc_decode(
    logits: Any,
    blank: int = 0,
    input_length: Any = None,
    beam_width: int = 1,
    from_logits: bool | None = None,
    top_paths: int = 1,
    lexicon: Any = None,
    separator: int | None = None,
) -> Decoded:
    """Read labels from `(B, T, C)` logits or probabilities. It also runs inside a compiled step.

    Args:
        beam_width: 1 takes the likeliest class of each frame, and the log-probability is that one
            path's. A wider beam, or any with a lexicon, is a prefix search, which adds up the paths
            of each labelling, and is exact once it is wide enough. The widest is 4096.
        top_paths: How many results to give, best first. Above 1, they lie along a new axis 1.
        lexicon: Rows of class ids, such as `alphabet.encode(words)`. A result is one of them.
        separator: A class id. A result is then any number of words, with one of these between two.
            More of them, at either end or doubled, are free: their paths count for the same result.
            With None or False, a result is one entry of the lexicon.

    The other arguments are `ctc_loss`'s.

    Returns:
        `labels`, `(B, T)` int32 padded with -1, and `log_probability`, `(B,)`. A result that does
        not exist, as when no word fits the frames, has no labels and -inf.

    Examples:
        >>> logits = 5.0 * np.eye(3)[[[0, 0, 2, 0, 1]]]
        >>> labels, log_probability = ctc_decode(logits, blank=-1, beam_width=4)
        >>> ops.convert_to_numpy(labels).tolist()
        [[0, 0, 1, -1, -1]]
    """
    search = Search("ctc_decode", beam_width, top_paths, lexicon, separator)
    return decode(logits, blank, input_length, from_logits, search)


def decode(
    outputs: Any,
    blank: int,
    input_length: Any,
    from_logits: bool | None,
    search: Search,
    number_from_one: bool = False,
) -> Decoded:
    """Decode a model's `outputs`. With `number_from_one`, labels count as if the blank were 0."""
    tensor, arguments = frame_tensor(outputs, search.owner), (blank, input_length, from_logits)
    batch, length, _ = ops.shape(tensor)

    def trimmed(labels: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
        which = 0 if search.results == 1 else slice(None)
        return labels[:batch, which, :length], score[:batch, which]

    if native.has_xla and is_eager(tensor):
        # All but the search runs on the host, so clips of many lengths share a few compilations.
        frames = read_frames_on_host(tensor, *arguments, search.owner)
        size = max(1 << (length - 1).bit_length(), _FEWEST_FRAMES)
        spare = [(0, int(batch == 0)), (0, size - length)]
        logits, real = np.pad(frames.logits, [*spare, (0, 0)]), np.pad(frames.real, spare)
        found = _search(to_tensor(logits), to_tensor(real), frames.blank, search, number_from_one)
        return Decoded(*map(to_tensor, trimmed(*map(to_numpy, found))))

    logits, real, blank, fault, _ = read_frames(outputs, *arguments, search.owner, predicted=True)
    # A row and a frame that are skipped spare the search an empty axis.
    spare = [(0, int(logits.shape[0] == 0)), (0, int(logits.shape[1] in (0, None)))]
    if spare != [(0, 0), (0, 0)]:
        logits, real = ops.pad(logits, [*spare, (0, 0)]), ops.pad(real, spare, "constant", False)
    logits = native.pad_for_reuse(ops.stop_gradient(logits), 1, 0)
    labels, score = trimmed(
        *_search(logits, native.pad_for_reuse(real, 1, False), blank, search, number_from_one)
    )
    return Decoded(
        labels if fault is False else ops.where(fault, PAD, labels), faults.poison(score, fault)
    )


def _search(
    logits: Tensor, real: Tensor, blank: int, search: Search, number_from_one: bool
) -> tuple[Tensor, Tensor]:
    classes, width, tried = logits.shape[-1], search.width, 0
    separator = separator_id(search.separator, classes, blank, search.owner)
    trie: tuple[Tensor, ...] = ()
    if separator is not None:
        # The beam may hold a result twice, with and without a separator at its end.
        width = max(width, 2 * search.results - 1)
    if search.lexicon is not None:
        trie, tried = read_lexicon(search.lexicon, separator, blank, classes, width, search.owner)
    settings = {"width": width, "results": search.results, "tried": tried, "separator": separator}
    return _decode(logits, real, *trie, blank=blank, number_from_one=number_from_one, **settings)


@native.compiled
def _decode(
    logits: Tensor,
    real: Tensor,
    *trie: Tensor,
    blank: int,
    number_from_one: bool,
    width: int,
    results: int,
    tried: int,
    separator: int | None,
) -> tuple[Tensor, Tensor]:
    logits = shifted(logits)
    norm = log_sum(logits)
    best = ops.sum(ops.where(real, 0.0 - norm, 0.0), axis=1, keepdims=True)
    if width == 1 and not trie:
        labels, score = greedy(logits, real, blank)[:, None], best
    else:
        classes = logits.shape[-1]
        ways = InLexicon(Trie(*trie), tried, separator) if trie else AnySymbol(width, classes)
        symbols, score = beam_search(logits - norm[..., None], real, blank, width, results, ways)
        batch, _, length = ops.shape(symbols)
        symbols = ops.reshape(symbols, (batch * results, length))
        labels = ops.reshape(stripped(symbols, separator), (batch, results, length))
    if number_from_one:
        labels = labels + ops.cast((labels != PAD) & (labels < blank), "int32")
    score = ops.where(ops.isnan(best), best, score)
    return ops.where((score > -math.inf)[..., None], labels, PAD), score


def greedy(logits: Tensor, real: Tensor, blank: int) -> Tensor:
    """Return the labels along the likeliest path, `(B, T)`."""
    path = pack(ops.cast(ops.argmax(logits, axis=-1), "int32"), real)
    before = ops.pad(path, [(0, 0), (1, 0)], constant_values=PAD)[:, :-1]
    return pack(path, (path != before) & (path != blank) & (path != PAD))


def pack(ids: Tensor, keep: Tensor) -> Tensor:
    """Move the `ids` to `keep` to the front of their rows, and put -1 after them."""
    places = ops.maximum(ops.cumsum(ops.cast(keep, "int32"), axis=1, dtype="int32") - 1, 0)
    return native.add_at(ops.where(keep, ids - PAD, 0), places, ops.shape(ids)[1]) + PAD


def stripped(ids: Tensor, separator: int | None) -> Tensor:
    """Pack each row's symbols, without the separators at either end."""
    keep = ids != PAD
    if separator is not None:
        letters = ops.cast(keep & (ids != separator), "int32")
        seen = ops.cumsum(letters, axis=1, dtype="int32")
        keep &= (seen > 0) & (seen - letters < seen[:, -1:])
    return pack(ids, keep)
