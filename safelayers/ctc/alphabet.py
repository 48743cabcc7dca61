"""An alphabet converts between text and class ids."""

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from safelayers.ctc.decoding import Decoded
from safelayers.ctc.transcripts import dense_rows
from safelayers.ctc.vocabulary import Vocabulary, read_vocabulary, refuse_vocabulary
from safelayers.errors import SafeLayersError, without_code
from safelayers.frameworks import to_numpy


class Alphabet:
    """An alphabet turns text into labels and back. It numbers them from 1, since 0 is the blank.

    `symbols` is a string of characters, or a list of strings such as phonemes or word pieces. A
    set is sorted first. For a pretrained model, whose tokens have ids already, use `from_vocab`.

    Attributes:
        symbols: The symbols in the order of their labels, without the blank.
        label_texts: The text of each label. That of the blank and of a special token is empty.
        blank: The blank's label.
        separator: The label of the token between words, if `from_vocab` was given one.

    Examples:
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
        listed = tuple(sorted(symbols) if isinstance(symbols, set | frozenset) else symbols)
        _check_symbols(listed)
        refuse_vocabulary(symbols, listed)
        self._set_vocabulary(_numbered_from_one(listed))

    @classmethod
    def from_vocab(
        cls,
        vocab: Mapping[str, int] | Iterable[str],
        blank: str | int = "<pad>",
        separator: str | int | None = "|",
        special: Iterable[str | int] | None = None,
    ) -> "Alphabet":
        """Make the alphabet of a pretrained model. It keeps the ids, wherever the blank is.

        Args:
            vocab: A dict from tokens to ids, such as `tokenizer.get_vocab()`, or a list of tokens
                in the order of their ids.
            blank: The blank's token, or its id.
            separator: The token between words, or its id, or None. It reads and writes as a space.
            special: The tokens that stay out of decoded text. By default they are those in angle
                or square brackets, such as `<s>` and `[UNK]`.

        Examples:
            >>> alphabet = Alphabet.from_vocab({"A": 0, "B": 1, "|": 2, "<unk>": 3, "<pad>": 4})
            >>> alphabet.blank, alphabet.encode(["AB A"]).tolist()
            (4, [[0, 1, 2, 0]])
            >>> alphabet.decode([[0, 3, 2, 1, 2]])
            ['A B']
        """
        return cls.__new__(cls)._set_vocabulary(read_vocabulary(vocab, blank, separator, special))

    def _set_vocabulary(self, vocabulary: Vocabulary) -> "Alphabet":
        self._vocabulary = vocabulary
        tokens, self.blank, self.separator, special = vocabulary
        self._ids = {token: label for label, token in enumerate(tokens) if label != self.blank}
        self.symbols = tuple(self._ids)
        texts = dict.fromkeys((self.blank, *special), "")
        if self.separator is not None:
            texts[self.separator], self._ids[" "] = " ", self.separator
        self.label_texts = tuple(texts.get(label, token) for label, token in enumerate(tokens))
        self._sizes = sorted(set(map(len, self._ids)), reverse=True)
        return self

    def get_config(self) -> list[str] | dict[str, Any]:
        """Return what `from_config` needs, in a form that JSON can hold."""
        if self.is_numbered_from_one:
            return list(self.symbols)
        tokens, blank, separator, special = self._vocabulary
        return {"vocab": [*tokens], "blank": blank, "separator": separator, "special": [*special]}

    @classmethod
    def from_config(cls, config: list[str] | Mapping[str, Any]) -> "Alphabet":
        """Make the alphabet that `get_config` has described."""
        if isinstance(config, Mapping):
            return cls.from_vocab(**config)
        # The symbols of a saved model are its own, even if one of them is called <pad>.
        _check_symbols(tuple(config))
        return cls.__new__(cls)._set_vocabulary(_numbered_from_one(config))

    def __repr__(self) -> str:
        config = self.get_config()
        if isinstance(config, list):
            return f"Alphabet({config!r})"
        return f"Alphabet.from_vocab({', '.join(f'{k}={v!r}' for k, v in config.items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alphabet) and self._vocabulary == other._vocabulary

    def __hash__(self) -> int:
        return hash(self._vocabulary)

    def __contains__(self, symbol: object) -> bool:
        return symbol in self._ids

    @property
    def num_classes(self) -> int:
        """The number of outputs that the model needs: one for each symbol and one for the blank."""
        return len(self.label_texts)

    @property
    def is_numbered_from_one(self) -> bool:
        """Whether the labels are this alphabet's own choice, and not a vocabulary's."""
        return self._vocabulary == _numbered_from_one(self.symbols)

    def check_shape(self, shape: tuple[Any, ...], owner: str = "Alphabet") -> None:
        """Raise unless a model's output of this shape has the alphabet's classes."""
        # A tokenizer may have added special tokens after the last class of its model.
        last = max(set(range(self.num_classes)) - set(self._vocabulary.special))
        if len(shape) != 3 or shape[-1] not in range(last + 1, self.num_classes + 1):
            raise SafeLayersError(
                f"{owner} got an input of shape {shape}, but its alphabet has "
                f"{len(self.symbols)} symbols, so with the blank it needs (batch, frames, "
                f"{self.num_classes}). Give the alphabet that the model was trained with, or end a "
                "new model in Dense(alphabet.num_classes).",
                "shape_mismatch",
            )

    def index(self, symbol: str) -> int:
        """Return the class of one symbol, such as the separator of `WordErrorRate`."""
        if symbol not in self._ids:
            fix = "Add it to the symbols" if self.is_numbered_from_one else "Replace it"
            if isinstance(symbol, str) and (other := symbol.swapcase()) in self._ids:
                fix = f"It has {other!r}: write text.{'upper' if other.isupper() else 'lower'}()"
            raise SafeLayersError(
                f"Alphabet got the symbol {symbol!r}, which is not among its "
                f"{len(self.symbols)}. {fix}, or take it out of the text.",
                "ctc_targets",
            )
        return self._ids[symbol]

    def encode(self, texts: Iterable[Any]) -> np.ndarray:
        """Return `(B, L)` int32 labels, padded with -1. A text is a string or a list of symbols.

        A string is cut into the longest symbols that match, from the left. An unknown one raises.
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
        """Return the text of each row of `(B, L)` labels, or of `ctc_decode`'s result.

        Padding, blanks and special tokens are left out, and so are separators at either end.
        Repeats are kept. The n best, `(B, n, L)`, give a list of n texts for each sample.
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
        unknown = rows[~(np.isin(rows, np.arange(self.num_classes)) | (rows < 0))]
        if unknown.size:
            raise SafeLayersError(
                f"Alphabet.decode got the label {unknown[0]:g}, but its labels run from "
                f"{int(self.blank == 0)} to {self.num_classes - 1}. Give it the labels from "
                f"ctc_decode, for a model with num_classes = {self.num_classes} outputs.",
                "label_range",
            )
        texts = ["".join(self.label_texts[int(i)] for i in row[row >= 0]) for row in rows]
        return texts if self.separator is None else [text.strip(" ") for text in texts]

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


def _check_symbols(listed: tuple[Any, ...]) -> None:
    if not listed or not all(isinstance(s, str) and s for s in listed):
        raise SafeLayersError(
            f"Alphabet got the symbols {listed[:10]}, but it needs one or more strings that "
            "are not empty. Leave the blank out: it is added as class 0. For the vocabulary of "
            "a pretrained model, write Alphabet.from_vocab(vocab).",
            "invalid_argument",
        )
    symbol, count = collections.Counter(listed).most_common(1)[0]
    if count > 1:
        raise SafeLayersError(
            f"Alphabet got the symbol {symbol!r} {count} times, but each must come once. "
            "Pass set(symbols).",
            "invalid_argument",
        )


def _numbered_from_one(symbols: Iterable[str]) -> Vocabulary:
    # NumPy's strings would not be saved as such.
    return Vocabulary(("", *map(str, symbols)), 0, None, ())


def _holds_n_best(labels: Any) -> bool:
    """Tell whether these are the n best labellings. Logits have three axes too, but are floats."""
    if isinstance(labels, list | tuple):
        # Rows of unequal length make no array.
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            labels = np.array(labels)
    return len(getattr(labels, "shape", ())) == 3 and "int" in str(labels.dtype)
