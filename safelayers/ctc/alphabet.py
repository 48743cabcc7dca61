"""An alphabet converts between text and class ids."""

import collections
import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from safelayers.ctc.decoding import Decoded
from safelayers.ctc.transcripts import PAD, dense_rows
from safelayers.errors import SafeLayersError, without_code
from safelayers.frameworks import to_numpy


class Alphabet:
    """Numbers `symbols` from 1 and leaves 0 to the blank, so that no symbol is mistaken for it.

    `symbols` is a string of characters, or a list of strings such as phonemes or word pieces. A
    set is sorted first. `num_classes` is the number of outputs that the model needs.

    >>> alphabet = Alphabet("0123456789")
    >>> alphabet.num_classes, alphabet.encode(["007", "9"]).tolist()
    (11, [[1, 1, 8], [10, -1, -1]])
    >>> alphabet.decode([[1, 1, 8], [10, -1, -1]])
    ['007', '9']
    """

    def __init__(self, symbols: Iterable[str]) -> None:
        if not isinstance(symbols, Iterable):
            raise SafeLayersError(
                f"Alphabet got {symbols!r}, but it needs the symbols themselves: a string, or a "
                "list of strings.",
                "invalid_argument",
            )
        # A set's order changes from run to run, which would scramble a saved model's classes.
        self.symbols = tuple(sorted(symbols) if isinstance(symbols, set | frozenset) else symbols)
        if not self.symbols or not all(isinstance(s, str) and s for s in self.symbols):
            raise SafeLayersError(
                f"Alphabet got the symbols {self.symbols[:10]}, but it needs one or more strings "
                "that are not empty. Leave the blank out: it is added as class 0.",
                "invalid_argument",
            )
        self.symbols = tuple(map(str, self.symbols))  # NumPy's strings would not be saved as such.
        symbol, count = collections.Counter(self.symbols).most_common(1)[0]
        if count > 1:
            raise SafeLayersError(
                f"Alphabet got the symbol {symbol!r} {count} times, but each must come once. "
                "Pass set(symbols).",
                "invalid_argument",
            )
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols, 1)}
        self._sizes = sorted(set(map(len, self.symbols)), reverse=True)

    def __repr__(self) -> str:
        return f"Alphabet({list(self.symbols)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alphabet) and self.symbols == other.symbols

    def __hash__(self) -> int:
        return hash(self.symbols)

    @property
    def num_classes(self) -> int:
        """Count the symbols and the blank."""
        return len(self.symbols) + 1

    def index(self, symbol: str) -> int:
        """Return the class of one symbol, such as the separator of `WordErrorRate`."""
        if symbol not in self._ids:
            raise SafeLayersError(
                f"Alphabet got the symbol {symbol!r}, which is not among its "
                f"{len(self.symbols)}. Add it to the symbols, or take it out of the text.",
                "ctc_targets",
            )
        return self._ids[symbol]

    def encode(self, texts: Iterable[Any]) -> np.ndarray:
        """Return `(B, L)` int32 labels, padded with -1. A text is a string or a list of symbols.

        A string is cut into the longest symbols that match, from the left.
        """
        if isinstance(texts, str | bytes):
            raise SafeLayersError(
                "Alphabet.encode got one string, but it needs one a sample. Write encode([text]).",
                "invalid_argument",
            )
        rows = []
        for number, text in enumerate(texts.numpy() if hasattr(texts, "numpy") else texts):
            try:
                rows.append([self.index(symbol) for symbol in self._split(text)])
            except SafeLayersError as error:
                raise SafeLayersError(
                    f"{without_code(str(error))} It is in text {number}: {text!r:.80}",
                    "ctc_targets",
                ) from None
        return dense_rows(rows, "Alphabet.encode").astype("int32")

    def decode(self, labels: Any) -> list[Any]:
        """Return the text of each row of `(B, L)` labels, without -1 and blanks. Repeats are kept.

        The n best, `(B, n, L)`, give a list of n texts for each sample.
        """
        if isinstance(labels, Decoded):
            labels = labels.labels
        if _holds_n_best(labels):
            return [self.decode(rows) for rows in to_numpy(labels)]
        rows = dense_rows(labels, "Alphabet.decode")
        if len(rows.shape) != 2:
            raise SafeLayersError(
                f"Alphabet.decode got labels of shape {tuple(rows.shape)}, but it needs (batch, "
                "length). Write decode([row]) for one row, and put logits through ctc_decode.",
                "shape_mismatch",
            )
        rows = to_numpy(rows)
        unknown = rows[~np.isin(rows, np.arange(PAD, self.num_classes))]
        if unknown.size:
            raise SafeLayersError(
                f"Alphabet.decode got the label {unknown[0]:g}, but its labels run from 1 to "
                f"{len(self.symbols)}. Give it the labels from ctc_decode, for a model with "
                f"num_classes = {self.num_classes} outputs.",
                "label_range",
            )
        return ["".join(self.symbols[int(i) - 1] for i in row[row > 0]) for row in rows]

    def _split(self, text: Any) -> Iterable[str]:
        if isinstance(text, bytes):
            text = text.decode()
        if not isinstance(text, str):
            if not isinstance(text, Iterable):
                raise SafeLayersError(
                    "Alphabet.encode needs strings, or lists of symbols.", "invalid_argument"
                )
            yield from text
            return
        start = 0
        while start < len(text):
            pieces = (text[start : start + size] for size in self._sizes)
            symbol = next((piece for piece in pieces if piece in self._ids), text[start])
            yield symbol
            start += len(symbol)


def _holds_n_best(labels: Any) -> bool:
    """Tell whether these are the n best labellings. Logits have three axes too, but are floats."""
    if isinstance(labels, list | tuple):
        # Rows of unequal length make no array.
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            labels = np.array(labels)
    return len(getattr(labels, "shape", ())) == 3 and "int" in str(labels.dtype)
