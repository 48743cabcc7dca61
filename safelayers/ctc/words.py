"""This module finds the words of a CTC output, with their frames."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from safelayers.ctc import viterbi
from safelayers.ctc.alphabet import Alphabet
from safelayers.ctc.frames import Frames, frame_tensor
from safelayers.ctc.host_frames import read_frames_on_host
from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, is_concrete, native

# Word pieces carry the start of a word inside them, as a space or as SentencePiece's mark.
_WORD_MARKS = " \N{LOWER ONE EIGHTH BLOCK}"


class Word(NamedTuple):
    """One word that `ctc_words` has found.

    Attributes:
        text: The word.
        first: The first frame of its first symbol.
        last: The last frame of its last symbol.
        confidence: The mean probability of its symbols in their frames.

    Examples:
        >>> word = ctc_words(5.0 * np.eye(3)[[[0, 1, 2, 2]]], Alphabet("ab"))[0][0]
        >>> word.text, word.first, word.last, round(word.confidence, 3)
        ('ab', 1, 3, 0.987)
    """

    text: str
    first: int
    last: int
    confidence: float


@native.uncompiled
def ctc_words(
    logits: Any,
    alphabet: Alphabet,
    texts: Iterable[Any] | None = None,
    input_length: Any = None,
    from_logits: bool | None = None,
) -> list[list[Word]]:
    """Find the words of each sample of `(B, T, C)` logits, with their frames and confidence.

    Args:
        logits: The model's output, as for `ctc_decode`.
        alphabet: It gives the blank, and the separator or space that parts the words.
        texts: One transcript a sample, which is aligned by the likeliest path that spells it.
            Separators at either end and doubled ones are free. A special token is aligned, but is
            no word. By default the words are read from the likeliest path of all.
        input_length: The real frames of each sample. By default their mask, else all.
        from_logits: Whether `logits` are logits. By default that is found out.

    Returns:
        A list of `Word(text, first, last, confidence)` for each sample. `last` is the word's last
        frame, so it ends at `(last + 1) * seconds_per_frame`.

    Examples:
        >>> logits = 5.0 * np.eye(4)[[[0, 1, 1, 2, 3, 0, 2, 3]]]
        >>> [word[:3] for word in ctc_words(logits, Alphabet("ab "))[0]]
        [('ab', 1, 3), ('b', 6, 6)]
    """
    tensor = _checked_logits(logits, alphabet)
    frames = read_frames_on_host(tensor, alphabet.blank, input_length, from_logits, "ctc_words")
    space = alphabet.index(" ") if " " in alphabet else None
    transcripts = None if texts is None else _read_texts(texts, alphabet, space, frames)
    found = []
    for sample, (row, real) in enumerate(zip(frames.logits, frames.real, strict=True)):
        row = row if real.all() else row[real]
        norms = viterbi.log_norms(row)
        if not np.isfinite(norms).all():
            raise SafeLayersError(
                f"ctc_words got NaN or inf in frame {np.flatnonzero(real)[~np.isfinite(norms)][0]} "
                f"of sample {sample}. Check the model's input, or give input_length if that frame "
                "is padding.",
                "nonfinite_data",
            )
        if transcripts is None:
            labels, places = _likeliest_path(row, alphabet.blank)
        else:
            labels = transcripts[sample]
            places, score = viterbi.best_path(row, norms, labels, alphabet.blank, space)
            if score == -np.inf:
                raise SafeLayersError(
                    f"ctc_words cannot align text {sample}: the logits give it a probability of "
                    "exactly 0. Do not set the logits of its symbols to -inf.",
                    "ctc_targets",
                )
        emits = places != PAD
        probabilities = np.exp(row[emits, labels[places[emits]]] - norms[emits])
        symbols = [alphabet.label_texts[label] for label in labels]
        found.append(_words(symbols, places[emits], np.flatnonzero(real)[emits], probabilities))
    return found


def _checked_logits(logits: Any, alphabet: Any) -> Tensor:
    """Return the logits as a tensor, if words can be read from them with this alphabet."""
    if not isinstance(alphabet, Alphabet):
        raise SafeLayersError(
            f"ctc_words got a {type(alphabet).__name__} as its alphabet. Pass Alphabet(symbols), "
            "or Alphabet.from_vocab(tokenizer.get_vocab()) for a pretrained model.",
            "invalid_argument",
        )
    for text in alphabet.label_texts:
        if len(text) > 1 and any(mark in text for mark in _WORD_MARKS):
            raise SafeLayersError(
                f"ctc_words got an alphabet of word pieces, such as {text!r}, but it needs a "
                "separator that stands alone. ctc_align gives the frames of each piece.",
                "invalid_argument",
            )
    tensor = frame_tensor(logits, "ctc_words")
    if not is_concrete(tensor):
        raise SafeLayersError(
            "ctc_words got logits that are traced, but it makes Python strings of their values. "
            "Call it on the model's predictions. ctc_align runs inside a compiled function.",
            "invalid_argument",
        )
    alphabet.check_shape(tuple(tensor.shape), "ctc_words")
    return tensor


def _read_texts(
    texts: Any, alphabet: Alphabet, space: int | None, output: Frames
) -> list[np.ndarray]:
    """Return the labels of each text, with one separator between two words and none elsewhere."""
    real, classes = output.real, output.logits.shape[-1]
    is_one = isinstance(texts, str | bytes) or not isinstance(texts, Iterable)
    texts = [texts] if is_one else list(texts.numpy() if hasattr(texts, "numpy") else texts)
    if is_one or len(texts) != len(real):
        raise SafeLayersError(
            f"ctc_words got {'a bare text' if is_one else f'{len(texts)} texts'} for a batch of "
            f"{len(real)}. Give a list with one text a sample, as in texts=[text].",
            "shape_mismatch",
        )
    if space is not None:
        texts = [_with_spaces(text, alphabet) for text in texts]
    transcripts = []
    for sample, (row, frames) in enumerate(zip(alphabet.encode(texts), real.sum(1), strict=True)):
        labels = row[row != PAD]
        labels = labels[(labels != space) | np.r_[False, labels != space][:-1]]
        labels = labels[:-1] if len(labels) and labels[-1] == space else labels
        if (labels >= classes).any():
            raise SafeLayersError(
                f"ctc_words got the token {alphabet.symbols[labels.max() - 1]!r} in text {sample}, "
                f"but the model has only {classes} outputs, and none for it. Take it out.",
                "ctc_targets",
            )
        if (needed := len(labels) + np.sum(labels[1:] == labels[:-1])) > frames:
            raise SafeLayersError(
                f"ctc_words got a text that cannot fit sample {sample}: {needed} frames needed, "
                f"{frames} given. Each symbol needs a frame, and each adjacent repeat one more. "
                "Give the text of this recording alone, and all of the recording's frames.",
                "ctc_targets",
            )
        viterbi.refuse_too_large(int(frames), len(labels), "ctc_words")
        transcripts.append(labels)
    return transcripts


def _with_spaces(text: Any, alphabet: Alphabet) -> Any:
    """Turn the line breaks and tabs of a string into spaces, unless the alphabet has them."""
    text = text.decode() if isinstance(text, bytes) else text
    if not isinstance(text, str):
        return text
    return text.translate({ord(x): " " for x in set(text) if x.isspace() and x not in alphabet})


def _likeliest_path(logits: np.ndarray, blank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of the likeliest path, and for each frame the place of its label or -1."""
    path = logits.argmax(axis=1)
    begins = (np.diff(path, prepend=blank) != 0) & (path != blank)
    return path[begins], np.where(path == blank, PAD, np.cumsum(begins) - 1)


def _words(
    symbols: list[str], places: np.ndarray, frames: np.ndarray, probabilities: np.ndarray
) -> list[Word]:
    """Gather symbols into words. The three arrays describe the frames that emit a symbol."""
    # A special token has no text. It is no part of a word, and does not end one.
    is_letter = np.array([symbol not in ("", " ") for symbol in symbols], bool)
    word_of = np.cumsum([symbol == " " for symbol in symbols], dtype=int)
    kept = is_letter[places]
    if not kept.any():
        return []
    cuts = np.flatnonzero(np.diff(word_of[places[kept]])) + 1
    parts = (np.split(x[kept], cuts) for x in (places, frames, probabilities))
    return [
        Word("".join(symbols[at[0] : at[-1] + 1]), int(when[0]), int(when[-1]), float(p.mean()))
        for at, when, p in zip(*parts, strict=True)
    ]
