"""This module stores a lexicon as a trie in flat tables, which a beam search can walk
inside XLA.
"""

import copy
import functools
import itertools
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, is_concrete, native, ops, to_numpy
from safelayers.guarding import faults
from safelayers.inputs.ragged import fill_rows


class Trie(NamedTuple):
    """Node 0 is the start, and edge 0 leads nowhere. A node's edges are adjacent, quickest first.

    A need is the least number of frames in which a prefix can still come to the end of a word.
    """

    # Each node has a row: its first edge, how many it has, where its row of `hubs` starts (or 0),
    # its need after a blank, and its need while its last symbol is running.
    nodes: Tensor
    codes: Tensor  # Each edge has its symbol in the low bits, and above them its target's need.
    targets: Tensor
    hubs: Tensor  # A node with more edges than are tried has here the edge of each class.


def code_bits(classes: int) -> tuple[int, int]:
    """Return how many bits of a code hold the symbol, and the need that stands for a dead end."""
    return classes.bit_length(), 2 ** (30 - classes.bit_length())


class _Given:
    """This lexicon equals another if its contents do, so a list that was edited is read again.

    Comparing lists is twenty times as fast as reading them, which takes longer than a search.
    """

    def __init__(self, lexicon: Any, owner: str) -> None:
        self.owner, self.words = owner, _listed(lexicon, owner)
        if isinstance(self.words, list) and not set(map(type, self.words)) <= {list, tuple}:
            self.words = _dense(self.words, owner)

    def detach(self) -> None:
        is_list = isinstance(self.words, list)
        self.words = list(map(copy.copy, self.words)) if is_list else self.words.copy()

    def __hash__(self) -> int:
        return hash((type(self.words), len(self.words)))

    def __eq__(self, other: Any) -> bool:
        if isinstance(self.words, np.ndarray):
            return np.array_equal(self.words, other.words)
        try:
            return self.words == other.words
        except (ValueError, RuntimeError):  # Arrays in the place of labels cannot be compared so.
            return False


def read_lexicon(
    lexicon: Any, separator: int | None, blank: int, classes: int, width: int, owner: str
) -> tuple[Trie, int]:
    """Return the trie, and how many edges of a node a beam of this `width` tries."""
    kept, tried = _cached(_Given(lexicon, owner), separator, blank, classes, width)
    eager = native.current_trace() is None
    trie = Trie(*map(ops.convert_to_tensor, kept[-1 if eager else 0]))
    if eager and is_concrete(trie.nodes):
        kept[1:] = [trie]  # The trie is kept, so that it goes to the device only once.
    return trie, tried


@functools.lru_cache(maxsize=2)
def _cached(
    given: _Given, separator: int | None, blank: int, classes: int, width: int
) -> tuple[list[Trie], int]:
    words = checked_words(given.words, separator, blank, classes, given.owner)
    given.detach()
    trie, tried = _tables(*_graph(words, separator, classes), blank, classes, width)
    return [trie], tried


def _listed(lexicon: Any, owner: str) -> Any:
    lexicon = fill_rows(lexicon, PAD)
    if ops.is_tensor(lexicon):
        if not is_concrete(lexicon):
            raise SafeLayersError(
                f"{owner} got a lexicon that is traced, but its trie is built before the search "
                "is compiled. Pass a list or a NumPy array from outside the compiled function.",
                "invalid_argument",
            )
        lexicon = to_numpy(lexicon)
    if isinstance(lexicon, str | bytes) or not isinstance(lexicon, Iterable):
        raise _not_words(lexicon, owner)
    numeric = isinstance(lexicon, np.ndarray) and lexicon.dtype.kind in "iuf"
    if numeric and np.asarray(lexicon).ndim != 2:
        raise _not_words(lexicon, owner)
    words: Any = lexicon if numeric else list(lexicon)
    if not len(words):
        raise SafeLayersError(
            f"{owner} got an empty lexicon, in which nothing can be read. Give it words, or pass "
            "lexicon=None.",
            "invalid_argument",
        )
    return words


def _not_words(lexicon: Any, owner: str) -> SafeLayersError:
    return SafeLayersError(
        f"{owner} got {reprlib.repr(lexicon)} as its lexicon, but it needs a row of class ids for "
        "each word, as in [[1, 2], [3]]. alphabet.encode(words) makes them.",
        "invalid_argument",
    )


def checked_words(
    lexicon: Any, separator: int | None, blank: int, classes: int, owner: str
) -> np.ndarray:
    """Return the words as rows of int32, padded with -1, with at least one -1 each."""
    words = _dense(_listed(lexicon, owner), owner)
    padding = (words < 0) | (words == blank)
    inside = np.logical_or.accumulate(~padding[:, ::-1], axis=1)[:, ::-1]
    valid = ~padding & (words < classes) & (words == np.floor(words))
    for bad, complaint in (
        (~valid, f"but symbols are whole numbers from 0 to {classes - 1}, and only the end of a "
         f"word may be padded, with -1 or the blank, {blank}. Use the model's own alphabet."),
        (words == separator, "which is the separator. List each word on its own, or pass "
         "separator=False to read one whole entry."),
    ):  # fmt: skip
        if (bad & inside).any():
            row, place = np.argwhere(bad & inside)[0]
            label = faults.number(float(words[row, place]))
            raise SafeLayersError(
                f"{owner} got the label {label} in word {row} of its lexicon, {complaint}",
                "invalid_argument",
            )
    return np.pad(
        np.where(inside, words, PAD).astype("int32"), [(0, 0), (0, 1)], constant_values=PAD
    )


def _dense(words: Any, owner: str) -> np.ndarray:
    if isinstance(words, np.ndarray):
        return words.astype("float64")
    try:
        if any(isinstance(word, str | bytes) for word in words):
            raise TypeError("digits would pass for numbers")
        lengths = np.fromiter(map(len, words), "int64")
        if hasattr(words[0], "shape"):
            flat = np.concatenate([x if type(x) is np.ndarray else to_numpy(x) for x in words])
        else:
            flat = np.array(list(itertools.chain.from_iterable(words)))
        if flat.dtype.kind not in "iuf" or flat.ndim != 1:
            raise TypeError("not numbers")
    except (TypeError, ValueError) as error:
        raise _not_words(words, owner) from error
    dense = np.full((len(words), lengths.max()), PAD, "float64")
    dense[np.arange(dense.shape[1]) < lengths[:, None]] = flat
    return dense


def _graph(
    words: np.ndarray, separator: int | None, classes: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return edges as rows of (source, symbol, target), and which nodes end a result.

    They come in levels, and a node's need depends only on those of later levels, if on any.
    """
    levels, count = [], 1
    at, rows = np.zeros(len(words), "int64"), np.arange(len(words))
    for column in words.T:
        rows = rows[column[rows] != PAD]
        keys, number = np.unique(at[rows] * classes + column[rows], return_inverse=True)
        levels.append(np.stack([*np.divmod(keys, classes), count + np.arange(len(keys))], 1))
        at[rows], count = count + number, count + len(keys)
    ends = np.isin(np.arange(count + 1), at)
    if separator is not None:
        # The last node follows a separator. Like the start, it ends a result and begins words.
        whole = np.flatnonzero(ends[1:]) + 1
        onward = np.stack(np.broadcast_arrays(whole, separator, count), 1)
        levels = [onward, np.where([True, False, False], count, levels[0]), *levels]
        ends[[0, count]] = True
    return levels, ends


def _tables(
    levels: list[np.ndarray], ends: np.ndarray, blank: int, classes: int, width: int
) -> tuple[Trie, int]:
    bits, far = code_bits(classes)
    edges = np.concatenate(levels)
    last = np.full(len(ends), PAD)
    last[edges[:, 2]] = edges[:, 1]
    closed, running = np.where([ends, ends], 0, far)
    for sources, symbols, targets in (level.T for level in reversed(levels)):
        np.minimum.at(closed, sources, 1 + running[targets])
        np.minimum.at(running, sources, 1 + running[targets] + (symbols == last[sources]))

    sources, symbols, targets = edges.T
    order = np.lexsort([symbols == last[sources], running[targets], sources])
    sources, symbols, targets = edges[order].T
    degree = np.bincount(sources, minlength=len(ends))
    # All edges are tried if that is cheap. Else it is as many as the beam can hold, and the
    # quickest.
    room = max(width + 2, 8)
    tried = max(int(degree.max()), 1) if degree.max() <= 2 * room else room
    is_hub = degree > tried
    hub = np.cumsum(is_hub) * is_hub * classes
    hubs = np.zeros(hub.max() + classes if is_hub.any() else 1, "int32")
    (wide,) = np.nonzero(is_hub[sources])
    hubs[hub[sources[wide]] + symbols[wide]] = wide + 1
    nodes = np.stack([np.cumsum(degree) - degree + 1, degree, hub, closed, running], 1)
    codes = np.r_[far, running[targets]] << bits | np.r_[blank, symbols]
    tables = nodes, codes, np.r_[0, targets], hubs
    return Trie(*(table.astype("int32") for table in tables)), tried
