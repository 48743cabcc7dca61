"""Decoding as a model's last layer."""

from typing import Any

import numpy as np

from safelayers.ctc.alphabet import Alphabet
from safelayers.ctc.decoding import Search, decode, separator_id
from safelayers.ctc.frames import class_id
from safelayers.ctc.lexicon import checked_words
from safelayers.ctc.transcripts import PAD
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Layer, Tensor, native, register, to_tensor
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
        beam_width: As in `ctc_decode`.
        top_paths: As in `ctc_decode`.
        lexicon: Words, as strings or as the alphabet's labels.
        separator: The symbol between the lexicon's words, or its label. An alphabet from
            `from_vocab` supplies its own, unless you pass False. Without a separator, a result is
            a single entry of the lexicon.
        blank: The blank's place among the model's classes. By default it is the alphabet's. With
            `Alphabet(symbols)` you may name another place, such as -1. The model's other classes
            are then the symbols in order. The decoder still numbers its labels from 1.
        from_logits: As in `ctc_decode`.
        return_log_probability: Give `(labels, log_probability)`.

    Examples:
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
        blank: int | None = None,
        from_logits: bool | None = None,
        return_log_probability: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.alphabet = alphabet if isinstance(alphabet, Alphabet) else Alphabet(alphabet)
        classes = self.alphabet.num_classes
        if isinstance(separator, str):
            separator = self.alphabet.index(separator)
        elif separator is None and lexicon is not None:
            separator = self.alphabet.separator
        search = Search("CTCDecoder", beam_width, top_paths, lexicon, separator)
        self.beam_width, self.top_paths = search.width, search.results
        self.separator = separator_id(search.separator, classes, self.alphabet.blank, "CTCDecoder")
        self.lexicon = None if lexicon is None else self._words(lexicon)
        self.blank = self._blank(blank)
        self.from_logits = check_from_logits(from_logits, "CTCDecoder")
        self.return_log_probability = bool(return_log_probability)
        self.supports_masking = True  # The layer reads the mask, and `compute_mask` ends it.

    def _blank(self, given: int | None) -> int:
        own, classes = self.alphabet.blank, self.alphabet.num_classes
        blank = own if given is None else class_id(given, "blank", classes, "CTCDecoder")
        if blank != own and not self.alphabet.is_numbered_from_one:
            raise SafeLayersError(
                f"CTCDecoder got blank={given}, but its alphabet's vocabulary has the blank at "
                f"{own}. Leave blank out, and give Alphabet.from_vocab the model's blank.",
                "invalid_argument",
            )
        return blank

    def _words(self, lexicon: Any) -> np.ndarray:
        if not isinstance(lexicon, str | bytes) and hasattr(lexicon, "__iter__"):
            words = lexicon if hasattr(lexicon, "shape") else list(lexicon)
            lexicon = self.alphabet.encode(words) if any(map(_is_text, words)) else words
        blank, classes = self.alphabet.blank, self.alphabet.num_classes
        return checked_words(lexicon, self.separator, blank, classes, "CTCDecoder")

    def __call__(self, inputs: Any, input_length: Any = None, **kwargs: Any) -> Any:
        lengths = () if input_length is None else (to_tensor(input_length),)
        return super().__call__(to_tensor(inputs), *lengths, **kwargs)

    @native.uncompiled
    def call(self, inputs: Tensor, input_length: Tensor = None) -> Any:
        self.alphabet.check_shape(tuple(inputs.shape), "CTCDecoder")
        is_moved = self.blank != self.alphabet.blank

        def as_classes(ids: Any) -> Any:
            return ids - ((ids > 0) & (ids <= self.blank)) if is_moved and ids is not None else ids

        lexicon, separator = as_classes(self.lexicon), as_classes(self.separator)
        search = Search("CTCDecoder", self.beam_width, self.top_paths, lexicon, separator)
        with context.updated(may_assert=False):
            decoded = decode(inputs, self.blank, input_length, self.from_logits, search, is_moved)
        return tuple(decoded) if self.return_log_probability else decoded.labels

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Any:
        self.alphabet.check_shape(tuple(input_shape), "CTCDecoder")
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
            "alphabet": self.alphabet.get_config(),
            "beam_width": self.beam_width,
            "top_paths": self.top_paths,
            "lexicon": text,
            "separator": False if self.separator is None else self.separator,
            "blank": self.blank,
            "from_logits": self.from_logits,
            "return_log_probability": self.return_log_probability,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CTCDecoder":
        if isinstance(text := config.get("lexicon"), str):
            config = {**config, "lexicon": [[*map(int, x.split())] for x in text.split(",")]}
        return cls(**{**config, "alphabet": Alphabet.from_config(config["alphabet"])})


def _is_text(word: Any) -> bool:
    """Return whether `word` is a string, or a list of symbols."""
    first = word[0] if isinstance(word, list | tuple) and word else word
    return isinstance(first, str | bytes)
