"""Decoding as a model's last layer."""

from typing import Any

import numpy as np

from safelayers.ctc.alphabet import Alphabet
from safelayers.ctc.decoding import Search, decode
from safelayers.ctc.frames import class_id, read_frames
from safelayers.ctc.lexicon import checked_words
from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Layer, Tensor, native, ops, register, to_tensor
from safelayers.guarding import context
from safelayers.layers.masking_base import placeholder
from safelayers.reading.output_logits import check_from_logits


@register
class CTCDecoder(Layer):
    """`ctc_decode` as a layer, which is saved with its alphabet and its lexicon.

    Takes a `(B, T, C)` output with its mask, or with `input_length`. Gives int32 labels, `(B, T)`
    or `(B, top_paths, T)`, padded with -1, which `self.alphabet.decode` turns into text.

    Args:
        alphabet: An `Alphabet`, or its symbols.
        beam_width, top_paths, from_logits: As in `ctc_decode`.
        lexicon: Words, as strings or as the alphabet's labels.
        separator: The symbol between words, or its label.
        blank: The blank's place among the model's classes; the symbols fill the others in order.
            The labels are the alphabet's own, from 1, wherever the blank is.
        return_log_probability: Give `(labels, log_probability)`.

    >>> decoder = CTCDecoder("abc", beam_width=4, lexicon=["ab", "cab"])
    >>> decoder.alphabet.decode(decoder(5.0 * np.eye(4)[[[3, 1, 1, 0, 3]]]))
    ['cab']
    """

    def __init__(
        self,
        alphabet: Any,
        beam_width: int = 1,
        top_paths: int = 1,
        lexicon: Any = None,
        separator: str | int | None = None,
        blank: int = 0,
        from_logits: bool | None = None,
        return_log_probability: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.alphabet = alphabet if isinstance(alphabet, Alphabet) else Alphabet(alphabet)
        classes = self.alphabet.num_classes
        if isinstance(separator, str):
            separator = self.alphabet.index(separator)
        search = Search("CTCDecoder", beam_width, top_paths, lexicon, separator)
        self.beam_width, self.top_paths = search.width, search.results
        self.separator = search.separator_among(classes, 0)
        self.lexicon = None if lexicon is None else self._words(lexicon)
        self.blank = class_id(blank, "blank", classes, "CTCDecoder")
        self.from_logits = check_from_logits(from_logits, "CTCDecoder")
        self.return_log_probability = bool(return_log_probability)
        self.supports_masking = True  # The layer reads the mask, and `compute_mask` ends it.

    def _words(self, lexicon: Any) -> np.ndarray:
        if not isinstance(lexicon, str | bytes) and hasattr(lexicon, "__iter__"):
            words = lexicon if hasattr(lexicon, "shape") else list(lexicon)
            lexicon = self.alphabet.encode(words) if any(map(_is_text, words)) else words
        return checked_words(lexicon, self.separator, 0, self.alphabet.num_classes, "CTCDecoder")

    def __call__(self, inputs: Any, input_length: Any = None, **kwargs: Any) -> Any:
        lengths = () if input_length is None else (to_tensor(input_length),)
        return super().__call__(to_tensor(inputs), *lengths, **kwargs)

    @native.uncompiled
    def call(self, inputs: Tensor, input_length: Tensor = None) -> Any:
        self._check_shape(tuple(inputs.shape))
        with context.updated(may_assert=False):
            frames = read_frames(
                inputs, self.blank, input_length, self.from_logits, "CTCDecoder", predicted=True
            )

        def as_classes(ids: Any) -> Any:
            return ids if ids is None or not self.blank else ids - ((ids > 0) & (ids <= self.blank))

        lexicon, separator = as_classes(self.lexicon), as_classes(self.separator)
        search = Search("CTCDecoder", self.beam_width, self.top_paths, lexicon, separator)
        labels, log_probability = decode(frames, search)
        if self.blank:
            labels = labels + ops.cast((labels != PAD) & (labels < self.blank), "int32")
        return (labels, log_probability) if self.return_log_probability else labels

    def _check_shape(self, shape: tuple[Any, ...]) -> None:
        if len(shape) != 3 or shape[-1] != self.alphabet.num_classes:
            raise SafeLayersError(
                f"CTCDecoder got an input of shape {shape}, but its alphabet has "
                f"{len(self.alphabet.symbols)} symbols, so with the blank it needs (batch, frames, "
                f"{self.alphabet.num_classes}). End the model in Dense(alphabet.num_classes), and "
                "give the alphabet that it was trained with.",
                "shape_mismatch",
            )

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Any:
        self._check_shape(tuple(input_shape))
        rows = (input_shape[0], self.top_paths)[: 1 + (self.top_paths > 1)]
        labels = (*rows, input_shape[1])
        return (labels, rows) if self.return_log_probability else labels

    def compute_output_spec(self, inputs: Tensor, input_length: Tensor = None) -> Any:
        shapes = self.compute_output_shape(inputs.shape)
        if not self.return_log_probability:
            return placeholder(shapes, "int32")
        wide = "float64" if inputs.dtype == "float64" else "float32"
        return placeholder(shapes[0], "int32"), placeholder(shapes[1], wide)

    def get_config(self) -> dict[str, Any]:
        # One string, since Keras takes seconds to serialise the lists of a large lexicon.
        words = None if self.lexicon is None else self.lexicon.tolist()
        text = words and ",".join(" ".join(map(str, word[: word.index(PAD)])) for word in words)
        return {
            **super().get_config(),
            "alphabet": list(self.alphabet.symbols),
            "beam_width": self.beam_width,
            "top_paths": self.top_paths,
            "lexicon": text,
            "separator": self.separator,
            "blank": self.blank,
            "from_logits": self.from_logits,
            "return_log_probability": self.return_log_probability,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CTCDecoder":
        if isinstance(text := config.get("lexicon"), str):
            config = {**config, "lexicon": [[*map(int, x.split())] for x in text.split(",")]}
        return cls(**config)


def _is_text(word: Any) -> bool:
    """Return whether `word` is a string, or a list of symbols."""
    first = word[0] if isinstance(word, list | tuple) and word else word
    return isinstance(first, str | bytes)
